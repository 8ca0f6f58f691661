"""Each piece of work, and the contestants that race at it."""

from works import linear, logprobs, tokens

WORKS = {**logprobs.WORKS, **linear.WORKS, **tokens.WORKS}
