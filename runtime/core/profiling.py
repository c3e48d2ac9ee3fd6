"""Per-stage times. The pipeline calls a `StageCallback` at the end of each stage."""

from collections import defaultdict
from threading import get_ident
from time import perf_counter
from typing import Protocol


class StageCallback(Protocol):
    def __call__(self, stage: str, seconds: float | None = None) -> None:
        """Record that `stage` has ended. `seconds` is its duration, if another clock measured it."""


def ignore_stage(stage: str, seconds: float | None = None) -> None:
    """The `StageCallback` that records nothing."""


class StageTimer:
    """A `StageCallback` that sums the seconds of each stage. It ignores calls from threads other than its creator."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._thread_id = get_ident()
        self._stage_start = perf_counter()

    def __call__(self, stage: str, seconds: float | None = None) -> None:
        if get_ident() != self._thread_id:
            return
        if seconds is None:
            now = perf_counter()
            seconds = now - self._stage_start
            self._stage_start = now
        self.seconds[stage] += seconds
