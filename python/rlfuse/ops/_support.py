"""The softmax over each token's own set of ids, which reads only those rows of the weight."""

import torch
from torch import Tensor

from rlfuse.backends import Segments, squashed, weighted
from rlfuse.ops import _chosen, _inputs
from rlfuse.ops._chosen import PADDING
from rlfuse.ops._head import Head, Scores
from rlfuse.ops._sparse_head import Entries

Support = Tensor | tuple[Tensor, Tensor]


def tensors(support: object, targets: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The ids, and their offsets unless they are padded."""
    if support is None:
        return None, None
    if isinstance(support, Tensor):
        return _signed(_chosen.padded_ids("support", support, targets)), None
    if not isinstance(support, (tuple, list)) or len(support) != 2:
        raise TypeError(
            "support must be a tensor padded with -1, or a pair of tensors (ids, offsets), "
            f"got {type(support).__name__}"
        )
    ids = _inputs.integers("support's ids", support[0], targets)
    if ids.dim() != 1:
        raise ValueError(f"support's ids must be flat, got shape {list(ids.shape)}")
    offsets = _inputs.integers("support's offsets", support[1], targets)
    return _signed(ids), _inputs.shaped("support's offsets", offsets, (targets.numel() + 1,)).long()


def _signed(ids: Tensor) -> Tensor:
    return ids if ids.dtype.is_signed else ids.long()


class Sets:
    """The live rows' sets. `rows` marks those that have one, and `count` counts their ids."""

    def __init__(self, ids: Tensor, offsets: Tensor | None, live: Tensor) -> None:
        self._ids, self._owner = ids.flatten(), None
        self._valid = live.new_ones(())
        if offsets is None:
            self._width = ids.shape[-1]
            present = (ids != PADDING).reshape(live.shape[0], self._width) & live[:, None]
            self.rows = present.any(1)
        else:
            _inputs.offsets_values("support's offsets", offsets, ids.shape[0], "ids")
            segments = Segments(offsets, ids.shape[0])
            self._owner, self._valid = segments.index, segments.valid
            present = (ids != PADDING) & live[self._owner]
            before = torch.nn.functional.pad(present.cumsum(0), (1, 0))
            self.rows = before[segments.offsets].diff() > 0
        self._live, self._present = live, present.flatten()
        self.count = self._present.count_nonzero()

    def mark_bad_offsets(self, out: Scores) -> None:
        """Offsets that the host could not check make every live log-prob NaN."""
        out.logprobs.view(-1).masked_fill_(self._live & ~self._valid, torch.nan)

    def score(
        self, head: Head, count: int, entropy: bool, out: Scores, chosen: _chosen.Reader
    ) -> Entries:
        """Puts the results of `rows` in `out` and `chosen`, which are blank."""
        places = torch.nonzero_static(self._present, size=count)[:, 0]
        rows = places // self._width if self._owner is None else self._owner[places]
        ids = self._ids[places].long()
        bounds = torch.arange(self.rows.shape[0] + 1, device=rows.device)
        segments = Segments(torch.searchsorted(rows, bounds), count)
        bad = self._bad_rows(head, segments, ids)

        # Sorting within each row shows repeated ids, and leaves no trace of the caller's order.
        keys = (rows << 32 | ids.clamp(0, 2**31 - 1)).sort().values
        ids = (keys & 0xFFFFFFFF) - head.shard.first
        repeated = torch.nn.functional.pad(keys.diff() == 0, (1, 0))
        ids = ids.masked_fill(repeated | (ids < 0) | (ids >= head.weight.shape[0]), PADDING)
        entries = Entries(rows.int(), ids.int(), head.logits_at(rows.int(), ids.int()))

        if chosen.size:
            _read_chosen(head, keys, entries, segments, chosen)

        scores = _softmax(head, entries, segments)
        head.combine(bounds[:-1], scores, entropy)
        scores.logprobs.masked_fill_(bad, torch.nan)
        for x in scores:
            x.view(x.shape[0], -1).masked_fill_(~self.rows[:, None], 0)
        out.put(bounds[:-1], scores)
        return entries

    def _bad_rows(self, head: Head, segments: Segments, ids: Tensor) -> Tensor:
        """The rows with an id out of range or without their target. On the CPU they raise."""
        targets = head.targets + head.shard.first
        outside = (ids < 0) | (ids >= head.shard.total)
        lacking = self.rows & (segments.sum((ids == targets[segments.index]).float()) == 0)
        if _inputs.on_host(ids):
            if outside.numpy().any():
                raise ValueError(
                    f"support must hold ids in [0, {head.shard.total}) or {PADDING}, "
                    f"got {ids.numpy()[outside.numpy()][0]}"
                )
            if lacking.numpy().any():
                row = lacking.numpy().argmax()
                raise ValueError(
                    f"targets must be in their support, but the set of token {row} (counted over "
                    f"the flattened targets) lacks its target, {targets.numpy()[row]}"
                )
        return lacking | (segments.sum(outside.float()) > 0)


def _read_chosen(
    head: Head, keys: Tensor, entries: Entries, segments: Segments, chosen: _chosen.Reader
) -> None:
    """`keys` are the entries' sorted rows and ids. A token outside its row's set stays at -inf."""
    k, last = chosen.top_k, keys.shape[0] - 1
    rows = torch.arange(chosen.ids.shape[0], device=keys.device)[:, None]
    named = rows << 32 | chosen.ids[:, k:]
    places = torch.searchsorted(keys, named).clamp(max=last)
    chosen.logits[:, k:] = entries.logits[places].where(keys[places] == named, -torch.inf)
    if k:
        order = entries.logits.argsort(descending=True, stable=True)
        order = order[entries.rows[order].argsort(stable=True)]
        places = segments.offsets[:-1, None] + torch.arange(k, device=keys.device)
        best = order[places.clamp(max=last)]
        found = (places < segments.offsets[1:, None]) & (entries.ids[best] != PADDING)
        chosen.logits[:, :k] = entries.logits[best].where(found, -torch.inf)
        chosen.ids[:, :k] = (entries.ids[best] + head.shard.first).where(found, PADDING)


def _softmax(head: Head, entries: Entries, segments: Segments) -> Scores:
    """As `logprobs_forward`, for rows of any length."""
    rows = segments.index
    squash, scale = head.softmax.of_rows(rows)
    y = squashed(entries.logits, squash)
    top = segments.max(y).clamp(min=torch.finfo(y.dtype).min)
    exponents = (y - top[rows]) * scale
    log_sum = segments.sum(exponents.exp()).log()
    log_p = exponents - log_sum[rows]
    entropy = segments.sum(-weighted(log_p.exp(), log_p))
    is_target = (entries.ids == head.targets[rows]) & (entries.ids != PADDING)
    logprobs = segments.sum(log_p.where(is_target, 0))
    return Scores(logprobs, entropy, torch.stack([top, log_sum, entropy], 1))
