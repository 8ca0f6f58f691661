"""Swap our ops in for the functions that verl calls directly."""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.integrations._host import HostLibrary
from rlfuse.integrations.verl import _distill, _sharing

SWITCH = "RLFUSE_VERL_PATCH"
THRESHOLD = "RLFUSE_SAMPLE_BELOW"
_KL_NAMES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
Action = Callable[[ModuleType], None]


def sample_below() -> float | None:
    """The threshold for the fused head's gradient, from the environment."""
    if not (text := os.environ.get(THRESHOLD)):
        return None
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text)) <= 1:
            return value
    raise ValueError(f"{THRESHOLD} must be a number in (0, 1], such as 0.000244, got {text!r}")


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    if logits.requires_grad and sample_below() is not None:
        warnings.warn(
            f"{THRESHOLD} is unused, as verl forms the full logits: set "
            "actor_rollout_ref.model.use_fused_kernels=True",
            stacklevel=1,
        )
    return ops.token_logprobs(logits, labels, inplace_backward=inplace_backward).logprobs


def entropy_from_logits(logits: Tensor) -> Tensor:
    any_target = logits.new_zeros(logits.shape[:-1], dtype=torch.long)
    entropy = ops.token_logprobs(logits, any_target, entropy=True).entropy
    assert entropy is not None
    return entropy


def entropy_from_logits_with_chunking(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """`chunk_size` bounds the rows of verl's scratch, and the kernel has no scratch."""
    return entropy_from_logits(logits)


def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    name = kl_penalty.removesuffix("+")
    estimator = _KL_NAMES.get(name, name)
    return ops.token_kl(
        logprob.flatten(),
        ref_logprob.expand_as(logprob).flatten(),
        estimator=estimator + kl_penalty[len(name) :],
        max_value=10.0 if estimator == "k3" else None,
    ).view_as(logprob)


def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    advantages, returns = ops.gae(
        token_level_rewards, values, response_mask, gamma=float(gamma), lam=float(lam)
    )
    return ops.masked_whiten(advantages, response_mask), returns


def _head_forward(
    self: object,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    scores = _distill.linear_logprobs(
        hidden_states,
        vocab_weights,
        input_ids,
        temperature=temperature,
        entropy=True,
        sample_below=sample_below(),
    )
    return scores.logprobs, scores.entropy


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Flat log-probs and entropy. Megatron's own backward sums the ranks' gradients of `hidden`."""
    if (kind := reduction.lower()) not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    scores = _distill.linear_logprobs(
        hidden.flatten(0, -2),
        weight,
        labels.flatten(),
        temperature=temperature,
        entropy=True,
        sample_below=sample_below(),
        process_group=dist_process_group,
        sum_hidden_grad=False,
    )
    logprobs = scores.logprobs
    return logprobs if kind == "none" else getattr(logprobs, kind)(), scores.entropy


def _patch_vocabulary(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "logprobs_from_logits", "logits labels inplace_backward")
    host.require(module, "entropy_from_logits", "logits")
    host.require(module, "entropy_from_logits_with_chunking", "logits chunk_size")
    for ours in (logprobs_from_logits, entropy_from_logits, entropy_from_logits_with_chunking):
        _replace(module, ours)


def _patch_algos(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "kl_penalty", "logprob ref_logprob kl_penalty")
    host.require(
        module, "compute_gae_advantage_return", "token_level_rewards values response_mask gamma lam"
    )
    _replace(module, kl_penalty)
    _replace(module, compute_gae_advantage_return)
    module.ADV_ESTIMATOR_REGISTRY["gae"] = compute_gae_advantage_return


def _patch_head(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "FusedLinearForPPO", "", exact=False)
    head = module.FusedLinearForPPO
    host.require(head, "forward", "self hidden_states vocab_weights input_ids temperature")
    head.forward = _head_forward


def _patch_parallel_head(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "linear_cross_entropy", "", exact=False)
    host.require(module, "LinearCrossEntropy", "", exact=False)
    parameters = "ctx hidden weight labels temperature reduction dist_process_group"
    host.require(module.LinearCrossEntropy, "forward", parameters)
    if module.linear_cross_entropy != module.LinearCrossEntropy.apply:
        raise host.moved("linear_cross_entropy is not LinearCrossEntropy.apply")
    _replace(module, linear_cross_entropy)


def _patch_engine(host: HostLibrary, module: ModuleType) -> None:
    _distill.patch_engine(host, module)
    _sharing.patch_engine(host, module)


def _patch_runtime_env(host: HostLibrary, module: ModuleType) -> None:
    """Workers on a cluster that is already running don't inherit the driver's environment."""
    host.require(module, "get_ppo_ray_runtime_env", "", exact=False)
    theirs = module.get_ppo_ray_runtime_env

    @functools.wraps(theirs)
    def with_variables(*args: Any, **kwargs: Any) -> dict[str, Any]:
        env, ours = theirs(*args, **kwargs), {SWITCH: "1"}
        if (threshold := sample_below()) is not None:
            ours[THRESHOLD] = str(threshold)
        return {**env, "env_vars": {**env["env_vars"], **ours}}

    _replace(module, with_variables)


def _replace(module: ModuleType, ours: Callable[..., Any]) -> None:
    """Also in the modules of verl that have already bound the name by `from ... import`."""
    theirs = getattr(module, ours.__name__)
    for name, other in list(sys.modules.items()):
        if name.startswith("verl.") and vars(other).get(ours.__name__) is theirs:
            setattr(other, ours.__name__, ours)


MODULES = {
    "verl.utils.torch_functional": _patch_vocabulary,
    "verl.utils.experimental.torch_functional": _patch_head,
    "verl.trainer.ppo.core_algos": _patch_algos,
    "verl.trainer.constants_ppo": _patch_runtime_env,
}
# Only some jobs use these, so a change in one of them must not stop the others.
OPTIONAL_MODULES = {
    "verl.utils.kernel.linear_cross_entropy": _patch_parallel_head,
    "verl.workers.engine.fsdp.transformer_impl": _patch_engine,
    "verl.trainer.ppo.v1.trainer_base": _sharing.patch_trainer,
}


def install(host: HostLibrary) -> None:
    for name, patch in MODULES.items():
        when_imported(name, functools.partial(patch, host))
    for name in OPTIONAL_MODULES:
        when_imported(name, functools.partial(patch_or_leave, host, name))


def patch_or_leave(host: HostLibrary, name: str, module: ModuleType) -> None:
    try:
        OPTIONAL_MODULES[name](host, module)
    except ImportError as error:
        logging.getLogger("rlfuse").warning("%s is left as it is: %s", name, error)


def when_imported(name: str, action: Action) -> None:
    """Run `action` now if `name` is loaded, or else before its importer sees it.

    Importing verl's modules ourselves would change verl: some of them start CUDA.
    """
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportFinder(name, action))


class _ImportFinder:
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader = _ImportLoader(spec.loader, self._action)
        return spec


class _ImportLoader:
    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._action(module)
