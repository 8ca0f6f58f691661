"""The `episode` keys, which apply with an environment and with tools."""

from dataclasses import dataclass

from rlfuse._user_code import is_spec
from rlfuse.config._keys import FRACTION, POSITIVE, Range, at_least, key, one_of


@dataclass
class EpisodeSection:
    max_turns: int = key(10, "the model's turns in an episode", at_least(1))
    max_tokens: int | None = key(
        None,
        "an episode's tokens, with its prompt and observations",
        at_least(2),
        shown="the model's positions",
    )
    max_seconds: float | None = key(
        None, "an older episode gets no further turn", POSITIVE, shown="no limit"
    )
    max_observation_chars: int = key(
        20_000, "a longer observation or tool result is cut", at_least(1)
    )
    timeout: float = key(
        60.0,
        "seconds for one call of an environment, a tool or a function of yours",
        POSITIVE,
        free=True,
    )
    start_timeout: float = key(120.0, "seconds for a server to start", POSITIVE, free=True)
    concurrency: int = key(64, "episodes that a worker has in flight", at_least(1), free=True)
    turn_reward: str | None = key(
        None,
        "`file.py:function` that gives each turn's reward",
        Range(is_spec, "file.py:function"),
        shown="the environment's",
    )
    placement: str = key(
        "per_turn",
        "which tokens carry the rewards for a critic: `per_turn`, `last_token`, "
        "`uniform_positive` or `discounted`",
        one_of("per_turn", "last_token", "uniform_positive", "discounted"),
    )
    discount: float = key(0.99, "per sampled token, for the `discounted` placement", FRACTION)

    def resolve(self) -> None:
        if self.discount != EpisodeSection.discount and self.placement != "discounted":
            raise ValueError("discount applies only with episode.placement=discounted")
