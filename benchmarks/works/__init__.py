"""Each piece of work, and the contestants that race at it."""

from works import distill, linear, logprobs, sparse, tokens

WORKS = {**logprobs.WORKS, **linear.WORKS, **sparse.WORKS, **distill.WORKS, **tokens.WORKS}
