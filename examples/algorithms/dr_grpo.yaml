# Dr. GRPO on the built-in sums: no division by the rewards' spread or the answers' length.
# rlfuse train examples/algorithms/dr_grpo.yaml
algorithm:
  name: dr_grpo
