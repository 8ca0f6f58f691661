# DAPO on the built-in sums. Its wider upper clip acts in a step's second update.
# rlfuse train examples/algorithms/dapo.yaml
algorithm:
  name: dapo
  mini_batch_prompts: 2
  max_sampling_rounds: 3
