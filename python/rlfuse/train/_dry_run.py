"""`rlfuse train --dry-run`: where a job's actors would go, and the memory that they would take."""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

import torch

from rlfuse.config import LanguageConfig
from rlfuse.train._cluster import ray_cluster, survey
from rlfuse.train._job import ActorLayout, Job
from rlfuse.train._memory import Estimate, estimate
from rlfuse.train._placement import Arrangement, Location, Node, arrange

_GIB = 2**30


def describe(job: Job[Any, Any], gpus: str | None = None, gpu_memory: float | None = None) -> str:
    """Plan for `gpus` (`8`, or `32x8` for 32 nodes) of `gpu_memory` GiB, or for what there is."""
    if gpu_memory is not None and not 0 < gpu_memory < math.inf:
        raise ValueError(f"--gpu-memory must be above 0 and finite, got {gpu_memory}")
    nodes, where, found_memory = _cluster(job.layout, gpus)
    if gpu_memory and not any(node.gpus for node in nodes):
        raise ValueError("--gpu-memory needs GPUs to plan for: add --gpus")
    arrangement = arrange(job.layout, nodes)
    lines = [job.description, "", f"Placement on {where}", *_placement(job.layout, arrangement)]
    if isinstance(job.config, LanguageConfig):
        capacity = gpu_memory * _GIB if gpu_memory else found_memory
        lines += ["", *_memory(job.config, arrangement, capacity)]
    return "\n".join(lines)


def _cluster(layout: ActorLayout, gpus: str | None) -> tuple[list[Node], str, float | None]:
    """Return the nodes, what to call them, and the bytes of a GPU if they are known."""
    if gpus is not None:
        match = re.fullmatch(r"(?:([1-9][0-9]{0,3})x)?([0-9]{1,3})", gpus)
        if not match:
            raise ValueError(f"--gpus must be like 8 or 32x8 (nodes x GPUs), got {gpus!r}")
        count, each = int(match[1] or 1), int(match[2])
        where = f"{_many(count, 'node')} with {_many(each, 'GPU')}" + " each" * (count > 1)
        return [Node(cpus=1, gpus=each)] * count, where, None
    if os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and _is_connected()):
        with ray_cluster():
            nodes = list(survey(layout).values())
        return nodes, f"the Ray cluster's {_many(len(nodes), 'node')}", None
    count = torch.cuda.device_count()
    sizes = [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count)]
    where = f"this machine, with {_many(count, 'GPU')}"
    return [Node(cpus=1, gpus=count)], where, min(sizes, default=None)


def _is_connected() -> bool:
    import ray

    return bool(ray.is_initialized())


def _placement(layout: ActorLayout, arrangement: Arrangement) -> Iterator[str]:
    roles = {"learner": arrangement.learners, "worker": arrangement.workers}
    actors: dict[int, list[str]] = {}
    for role, locations in roles.items():
        for node, group in groupby(sorted(locations, key=lambda x: x.node), lambda x: x.node):
            actors.setdefault(node, []).append(_actors(role, list(group)))
    for text, alike in groupby(sorted(actors), lambda node: "; ".join(actors[node])):
        yield f"  {_numbered('node', list(alike))}: {text}"
    if arrangement.sharing:
        yield "  Workers and learners share GPUs and take turns: one side sleeps in host memory."
    elif layout.max_staleness:
        yield "  Workers sample while the learners learn."


def _actors(role: str, locations: Sequence[Location]) -> str:
    gpus = sorted({gpu for location in locations for gpu in location.gpus})
    each = (
        f", {len(locations[0].gpus)} each"
        if len(locations) > 1 and len(locations[0].gpus) > 1
        else ""
    )
    return f"{_many(len(locations), role)} on {_numbered('GPU', gpus) if gpus else 'the CPU'}{each}"


def _memory(
    config: LanguageConfig, arrangement: Arrangement, capacity: float | None
) -> Iterator[str]:
    on_gpu = bool(arrangement.learners[0].gpus)
    if config.model.dtype == "auto":  # the GPUs that are planned for need not be here
        dtype = "bfloat16" if on_gpu else "float32"
        config = replace(config, model=replace(config.model, dtype=dtype))
    sizes = estimate(config)
    yield (
        f"Estimated memory for {sizes.parameters:,} parameters ({sizes.trained:,} trained) in "
        f"{config.model.dtype}, and rows of {sizes.row_tokens:,} tokens"
    )
    state, offloaded = asdict(sizes.state), on_gpu and config.model.offload
    learner = {} if offloaded else dict(state)
    learner |= {"working copies": sizes.working_copies, "activations": sizes.activations}
    sampler = _sampler(config, sizes, capacity)
    yield from _table("Each learner", learner)
    if offloaded:
        yield from _table("Each learner, offloaded to host memory", state)
    worker = "Each GPU of a" if config.rollout.tensor_parallel_size > 1 and on_gpu else "Each"
    yield from _table(f"{worker} {config.rollout.engine} worker", sampler)

    host = {
        "a learner as it loads": sizes.loaded,
        "weights in a node's Ray store": sizes.handed_over,
    }
    if arrangement.sharing:
        host["a sleeping learner"] = 0 if offloaded else sum(state.values()) - sizes.state.gradients
        host["a sleeping worker"] = sizes.sampler_weights * config.rollout.tensor_parallel_size
    yield from _table("Host memory, at different times", host, total=False)
    if on_gpu:
        stacked = max(Counter(arrangement.workers).values())
        peak = max(sum(learner.values()), stacked * sum(sampler.values()))
        yield from ("", *_verdict(config, sizes, peak, capacity))


def _sampler(config: LanguageConfig, sizes: Estimate, capacity: float | None) -> dict[str, int]:
    rows, cache = sizes.sampled_rows, sizes.sampled_rows * sizes.cache_per_row
    if capacity and (share := config.rollout.gpu_memory_utilization):  # vLLM takes all of it
        cache = max(int(share * capacity) - sizes.sampler_weights, 0)
        rows = cache // sizes.cache_per_row if sizes.cache_per_row else rows
    return {"weights": sizes.sampler_weights, f"cache for {_many(rows, 'row')}": cache}


def _verdict(
    config: LanguageConfig, sizes: Estimate, peak: int, capacity: float | None
) -> Iterator[str]:
    fullest = f"The fullest GPU holds about {_size(peak)}"
    if capacity is None:
        yield f"{fullest}. --gpu-memory checks that against its size."
        return
    yield f"{fullest} of {_size(capacity)}" + (": it does NOT fit." if peak > capacity else ".")
    share = config.rollout.gpu_memory_utilization
    if share and sizes.sampler_weights + sizes.cache_per_row > share * capacity:
        yield (
            f"vLLM's weights and one row's cache do NOT fit in {_size(share * capacity)}: raise "
            "rollout.tensor_parallel_size or rollout.gpu_memory_utilization."
        )


def _table(title: str, sizes: Mapping[str, int], total: bool = True) -> Iterator[str]:
    yield f"  {title}"
    rows = {**sizes, "total": sum(sizes.values())} if total else sizes
    yield from (f"    {name:<30}{_size(size):>12}" for name, size in rows.items() if size)


def _size(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB" if size >= _GIB else f"{size / 2**20:,.1f} MiB"


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _numbered(noun: str, numbers: Sequence[int]) -> str:
    """Such as `GPUs 0-3, 6`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{noun}{'s' * (len(numbers) > 1)} {spans}"
