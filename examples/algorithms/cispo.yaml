# CISPO on the built-in sums. It caps a token's weight and keeps its gradient.
# rlfuse train examples/algorithms/cispo.yaml
algorithm:
  name: cispo
  epochs: 2
  clip_low: .inf
