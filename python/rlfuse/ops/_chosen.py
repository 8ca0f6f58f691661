"""Log-probs of tokens besides the target: a row's likeliest, and those that the caller names.

Both kinds lie side by side in `[N, top_k + K]` tensors, and have one gradient. Each adds
g (onehot - p) to its row's, so the vocabulary kernels only need the sum of the row's g.
"""

import math
import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from rlfuse.backends import Backend, Softmax, squashed, weighted
from rlfuse.ops import _inputs, _shards
from rlfuse.ops._results import TokenScores

PADDING = -1
_LEAST_BLOCK = 64
# OpenAI-style servers send this in place of -inf, which JSON lacks.
_ABSENT = -9999.0


class Choice(NamedTuple):
    """A `top_k` of 0 asks for none."""

    score_ids: Tensor | None = None
    top_k: int = 0

    @property
    def size(self) -> int:
        return self.top_k + (0 if self.score_ids is None else self.score_ids.shape[-1])

    def results(
        self, logprobs: Tensor, entropy: Tensor | None, live: Tensor, chosen: Tensor, top: Tensor
    ) -> TokenScores:
        """From an op's outputs. Blanking here also keeps a NaN upstream out of its backward."""
        top_logprobs = scored = None
        if self.top_k:
            top_logprobs = chosen[..., : self.top_k].where(live[..., None], 0)
        if self.score_ids is not None:
            named = live[..., None] & (self.score_ids != PADDING)
            scored = chosen[..., self.top_k :].where(named, 0)
        return TokenScores(
            logprobs=logprobs,
            entropy=entropy,
            mask=live,
            top_ids=top if self.top_k else None,
            top_logprobs=top_logprobs,
            scored=scored,
        )

    def allocate(self, like: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """As `Reader.finish` returns them."""
        dtype, flat = _inputs.working_dtype(like), (targets.numel(), self.size)
        return (
            like.new_empty((*targets.shape, self.size), dtype=dtype),
            targets.new_empty((*targets.shape, self.top_k)),
            targets.new_empty(flat),
            like.new_empty(flat, dtype=dtype),
        )


def choice(score_ids: object, top_k: object, targets: Tensor) -> Choice:
    ids = None if score_ids is None else padded_ids("score_ids", score_ids, targets).long()
    if top_k is None:
        return Choice(ids)
    if isinstance(top_k, bool) or not isinstance(top_k, (int, numbers.Integral)):
        raise TypeError(f"top_k must be an int or None, got {type(top_k).__name__}")
    if int(top_k) < 1:
        raise ValueError(f"top_k must be at least 1, got {top_k}")
    return Choice(ids, int(top_k))


def padded_ids(name: str, x: object, targets: Tensor) -> Tensor:
    ids = _inputs.integers(name, x, targets)
    if ids.dim() == 0 or ids.shape[:-1] != targets.shape:
        shape = ", ".join([*map(str, targets.shape), "K"])
        raise ValueError(f"{name} must have shape [{shape}], got {list(ids.shape)}")
    return ids


def listed(ids: Tensor, logprobs: Tensor, mask: Tensor | None) -> Tensor:
    """Which entries of a server's `[B, T, K]` top log-probs count: not padding, nor repeats."""
    # Compared in their own dtype, since bf16 holds -9999 as -9984.
    ids = ids.long().masked_fill(logprobs <= logprobs.new_full((), _ABSENT), PADDING)
    ordered, order = ids.sort(dim=2, stable=True)
    again = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
    counts = (ids != PADDING) & ~again.scatter(2, order, again)
    return counts if mask is None else counts & (mask[..., None] != 0)


class Reader:
    """Collects the chosen tokens' logits, which stay -inf if another rank has them."""

    def __init__(
        self, choice: Choice, like: Tensor, targets: Tensor, mask: Tensor, shard: _shards.Shard
    ) -> None:
        self._shard, self.top_k, self.size = shard, choice.top_k, choice.size
        self._outputs = choice.allocate(like, targets)
        _, _, self.ids, self.logits = self._outputs
        if not self.size:
            return
        self._live = mask.view(-1, 1)
        self.logits.fill_(-torch.inf)
        self.ids.fill_(PADDING)
        if choice.score_ids is not None:
            named = self.ids[:, self.top_k :]
            named.copy_(choice.score_ids.reshape(named.shape)).masked_fill_(~self._live, PADDING)
        self._bad = (self.ids < PADDING) | (self.ids >= shard.total)
        if _inputs.on_host(targets) or not shard.group:
            self._check(int(shard.total))

    def _check(self, vocabulary: int) -> None:
        if self.top_k > vocabulary:
            raise ValueError(f"top_k must be at most {vocabulary}, got {self.top_k}")
        if _inputs.on_host(self.ids):
            for bad in self.ids.numpy()[self._bad.numpy()][:1]:
                raise ValueError(f"score_ids must be in [0, {vocabulary}) or {PADDING}, got {bad}")

    def read(self, logits: Tensor, rows: Tensor | slice) -> None:
        """`logits` are `[B, T, V]`, and hold this rank's part of those `rows`."""
        runs, run, width = logits.shape
        if found := min(self.top_k, width):
            values, ids = (x.flatten(0, 1) for x in _largest(logits, found))
            self.logits[rows, :found] = values.to(self.logits.dtype)
            self.ids[rows, :found] = ids + self._shard.first
        if named := self.size - self.top_k:
            ids = self.ids[rows, self.top_k :] - self._shard.first
            columns = ids.clamp(0, width - 1)
            values = logits.gather(2, columns.view(runs, run, named)).flatten(0, 1)
            values = values.to(self.logits.dtype).where(columns == ids, -torch.inf)
            self.logits[rows, self.top_k :] = values

    def logprobs_of(self, rows: Tensor, softmax: Softmax, stats: Tensor) -> Tensor:
        """Of `rows` that were read and are not sharded. `stats` are those rows' own."""
        y = squashed(self.logits[rows], softmax.squash)
        return _log_softmax(y, softmax.of_rows(rows), stats).masked_fill(self._bad[rows], torch.nan)

    def finish(self, softmax: Softmax, stats: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The log-probs and the top ids. Then, for backward, the shard's ids and the logits."""
        if self.size:
            logprobs, top_ids, ids, logits = self._outputs
            if self._shard.group:
                self._combine()
            ids.masked_fill_(~self._live, PADDING)
            top_ids.copy_(ids[:, : self.top_k].reshape(top_ids.shape))
            log_p = _log_softmax(squashed(logits, softmax.squash), softmax, stats)
            logprobs.copy_(log_p.masked_fill(self._bad, torch.nan).view(logprobs.shape))
            ids -= self._shard.first
        return self._outputs

    def _combine(self) -> None:
        logits, k = _shards.gather(self.logits, self._shard.group), self.top_k
        self.logits.copy_(logits.amax(0))
        if k:
            ids = _shards.gather(self.ids, self._shard.group)
            logits, ids = (torch.cat(x[..., :k].unbind(), 1) for x in (logits, ids))
            # Unused slots go last, so that a banned token is preferred to none.
            order = (ids == PADDING).byte().argsort(dim=1, stable=True)
            logits, best = logits.gather(1, order).sort(dim=1, descending=True, stable=True)
            self.logits[:, :k] = logits[:, :k]
            self.ids[:, :k] = ids.gather(1, order).gather(1, best[:, :k])


def _largest(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` at about the cost of a maximum: the k largest lie in the k best blocks."""

    def best(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.max(2, keepdim=True) if k == 1 else x.topk(k)

    width = logits.shape[2]
    size = _LEAST_BLOCK * max(1, math.isqrt(width // k) // _LEAST_BLOCK)
    if width < 2 * k * size:
        return best(logits)
    _, blocks = best(logits.unfold(2, size, size).amax(3))
    inside = blocks[..., None] * size + torch.arange(size, device=logits.device)
    rest = torch.arange(width - width % size, width, device=logits.device)
    columns = torch.cat([inside.flatten(2), rest.expand(*logits.shape[:2], -1)], 2)
    values, places = best(logits.gather(2, columns))
    return values, columns.gather(2, places)


def _per_row(scale: float | Tensor) -> float | Tensor:
    return scale[:, None] if isinstance(scale, Tensor) else scale


def _log_softmax(y: Tensor, softmax: Softmax, stats: Tensor) -> Tensor:
    return (y - stats[:, :1]) * _per_row(softmax.scale) - stats[:, 1:2]


class Upstream(NamedTuple):
    """The gradients of the rows' results. The chosen tokens' `ids` count from the shard's first."""

    logprobs: Tensor
    entropy: Tensor | None = None
    chosen: Tensor | None = None
    ids: Tensor | None = None

    def of_rows(self, rows: Tensor) -> "Upstream":
        return Upstream(*(None if x is None else x[rows] for x in self))  # type: ignore[arg-type]

    def times(self, factor: Tensor) -> "Upstream":
        entropy, chosen = (None if x is None else x * factor for x in (self.entropy, self.chosen))
        return Upstream(self.logprobs * factor, entropy, chosen, self.ids)

    def used(self) -> Tensor:
        used = self.logprobs != 0
        if self.entropy is not None:
            used |= self.entropy != 0
        return used if self.chosen is None else used | (self.chosen != 0).any(1)

    def total(self) -> Tensor:
        """What multiplies -p."""
        return self.logprobs if self.chosen is None else self.logprobs + self.chosen.sum(1)


def upstream(
    stats: Tensor, grad: Tensor | None, entropy: Tensor | None, chosen: Tensor | None, ids: Tensor
) -> Upstream:
    """From the gradients that an op's backward is given."""
    return Upstream(
        _inputs.flat_gradient(grad, stats),
        None if entropy is None else _inputs.flat_gradient(entropy, stats),
        *(() if chosen is None or ids.shape[1] == 0 else (chosen.reshape(ids.shape), ids)),
    )


def slopes(
    logits: Tensor,
    softmax: Softmax,
    stats: Tensor,
    own: Tensor,
    total: Tensor,
    grad_entropy: Tensor | None,
    least_p: Tensor | None = None,
) -> Tensor:
    """dz = own - p (total + g_H (log p + H)), then the chain rule through the softcap.

    `logits`, `own` and `least_p` are `[N, K]`, and the others have a value for each row.
    """
    y = squashed(logits, softmax.squash)
    log_p = _log_softmax(y, softmax, stats)
    p, factor = log_p.exp(), total[:, None]
    if least_p is not None:
        p = p.maximum(least_p)
    if grad_entropy is not None:
        factor = factor + grad_entropy[:, None] * (log_p + stats[:, 2:])
    return through_softmax(own - weighted(p, factor), y, softmax)


def through_softmax(grad: Tensor, y: Tensor, softmax: Softmax) -> Tensor:
    """From the gradient of `scale * y` to that of the logits."""
    grad = grad * _per_row(softmax.scale)
    return grad * (softmax.squash * (1 - y * y).clamp(min=0)) if softmax.squash else grad


def fill_gradient(
    kernels: Backend,
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    softmax: Softmax,
    stats: Tensor,
    grad: Upstream,
    out: Tensor,
) -> None:
    """`logprobs_backward`, with the chosen tokens.

    Their entries are written again and not added to, which in half precision would cancel.
    """
    total = grad.total()
    if grad.chosen is None or grad.ids is None:
        kernels.logprobs_backward(logits, targets, mask, softmax, stats, total, grad.entropy, out)
        return
    ids, order = torch.cat([targets[:, None], grad.ids], 1).sort(dim=1, stable=True)
    columns = ids.clamp(0, logits.shape[2] - 1)
    each = torch.cat([grad.logprobs[:, None], grad.chosen], 1).gather(1, order)
    # A token that is named twice gets the sum of both gradients, in both places.
    running = torch.nn.functional.pad(each.where(columns == ids, 0).double().cumsum(1), (1, 0))
    first, last = (torch.searchsorted(columns, columns, right=right) for right in (False, True))
    own = (running.gather(1, last) - running.gather(1, first)).to(stats.dtype)
    index = columns.view(*logits.shape[:2], columns.shape[1])
    values = logits.gather(2, index).flatten(0, 1).to(stats.dtype)
    values = slopes(values, softmax, stats, own, total, grad.entropy)
    values = values.where((mask & grad.used())[:, None], 0)
    kernels.logprobs_backward(logits, targets, mask, softmax, stats, total, grad.entropy, out)
    out.scatter_(2, index, values.view(index.shape).to(out.dtype))
