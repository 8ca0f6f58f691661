# GRPO on the built-in sums, with a small KL penalty to the first policy.
# rlfuse train examples/algorithms/grpo.yaml
algorithm:
  name: grpo
  kl_coef: 0.01
