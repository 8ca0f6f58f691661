# Robust GRPO. Give it data.train=FILE with several values in the column data_source.
# rlfuse train examples/algorithms/robust_grpo.yaml
algorithm:
  name: robust_grpo
  group_key: data_source
  robustness_coef: 0.5
