"""The plot of correct matches against time."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from runtime.core.atomic import atomic_write


def plot_matches_against_time(rows: list[dict[str, Any]], baseline_names: Collection[str], output_path: Path) -> None:
    """Plot one point per method, at its geometric means over the `rows` of `evaluate_methods`. Baselines are gray."""
    points_by_method = defaultdict(list)
    for row in rows:
        points_by_method[row["method"]].append((row["ms"], max(row["correct"], 1)))
    figure = Figure((6.4, 3.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", xlabel="ms for a pair of images", ylabel="correct matches")
    for name, points in points_by_method.items():
        x, y = np.exp(np.log(points).mean(0))
        axes.scatter(x, y, s=60, color="gray" if name in baseline_names else "tab:blue")
        axes.annotate(name, (x, y), (0, 8), textcoords="offset points", ha="center", parse_math=False)
    axes.margins(0.15)
    axes.set_ylim(0)
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3, which="both")
    with atomic_write(output_path) as temporary_path:
        figure.savefig(temporary_path, format=output_path.suffix[1:].lower())
