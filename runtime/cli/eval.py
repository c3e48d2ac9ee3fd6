"""Measure accuracy on image pairs with known geometry, beside the baselines."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from runtime.cli import options
from runtime.cli.common import format_table, require_module
from runtime.core.atomic import atomic_write
from runtime.core.options import MatcherOptions
from runtime.core.outputs import validate_outputs
from runtime.core.validation import validate_positive
from runtime.errors import InputError

DEFAULT_MODELS = {"matching": "fast", "match-score": "rfnet", "repeatability": "vggdet", "fpr95": "spectral"}
DEFAULT_BASELINES = {
    "matching": ["orb", "sift"],
    "match-score": ["sift"],
    "repeatability": ["fast-corners"],
    "fpr95": ["sift"],
}
DEFAULT_MAX_KEYPOINTS = 1024
DEFAULT_MAX_SIDE = 640
DEFAULT_THRESHOLD_PX = 3.0
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

# The options that only some measures use.
MEASURES_BY_OPTION = {
    "threshold": ("repeatability",),
    "plot": ("matching",),
    "verifier": ("matching",),
    "max_keypoints": ("matching", "match-score", "repeatability"),
    "max_side": ("matching", "match-score", "repeatability"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, nargs="+", help="sequences, registered pairs, posed pairs or a Brown patch set")
    add("--measure", choices=DEFAULT_MODELS, default="matching", help="the metric (default: matching)")
    add("--models", nargs="+", metavar="MODEL", help="pretrained models or bundles (default: depends on --measure)")
    add("--peers", nargs="*", choices=["orb", "sift", "fast-corners"], help="baselines (default: depends on --measure)")
    add("--xfeat", type=Path, metavar="WEIGHTS", help="add XFeat as a baseline, from its .pt or .onnx file")
    add(
        "-k",
        "--max-keypoints",
        type=options.parse_positive_int,
        metavar="K",
        help="keypoints per image (default: 1024)",
    )
    add("--max-side", type=options.parse_positive_int, help="downscale images to this long side (default: 640)")
    add("--threshold", type=float, metavar="PX", help="the maximum distance of a repeated keypoint (default: 3)")
    add("--verifier", action=BooleanOptionalAction, help="run the models' verifiers (default: no)")
    add("--by-group", action="store_true", help="print one row per sequence or category")
    add("--threads", type=options.parse_positive_int, help="CPU threads for every method (default: up to 4)")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    add("--plot", type=Path, metavar="FILE", help="plot correct matches against time, as .png, .svg or .pdf")
    options.add_backend_options(parser)


def run(arguments: Namespace) -> None:
    from runtime.evaluation.accuracy import evaluate_methods
    from runtime.evaluation.baselines import open_xfeat_graph
    from runtime.evaluation.factory import create_methods

    _validate_arguments(arguments)
    validate_outputs({"--json": arguments.json, "--plot": arguments.plot}, [*arguments.data, arguments.xfeat])
    measure = arguments.measure
    matcher_options = MatcherOptions(
        backend=arguments.backend,
        max_keypoints=arguments.max_keypoints or DEFAULT_MAX_KEYPOINTS,
        threads=arguments.threads,
        precision=arguments.precision,
        max_side=arguments.max_side or DEFAULT_MAX_SIDE,
        verify=bool(arguments.verifier),
    )
    models = arguments.models or [DEFAULT_MODELS[measure]]
    baseline_names = DEFAULT_BASELINES[measure] if arguments.peers is None else arguments.peers
    with open_xfeat_graph(arguments.xfeat) as xfeat_path:
        methods = create_methods(models, baseline_names, xfeat_path, matcher_options)
    rows = evaluate_methods(
        methods,
        arguments.data,
        metric=measure,
        max_side=arguments.max_side or DEFAULT_MAX_SIDE,
        threshold=arguments.threshold or DEFAULT_THRESHOLD_PX,
        by_group=arguments.by_group,
    )

    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(format_table(columns, [[_format_cell(row.get(column, "")) for column in columns] for row in rows]))
    if arguments.json:
        with atomic_write(arguments.json) as temporary_path:
            temporary_path.write_text(json.dumps(rows, indent=1))
    if arguments.plot:
        from runtime.evaluation.plot import plot_matches_against_time

        plot_matches_against_time(rows, [method.name for method in methods if method.is_baseline], arguments.plot)


def _validate_arguments(arguments: Namespace) -> None:
    for name, measures in MEASURES_BY_OPTION.items():
        if getattr(arguments, name) is not None and arguments.measure not in measures:
            raise InputError(f"--{name.replace('_', '-')} does not apply to --measure {arguments.measure}")
    if arguments.threshold is not None:
        validate_positive("--threshold", arguments.threshold)
    if arguments.plot:
        require_module("matplotlib", "plot")
        if arguments.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise InputError(f"--plot must end with one of {', '.join(PLOT_SUFFIXES)}, got {arguments.plot}")


def _format_cell(value: object) -> object:
    if not isinstance(value, float):
        return value
    decimal_count = 0 if value >= 100 else 1 if value >= 10 else 3
    return f"{value:.{decimal_count}f}"
