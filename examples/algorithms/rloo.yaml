# RLOO on the built-in sums, with the KL penalty in the reward.
# rlfuse train examples/algorithms/rloo.yaml
algorithm:
  name: rloo
  kl_coef: 0.01
  kl_in_reward: true
