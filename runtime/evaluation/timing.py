"""Interleaved timing, in which other load on the machine affects every job equally."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter

import numpy as np


def time_interleaved(
    jobs: Mapping[str, Callable[[], object]], count: int, min_seconds: float = 0.0
) -> dict[str, float]:
    """Return each job's median time in ms, after one warmup, over at least `count` rounds and `min_seconds`."""
    for job in jobs.values():
        job()
    seconds_by_job = defaultdict(list)
    deadline = perf_counter() + min_seconds
    round_count = 0
    while round_count < count or perf_counter() < deadline:
        for name, job in jobs.items():
            start = perf_counter()
            job()
            seconds_by_job[name].append(perf_counter() - start)
        round_count += 1
    return {name: 1000 * float(np.median(seconds)) for name, seconds in seconds_by_job.items()}
