# On-policy distillation from a larger model, on the built-in sums. Their rewards are only reported.
# rlfuse train examples/algorithms/distill.yaml
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  distill_loss: exact
  num_generations: 2
train:
  prompts_per_step: 8
