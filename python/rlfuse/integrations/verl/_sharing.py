"""Compute each token of a micro-batch's prefix tree once in verl's FSDP engine.

The engine gets only each row's tail, from where it leaves the other rows. While it runs them, the
model's body computes the whole tree instead, and returns the tails' hidden states. So the head, the
temperature and the outputs stay verl's, whichever it is set to use. The outputs are then spread
over the whole rows for the loss.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rlfuse import models
from rlfuse.integrations._host import HostLibrary


def patch_engine(host: HostLibrary, module: ModuleType) -> None:
    host.require(module, "FSDPEngineWithLMHead", "", exact=False)
    engine = module.FSDPEngineWithLMHead
    host.require(engine, "forward_step", "self micro_batch loss_function forward_only")
    theirs = engine.forward_step

    @functools.wraps(theirs)
    def forward_step(self: Any, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        step = functools.partial(theirs, self, forward_only=forward_only)
        if reason := _obstacle(self, micro_batch, module.__name__):
            warnings.warn(f"prompts run unshared, once per row, because {reason}", stacklevel=1)
            return step(micro_batch, loss_function)
        return _shared_step(step, self.module, micro_batch, loss_function, module.get_device_id())

    engine.forward_step = forward_step


def _obstacle(engine: Any, batch: Any, verls_module: str) -> str | None:
    """The causes that lie with the engine or the batch. `models` knows the model's own."""
    from verl.utils.model import extract_multi_modal_inputs

    for method in (engine.prepare_model_inputs, engine.prepare_model_outputs):
        if method.__module__ != verls_module:
            return f"{method.__qualname__} overrides the FSDP engine's"
    if engine.use_ulysses_sp:
        return "ulysses_sequence_parallel_size is above 1"
    if engine.pad_to_length:
        return "pad_to_length asks for fixed shapes"
    if hasattr(engine.module, "v_head"):
        return "the critic has TRL's value head"
    if extract_multi_modal_inputs(batch.get("multi_modal_inputs", [])):
        return "the batch has multimodal inputs"
    positions = batch["position_ids"].values().cpu()
    if not torch.equal(positions.long(), _ranges(0, batch["input_ids"].offsets().diff().cpu())):
        return "position_ids don't count each row's tokens from 0"
    return None


def _shared_step(
    step: Callable[..., Any], model: nn.Module, batch: Any, loss_function: Any, device: Any
) -> Any:
    from verl.utils.tensordict_utils import get_non_tensor_data

    lengths = batch["input_ids"].offsets().diff().cpu().long()
    rows = batch["input_ids"].values().cpu().split(lengths.tolist())
    # verl also scores a row's last token, so each row gets one more for that to predict.
    ids = nn.functional.pad(pad_sequence(list(rows), batch_first=True), (0, 1)).to(device)
    real = (torch.arange(ids.shape[1]) <= lengths[:, None]).to(device)
    tree = models.lay_out(model, ids, real, None, "auto")
    if tree.tree is None:
        return step(batch, loss_function)

    batch = batch.to(device)
    tails, starts = batch, torch.zeros_like(lengths)
    # A teacher's top-k is laid out by whole rows, and meets the logits inside the engine.
    if not get_non_tensor_data(batch, "distillation_use_topk", False):
        starts, places = _find_tails(rows, batch["temperature"])
        tails = _cut(batch, starts, lengths)
    steps = (starts[:, None] + torch.arange(int((lengths - starts).max()))).to(device)
    nodes = tree.source.gather(1, (steps + 1).clamp(max=ids.shape[1] - 1))
    if get_non_tensor_data(batch, "use_remove_padding", True):
        nodes = nodes[steps < lengths.to(device)[:, None]][None]

    def spread(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        index, offsets = places.to(device), batch["input_ids"].offsets()
        return {
            name: torch.nested.nested_tensor_from_jagged(x.values().index_select(0, index), offsets)
            for name, x in outputs.items()
        }

    def loss_on_rows(model_output: dict[str, Tensor], data: Any, **options: Any) -> Any:
        return loss_function(model_output=spread(model_output), data=batch, **options)

    with _body_on_tree(models.causal_lm(model), tree, nodes):
        if tails is batch:
            return step(batch, loss_function)
        loss, report = step(tails, loss_function and loss_on_rows)
    return loss, {**report, "model_output": spread(report["model_output"])}


def _find_tails(rows: tuple[Tensor, ...], temperature: Any) -> tuple[Tensor, Tensor]:
    """Return where each row's tail starts, and where each token's outputs lie among the tails'.

    Rows have a position's outputs in common if they agree on its next token and its temperature.
    """
    groups = temperature.tolist() if isinstance(temperature, Tensor) else None
    order, shared = models.trie_order(rows, groups)
    starts = torch.zeros(len(rows), dtype=torch.long)
    starts[order] = (torch.tensor(shared) - 1).clamp(min=0)
    sizes = torch.tensor([len(row) for row in rows]) - starts
    places = list(torch.arange(int(sizes.sum())).split(sizes.tolist()))
    for before, row in pairwise(order):
        places[row] = torch.cat([places[before][: starts[row]], places[row]])
    return starts, torch.cat(places)


def _cut(batch: Any, starts: Tensor, lengths: Tensor) -> Any:
    """Return `batch` without each row's tokens before its start."""
    tails, sizes = batch.clone(recurse=False), lengths - starts
    index = _ranges(lengths.cumsum(0) - sizes, sizes)
    offsets = nn.functional.pad(sizes.cumsum(0), (1, 0)).to(batch["input_ids"].device)
    for name in ("input_ids", "position_ids"):
        tails[name] = torch.nested.nested_tensor_from_jagged(batch[name].values()[index], offsets)
    return tails


def _ranges(starts: Tensor | int, sizes: Tensor) -> Tensor:
    """Each `range(start, start + size)`, end to end."""
    shifts = starts - (sizes.cumsum(0) - sizes)
    return torch.arange(int(sizes.sum())) + shifts.repeat_interleave(sizes)


@contextmanager
def _body_on_tree(lm: Any, tree: Any, nodes: Tensor) -> Iterator[None]:
    """Whatever `lm`'s body is given, it computes `tree` and returns the states of `nodes`."""

    def before(_body: nn.Module, _args: Any, _options: Any) -> Any:
        return (), arguments

    def after(_body: nn.Module, _args: Any, output: Any) -> None:
        states = output.last_hidden_state[0].index_select(0, nodes.flatten())
        output.last_hidden_state = states.view(*nodes.shape, -1)

    with (
        models.model_arguments(lm, tree) as arguments,
        lm.base_model.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        lm.base_model.register_forward_hook(after),
    ):
        yield


def patch_trainer(host: HostLibrary, module: ModuleType) -> None:
    """The v1 trainer ignores `trainer.balance_batch`, and always deals a group to many ranks."""
    host.require(module, "PPOTrainer", "", exact=False)
    host.require(module.PPOTrainer, "_balance_batch", "self batch metrics", exact=False)
    theirs = module.PPOTrainer._balance_batch

    @functools.wraps(theirs)
    def balance_batch(self: Any, batch: Any, metrics: Any, *args: Any, **options: Any) -> Any:
        if self.config.trainer.balance_batch:
            return theirs(self, batch, metrics, *args, **options)
        batch = theirs(self, batch, {}, *args, **options)  # It also pads to a whole number of rows.
        # A key begins with its prompt's id.
        batch.reorder(sorted(range(len(batch.keys)), key=batch.keys.__getitem__))
        return batch

    module.PPOTrainer._balance_batch = balance_batch
