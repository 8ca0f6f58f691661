"""Each piece of work, and the contestants that race at it."""

from works import linear, logprobs, sparse, tokens

WORKS = {**logprobs.WORKS, **linear.WORKS, **sparse.WORKS, **tokens.WORKS}
