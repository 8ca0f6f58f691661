"""What `import verl` runs, in the driver and in every worker."""

import logging
import os
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import verl

from rlfuse.integrations._host import HostLibrary
from rlfuse.integrations.verl import _patch
from rlfuse.integrations.verl._estimators import ESTIMATORS
from rlfuse.integrations.verl._losses import LOSSES
from rlfuse.integrations.verl._patch import when_imported

_ALGOS = "verl.trainer.ppo.core_algos"
_HOST = HostLibrary("verl", verl.__version__, supported="0.9.1")
_log = logging.getLogger("rlfuse")


def _register(algos: ModuleType) -> None:
    """A verl that we don't support must still run: only a use of our names fails."""
    try:
        _HOST.require(algos, "register_policy_loss", "name")
        _HOST.require(algos, "register_adv_est", "name_or_enum")
    except ImportError as error:
        _log.error("the rlfuse_* losses and estimators are not registered: %s", error)
        return
    refuse = _refusal(algos)
    for name, loss in LOSSES.items():
        algos.register_policy_loss(f"rlfuse_{name}")(refuse or loss)
    for name, estimator in ESTIMATORS.items():
        algos.register_adv_est(f"rlfuse_{name}")(refuse or estimator)


def _refusal(algos: ModuleType) -> Any:
    try:
        _HOST.require_version()
        _HOST.require(
            algos,
            "compute_policy_loss_vanilla",
            "old_log_prob log_prob advantages response_mask loss_agg_mode config "
            "rollout_is_weights",
        )
        _HOST.require(
            algos,
            "agg_loss",
            "loss_mat loss_mask loss_agg_mode dp_size batch_num_tokens global_batch_size "
            "loss_scale_factor",
        )
        _HOST.require(
            algos,
            "compute_rloo_outcome_advantage",
            "token_level_rewards response_mask index",
            exact=False,
        )
    except ImportError as error:
        return _raiser(error)
    return None


def _raiser(error: Exception) -> Any:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise error

    return refuse


def _require_module(name: str) -> None:
    path = Path(verl.__file__).parents[1].joinpath(*name.split("."))
    if not (path.is_dir() or path.with_suffix(".py").is_file()):
        raise _HOST.moved(f"the module {name} is missing")


def _install() -> None:
    _require_module(_ALGOS)
    when_imported(_ALGOS, _register)
    switch = os.environ.get(_patch.SWITCH) or "0"
    if switch not in ("0", "1"):
        raise ValueError(f"{_patch.SWITCH} must be 0 or 1, got {switch!r}")
    if _patch.sample_below() is not None and switch == "0":
        raise ValueError(f"{_patch.THRESHOLD} needs {_patch.SWITCH}=1, which puts in our head")
    if switch == "1":
        _HOST.require_version()
        for name in _patch.MODULES:
            _require_module(name)
        for name in _patch.OPTIONAL_MODULES:
            try:
                _require_module(name)
            except ImportError as error:
                _log.warning("a part of the patch is left out: %s", error)
        _patch.install(_HOST)


try:
    _install()
except (ImportError, ValueError) as failure:
    # verl hides a plugin's exceptions, so one that asks for the patch fails at the next chance.
    _log.error("%s", failure)
    if os.environ.get(_patch.SWITCH, "0") not in ("", "0") or os.environ.get(_patch.THRESHOLD):
        when_imported(_ALGOS, _raiser(failure))
