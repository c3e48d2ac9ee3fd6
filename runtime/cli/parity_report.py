"""The table that `rfmatch doctor --check` and `rfmatch-export --check` print."""

from collections.abc import Iterable

from runtime.cli.common import format_table
from runtime.evaluation.parity import ParityResult


def print_report(results: Iterable[ParityResult]) -> int:
    """Print each error beside its tolerance, and return the exit status: 0 if all passed, else 1."""
    results = list(results)
    rows = [
        (
            result.stage,
            result.metric,
            f"{result.error:.2g}",
            f"{result.tolerance:g}",
            "ok" if result.passed else "FAILED",
        )
        for result in results
    ]
    print(format_table(["Stage", "Metric", "Error", "Tolerance", "Result"], rows))
    return int(not all(result.passed for result in results))
