# rlfuse train examples/gsm8k.yaml data.train=gsm8k/train.jsonl data.val=gsm8k/test.jsonl
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  val_size: 128
reward:
  name: gsm8k
rollout:
  max_new_tokens: 320
train:
  steps: 100
  prompts_per_step: 16
  lr: 3e-6
