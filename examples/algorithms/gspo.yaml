# GSPO on the built-in sums. Its sequence ratio acts in a step's second update.
# rlfuse train examples/algorithms/gspo.yaml
algorithm:
  name: gspo
  mini_batch_prompts: 2
