"""A vocabulary split over the ranks of a process group, in rank order and in any sizes."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rlfuse.backends import Softmax
from rlfuse.ops import _inputs


class Shard(NamedTuple):
    """This rank's first token among the `total`. Without a `group` it has them all."""

    group: str
    first: Tensor | int
    total: Tensor | int


def group_name(process_group: object) -> str:
    """A registered op can take only the group's name. "" means no sharding."""
    if process_group is None:
        return ""
    if not isinstance(process_group, dist.ProcessGroup):
        raise TypeError(
            f"process_group must be a ProcessGroup or None, got {type(process_group).__name__}"
        )
    return process_group.group_name


def _group(name: str) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def gather(x: Tensor, name: str) -> Tensor:
    parts = [torch.empty_like(x) for _ in range(_group(name).size())]
    dist.all_gather(parts, x, group=_group(name))
    return torch.stack(parts)


def locate(targets: Tensor, mask: Tensor, width: int, name: str) -> tuple[Shard, Tensor]:
    """The shard, and flat targets counted from its first token, after checking their values."""
    if not name:
        _inputs.target_values(targets, mask, width)
        return Shard(name, 0, width), targets.flatten().clone()
    widths = gather(targets.new_full((1,), width), name)
    shard = Shard(name, widths[: _group(name).rank()].sum(), widths.sum())
    if _inputs.on_host(widths):
        _inputs.target_values(targets, mask, int(shard.total))
    return shard, targets.flatten() - shard.first


def least(x: Tensor, name: str) -> Tensor:
    return gather(x[None], name).amin()


def combine(
    targets: Tensor,
    mask: Tensor,
    width: int,
    softmax: Softmax,
    name: str,
    logprobs: Tensor,
    entropy: Tensor | None,
    stats: Tensor,
) -> None:
    """Turns one shard's flat results into the whole vocabulary's, in place and alike on all ranks.

    With `w` a shard's share of the probability, l = l_owner + log w_owner and
    H = sum of w (H_shard - log w).
    """
    owns = (targets >= 0) & (targets < width)
    mine = torch.cat([stats, logprobs[:, None], owns[:, None]], 1)
    top, log_sum, shard_entropy, shard_logprobs, owner = gather(mine, name).unbind(2)
    stats[:, 0] = top.amax(0)
    mass = (top - stats[:, 0]) * softmax.scale + log_sum
    stats[:, 1] = mass.logsumexp(0)
    log_share = mass - stats[:, 1]
    # A shard of banned tokens has no distribution of its own.
    picked = torch.where(log_share == -torch.inf, log_share, shard_logprobs + log_share)
    picked = torch.where(owner != 0, picked, 0).sum(0)
    logprobs.copy_(torch.where(mask, torch.where(owner.any(0), picked, torch.nan), 0))
    if entropy is not None:
        share = log_share.exp()
        stats[:, 2] = torch.where(share == 0, 0, share * (shard_entropy - log_share)).sum(0)
        entropy.copy_(torch.where(mask, stats[:, 2], 0))


def add_across(x: Tensor, name: str) -> None:
    dist.all_reduce(x, group=_group(name))
