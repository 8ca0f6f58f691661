"""The `algorithm` keys of a language model."""

from dataclasses import dataclass, fields

from rlfuse._keys import Range, at_least, key, one_of
from rlfuse.models._anchor import EMA_ALPHA, KL_THRESHOLD, check_anchor
from rlfuse.ops import ADPO


@dataclass
class AlgorithmConfig:
    name: str = key("grpo", "the algorithm", one_of("grpo", "adpo"))
    num_generations: int = key(
        8, "answers per prompt", Range(lambda n: n >= 2, "at least 2, as answers are compared")
    )
    dynamic_sampling: bool | None = key(
        None, "replace groups whose rewards are all equal with new prompts", shown="only for `dapo`"
    )
    max_sampling_rounds: int = key(8, "how often a step may sample for that", at_least(1))
    tau: float = key(ADPO.tau, "the softmax's temperature")
    beta_reward: float = key(ADPO.beta_reward, "the target's temperature")
    use_adaptive_tau: bool = key(ADPO.use_adaptive_tau, "scale `tau` by the target's entropy")
    adaptive_tau_alpha: float = key(ADPO.adaptive_tau_alpha, "by how much")
    adaptive_tau_min: float = key(ADPO.adaptive_tau_min, "and its floor")
    beta_anchor_kl: float = key(
        ADPO.beta_anchor_kl, "the weight of k3 against the anchor; not with `on_policy`"
    )
    drop_all_failed_prompts: bool = key(
        ADPO.drop_all_failed_prompts, "leave out groups with no reward above 0"
    )
    length_normalize: bool = key(
        ADPO.length_normalize, "score a row by its mean log-ratio, not its sum"
    )
    anchor_update_mode: str = key("on_policy", "`on_policy`, `fixed`, `ema` or `kl_triggered`")
    ema_alpha: float = key(EMA_ALPHA, "for `ema`")
    kl_threshold: float = key(KL_THRESHOLD, "for `kl_triggered`")

    def adpo(self) -> ADPO:
        return ADPO(**{key.name: getattr(self, key.name) for key in fields(ADPO)})

    def resolve(self) -> None:
        for one in fields(self)[4:]:
            if self.name != "adpo" and getattr(self, one.name) != one.default:
                raise ValueError(f"{one.name} needs algorithm.name=adpo, got {self.name!r}")
        self.adpo()
        check_anchor(self.anchor_update_mode, self.ema_alpha, self.kl_threshold)
        if self.beta_anchor_kl and self.anchor_update_mode == "on_policy":
            raise ValueError("beta_anchor_kl needs an anchor_update_mode other than 'on_policy'")
