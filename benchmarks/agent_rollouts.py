"""Trivial rollouts a second, end to end: queued, run on Ray workers, stored and read back."""

import argparse
import time

import psutil

from rlfuse.agents import Trainer, algo


def cpu_seconds():
    """Of this process and all that it started, Ray's own included."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [me, *me.children(recursive=True)])


async def run_batch(store, count):
    ids = [(await store.enqueue_rollout(number)).rollout_id for number in range(count)]
    done = await store.wait_for_rollouts(rollout_ids=ids, timeout=120)
    rewards = [(await store.query_spans(one.rollout_id))[0].attributes["reward"] for one in done]
    assert rewards == list(range(count))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=3000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--concurrency", type=int, default=1)
    options = parser.parse_args()

    @algo
    async def measure(*, store):
        await run_batch(store, 100)  # starts the agents' processes
        cpu, start = cpu_seconds(), time.perf_counter()
        await run_batch(store, options.rollouts)
        return time.perf_counter() - start, cpu_seconds() - cpu

    trainer = Trainer(algorithm=measure, n_workers=options.workers, concurrency=options.concurrency)
    seconds, cpu = trainer.fit(lambda task, resources: task)
    print(
        f"{options.rollouts / seconds:.0f} rollouts a second, "
        f"{1000 * cpu / options.rollouts:.2f} ms of CPU each "
        f"({options.rollouts} rollouts, {options.workers} workers x {options.concurrency})"
    )


if __name__ == "__main__":
    main()
