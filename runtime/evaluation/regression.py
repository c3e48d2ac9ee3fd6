"""Comparison of a benchmark with an earlier one, from `rfmatch bench --json`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from runtime.errors import InputError


class BenchmarkCase(NamedTuple):
    """The settings that two runs must share to be comparable."""

    label: str
    size: str
    max_keypoints: int
    thread_count: int

    @classmethod
    def from_run(cls, run: dict[str, Any]) -> "BenchmarkCase":
        return cls(run["label"], run["size"], run["max_keypoints"], run["threads"])

    def __str__(self) -> str:
        return f"{self.label} at {self.size}, K = {self.max_keypoints}, threads = {self.thread_count}"


MedianTimes = dict[BenchmarkCase, dict[str, float]]  # case -> "extract" or "match" -> ms


def read_median_times(path: Path) -> MedianTimes:
    """Return the median times in a file written by `rfmatch bench --json`, or raise an `InputError`."""
    try:
        runs = json.loads(path.read_bytes())["runs"]
        return {
            BenchmarkCase.from_run(run): {call: float(run["ms"][call]["median"]) for call in ("extract", "match")}
            for run in runs
        }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} was not written by rfmatch bench --json") from error


def find_regressions(runs: list[dict[str, Any]], expected_times: MedianTimes, tolerance: float) -> list[str]:
    """Return a message for each call of a model that exceeds its expected time by more than the fraction `tolerance`.

    Raises:
        InputError: `expected_times` lacks the case of one of the models' `runs`.
    """
    messages = []
    for run in runs:
        if run["is_baseline"]:
            continue
        case = BenchmarkCase.from_run(run)
        if case not in expected_times:
            raise InputError(f"the --baseline file has no run of {case}")
        for call, expected_ms in expected_times[case].items():
            actual_ms = run["ms"][call]["median"]
            if not actual_ms <= expected_ms * (1 + tolerance):
                messages.append(f"{case}: {call} takes {actual_ms:.2f} ms, against {expected_ms:.2f} ms before")
    return messages
