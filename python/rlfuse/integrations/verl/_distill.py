"""verl's top-k distillation from the fused head, in its FSDP engine.

The head runs inside the model's forward, where FSDP has gathered its weight. Those forwards pass no
keyword on to it, so the engine's step leaves the teacher's tokens in a context variable.
"""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rlfuse import ops
from rlfuse.integrations._host import HostLibrary

_ADVICE = "For top-k distillation, set actor_rollout_ref.model.use_fused_kernels=False"


class _DistillBatch:
    """One micro-batch, between the engine, the head and the model's output."""

    def __init__(self, engine: Any, batch: Any, config: Any, packed: bool) -> None:
        self.engine, self.batch, self.config, self.packed = engine, batch, config, packed
        self.results: list[dict[str, Tensor]] = []

    def teacher(self, key: str) -> Tensor:
        """In the layout that the engine gives the model's inputs."""
        from verl.utils.ulysses import slice_input_tensor

        if not self.packed:
            longest = int(self.batch[key].offsets().diff().max())
            rows, _, k = self.batch[key].shape
            return torch.nested.to_padded_tensor(self.batch[key], 0, (rows, longest, k))
        values = self.batch[key].values()[None]
        return slice_input_tensor(values, dim=1) if self.engine.use_ulysses_sp else values

    def score(self, hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Any:
        ids, teacher = self.teacher("teacher_ids"), self.teacher("teacher_logprobs")
        if ids.shape[:2].numel() != targets.numel():
            return ops.linear_logprobs(hidden, weight, targets, **options)
        options.update(score_ids=ids.reshape(*targets.shape, -1), top_k=ids.shape[2])
        scores = ops.linear_logprobs(hidden, weight, targets, **options)
        assert scores.scored is not None
        assert scores.top_logprobs is not None
        student, top = (x.reshape(ids.shape) for x in (scores.scored, scores.top_logprobs))
        floor = self.config.log_prob_min_clamp
        self.results.append(_forward_kl(student, teacher.to(student.dtype), top, floor))
        return scores

    def attach(self, _model: object, _inputs: object, output: Any) -> None:
        if getattr(output, "fused_linear_aux", None) is not None:
            return
        if len(self.results) != 1:
            _step_aside("the model didn't call the fused head once on all of the batch's tokens")
            return
        fields = self.results.pop()
        # FSDP starts its backward from the model's outputs, which pure distillation never reads.
        fields["distillation_losses"] += output.log_probs[..., :0].sum()
        output.fused_linear_aux = _Aux(**fields)


class _Aux(SimpleNamespace):
    """What verl reads as `fused_linear_aux`, with the rest of its own loss's results."""


_step: ContextVar[_DistillBatch | None] = ContextVar("rlfuse_verl_distillation", default=None)


def linear_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Any:
    """The op, which during a step of top-k distillation also scores the teacher's tokens."""
    step = _step.get()
    return (step.score if step else ops.linear_logprobs)(hidden, weight, targets, **options)


def _forward_kl(
    student: Tensor, teacher: Tensor, top: Tensor, floor: float | None
) -> dict[str, Tensor]:
    """Each is `[B, T, K]`: both sides' log-probs of the teacher's tokens, and the student's top."""
    masses = {"student_mass": student.detach().exp().sum(2), "teacher_mass": teacher.exp().sum(2)}
    shared = student >= top[..., -1:]
    if floor is not None:
        student, teacher = student.clamp(min=floor), teacher.clamp(min=floor)
    terms = teacher.exp() * (teacher - student).where(teacher != -torch.inf, 0)
    count = shared.sum(2)
    return {
        "distillation_losses": terms.sum(2),
        **masses,
        "overlap_count": count,
        "overlap_token_advantage": -terms.detach().where(shared, 0).sum(2) / count.clamp(min=1),
    }


def _step_aside(reason: str) -> None:
    warnings.warn(f"rlfuse leaves top-k distillation to verl, as {reason}. {_ADVICE}", stacklevel=1)


def _loss_config(loss_function: Any) -> Any:
    """None unless the loss is verl's own, since any other may do anything with the logits."""
    from verl.trainer.distillation import losses
    from verl.trainer.distillation.fsdp import losses as on_logits

    function = getattr(loss_function, "func", loss_function)
    chain = (
        function,
        getattr(losses, "compute_topk_loss", None),
        getattr(on_logits, "compute_forward_kl_topk", None),
    )
    homes = [getattr(f, "__globals__", {}).get("__name__") for f in chain]
    if homes != [losses.__name__, losses.__name__, on_logits.__name__]:
        return None
    config = getattr(loss_function, "keywords", {}).get("distillation_config")
    return None if config is None else config.distillation_loss


def patch_engine(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "FSDPEngineWithLMHead", "", exact=False)
    engine = module.FSDPEngineWithLMHead
    host.require(engine, "forward_step", "self micro_batch loss_function forward_only")
    host.require(
        engine, "prepare_model_outputs", "self output output_args micro_batch logits_processor_func"
    )
    host.require(engine, "_gather_and_unpad_packed", "self tensor pad_size")
    engine.forward_step = _with_teacher(module, engine.forward_step)
    engine.prepare_model_outputs = _with_every_field(engine.prepare_model_outputs)


def _with_teacher(module: ModuleType, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def forward_step(self: Any, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        flag = functools.partial(module.tu.get_non_tensor_data, micro_batch)
        if not (flag("use_fused_kernels", False) and flag("distillation_use_topk", False)):
            return theirs(self, micro_batch, loss_function, forward_only)
        if (config := _loss_config(loss_function)) is None:
            _step_aside("the loss is not verl's own, and may need the logits")
            return theirs(self, micro_batch, loss_function, forward_only)
        batch = micro_batch.to(module.get_device_id())
        step = _DistillBatch(self, batch, config, flag("use_remove_padding", True))
        token = _step.set(step)
        try:
            with self.module.register_forward_hook(step.attach):
                return theirs(self, batch, loss_function, forward_only)
        finally:
            _step.reset(token)

    return forward_step


def _with_every_field(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """verl's fused branches read no overlap metrics, and nothing at all from a padded batch."""

    @functools.wraps(theirs)
    def prepare_model_outputs(
        self: Any, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any
    ) -> Any:
        run = functools.partial(theirs, self, output, output_args, micro_batch)
        aux, step = getattr(output, "fused_linear_aux", None), _step.get()
        if step is None or not isinstance(aux, _Aux):
            return run(logits_processor_func)
        if _loss_config(logits_processor_func) is not step.config:
            _step_aside("the engine's subclass passes a logits processor of its own")
            del output.fused_linear_aux
            return run(logits_processor_func)
        results = run(logits_processor_func)
        offsets = micro_batch["input_ids"].offsets()
        for name, x in vars(aux).items():
            if name in results:
                continue
            if step.packed:
                values = self._gather_and_unpad_packed(x[0], output_args["pad_size"])
            else:
                values = x[torch.arange(x.shape[1], device=x.device) < offsets.diff()[:, None]]
            results[name] = torch.nested.nested_tensor_from_jagged(values, offsets)
        return results

    return prepare_model_outputs
