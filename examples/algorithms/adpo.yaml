# ADPO on the built-in sums, with an anchor that trails the policy.
# rlfuse train examples/algorithms/adpo.yaml
algorithm:
  name: adpo
  anchor_update_mode: ema
  ema_alpha: 0.9
  tau: 0.8
