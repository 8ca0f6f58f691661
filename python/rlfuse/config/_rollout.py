"""The `rollout` keys."""

from dataclasses import dataclass

from rlfuse.config._keys import POSITIVE, Range, at_least, key, one_of

_VLLM_MEMORY = 0.7  # the rest is for a weight update's buffers, and for a sleeping learner


@dataclass
class RolloutSection:
    max_new_tokens: int | None = key(
        None, "the length limit of an answer", at_least(1), shown="12 for `arithmetic`, else 256"
    )
    truncated: str = key(
        "score",
        "an answer that hits the limit is scored as it stands (`score`), gets a reward of 0 "
        "(`zero`) or is left out of the update (`drop`)",
        one_of("score", "zero", "drop"),
    )
    temperature: float = key(1.0, "for sampling, and in the loss", POSITIVE)
    top_k: int = key(
        0, "sample from this many of the likeliest tokens, and any that tie; 0 is all", at_least(0)
    )
    top_p: float = key(
        1.0,
        "of those, sample from the likeliest that have this share of their probability",
        Range(lambda p: 0 < p <= 1, "above 0 and at most 1"),
    )
    replay_support: bool = key(
        False,
        "the loss takes each softmax over the tokens that `top_k` and `top_p` left the sampler, "
        "not over the whole vocabulary",
    )
    stop: list[str] = key(
        [],
        "a text or a list of texts that end an answer, and stay in it",
        Range(
            lambda texts: all(text and isinstance(text, str) for text in texts),
            "a list of texts, none empty",
        ),
    )
    workers: int = key(
        1, "sampling processes, each with a copy of the model", at_least(1), free=True
    )
    batch_size: int = key(
        64,
        "answers that a worker samples at once; transformers takes whole groups",
        at_least(1),
        free=True,
    )
    engine: str = key(
        "transformers", "what samples the answers", one_of("transformers", "vllm"), free=True
    )
    tensor_parallel_size: int = key(
        1, "GPUs of one node that hold a vLLM worker's model between them", at_least(1), free=True
    )
    gpu_memory_utilization: float | None = key(
        None,
        "the share of each GPU that vLLM fills with its weights and cache while it is awake",
        Range(lambda share: 0 < share <= 1, "above 0 and at most 1"),
        shown=f"{_VLLM_MEMORY} for `vllm`",
        free=True,
    )
    placement: str = key(
        "auto",
        "workers take turns on the learners' GPUs (`shared`), have their own (`separate`), or "
        "have their own if there are enough (`auto`)",
        one_of("auto", "shared", "separate"),
        free=True,
    )

    @property
    def narrows(self) -> bool:
        """Whether the sampler draws from only a part of the vocabulary."""
        return self.top_k > 0 or self.top_p < 1

    def resolve(self) -> None:
        if self.replay_support and not self.narrows:
            raise ValueError(
                "replay_support needs rollout.top_p below 1 or rollout.top_k: without them the "
                "sampler keeps every token"
            )
        if self.engine == "vllm":
            self.gpu_memory_utilization = self.gpu_memory_utilization or _VLLM_MEMORY
        elif self.tensor_parallel_size != 1:
            raise ValueError("tensor_parallel_size needs rollout.engine=vllm")
        elif self.gpu_memory_utilization is not None:
            raise ValueError("gpu_memory_utilization needs rollout.engine=vllm")
