"""The learner of language models, and its algorithms."""
