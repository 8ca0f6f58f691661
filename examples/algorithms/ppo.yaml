# PPO on the built-in sums, with a critic, an entropy bonus and a KL stop.
# rlfuse train examples/algorithms/ppo.yaml
algorithm:
  name: ppo
  epochs: 2
  mini_batch_prompts: 2
  entropy_coef: 0.001
  target_kl: 0.1
