"""Measure time and memory, with the baselines interleaved in the same run."""

import json
from argparse import ArgumentParser, Namespace
from itertools import product
from pathlib import Path
from typing import Any

from runtime import samples
from runtime.backends.sessions import resolve_thread_count
from runtime.cli import options
from runtime.cli.common import format_table
from runtime.core.atomic import atomic_write
from runtime.core.options import DEFAULT_MAX_SIDE, MatcherOptions
from runtime.core.outputs import validate_outputs
from runtime.core.validation import validate_positive
from runtime.errors import InputError

DEFAULT_TOLERANCE = 0.15


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parse_count = options.parse_positive_int
    add("images", type=Path, nargs="*", help="files or directories, played as a video (default: the two sample photos)")
    add("--models", nargs="+", default=["fast"], metavar="MODEL", help="pretrained models or bundles (default: fast)")
    add("--peers", nargs="*", choices=["orb", "sift"], default=["orb", "sift"], help="baselines (default: both)")
    add("--xfeat", type=Path, metavar="WEIGHTS", help="add XFeat as a baseline, from its .pt or .onnx file")
    add("--sizes", type=options.parse_size, nargs="+", default=[(640, 480)], metavar="WxH", help="default: 640x480")
    add("-k", "--max-keypoints", type=parse_count, nargs="+", default=[1024], metavar="K", help="default: 1024")
    add("--threads", type=parse_count, nargs="+", help="CPU threads for every method (default: up to 4)")
    add("--max-side", type=int, default=DEFAULT_MAX_SIDE, help="downscale longer frames; 0 for never (default: 1280)")
    add("--frames", type=parse_count, default=100, help="the number of frames to time per method (default: 100)")
    add("--idle", type=float, metavar="MS", help="sleep this long before each frame, as between a camera's frames")
    add("--no-refine", action="store_true", help="match with refine=False")
    add("--stages", action="store_true", help="print the time of each stage of the models")
    add("--no-cold-start", action="store_true", help="do not measure the start time and peak memory of new processes")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    add("--baseline", type=Path, metavar="FILE", help="exit with 1 if a model is slower than in this earlier --json")
    add("--tolerance", type=float, help="the fraction by which --baseline may be exceeded (default: 0.15)")
    options.add_backend_options(parser)


def run(arguments: Namespace) -> int:
    from runtime.evaluation.baselines import open_xfeat_graph
    from runtime.evaluation.cold_start import measure_cold_starts
    from runtime.evaluation.factory import create_methods
    from runtime.evaluation.latency import benchmark_methods, load_frames
    from runtime.evaluation.regression import find_regressions, read_median_times
    from runtime.evaluation.system_info import get_system_info

    if arguments.tolerance is not None and not arguments.baseline:
        raise InputError("--tolerance requires --baseline")
    validate_outputs({"--json": arguments.json}, [*arguments.images, arguments.baseline, arguments.xfeat])
    idle_seconds = validate_positive("--idle", arguments.idle) / 1000 if arguments.idle else 0.0
    expected_times = read_median_times(arguments.baseline) if arguments.baseline else None
    results: dict[str, Any] = {"hardware": get_system_info(), "runs": [], "cold_starts": []}
    print(", ".join(f"{name}: {value}" for name, value in results["hardware"].items()))

    thread_counts = arguments.threads or [resolve_thread_count(None)]
    with open_xfeat_graph(arguments.xfeat) as xfeat_path:
        for size, max_keypoints, thread_count in product(arguments.sizes, arguments.max_keypoints, thread_counts):
            matcher_options = MatcherOptions(
                backend=arguments.backend,
                max_keypoints=max_keypoints,
                threads=thread_count,
                precision=arguments.precision,
                max_side=arguments.max_side or None,
            )
            frames = load_frames(arguments.images or [samples.LEFT, samples.RIGHT], size)
            refine = not arguments.no_refine
            methods = create_methods(arguments.models, arguments.peers, xfeat_path, matcher_options, refine)
            case = {"size": f"{size[0]}x{size[1]}", "max_keypoints": max_keypoints, "threads": thread_count}
            runs = [case | run for run in benchmark_methods(methods, frames, arguments.frames, idle_seconds)]
            results["runs"] += runs
            print(f"\n{case['size']}, K = {max_keypoints}, threads = {thread_count}, in ms")
            print(_format_times(runs, arguments.stages))

    if not arguments.no_cold_start:
        results["cold_starts"] = measure_cold_starts(arguments.models, matcher_options, frames)
        rows = [(start["what"], f"{start['ms']:.0f}", f"{start['peak_mb']:.0f}") for start in results["cold_starts"]]
        print("\n" + format_table(["New process", "ms", "Peak MB"], rows))
    if arguments.json:
        with atomic_write(arguments.json) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=1))
    if expected_times is None:
        return 0
    tolerance = DEFAULT_TOLERANCE if arguments.tolerance is None else arguments.tolerance
    messages = find_regressions(results["runs"], expected_times, tolerance)
    for message in messages:
        print(f"regression: {message}")
    return int(bool(messages))


def _format_times(runs: list[dict[str, Any]], include_stages: bool) -> str:
    orb_times: dict[str, Any] = next((run["ms"] for run in runs if run["method"] == "orb"), {})
    rows = []
    for run in runs:
        stage_times = {f"  {name}": times for name, times in run["stages"].items()} if include_stages else {}
        method_cells = (run["label"], f"{run['keypoints']:.0f}")
        for name, times in (run["ms"] | stage_times).items():
            orb_ratio = f"{times['median'] / orb_times[name]['median']:.2f}" if name in orb_times else ""
            rows.append((*method_cells, name, *(f"{value:.2f}" for value in times.values()), orb_ratio))
            method_cells = ("", "")
    early_mb, final_mb = runs[0]["resident_mb"]
    table = format_table(["Method", "Keypoints", "Call", "Median", "p95", "p99", "x ORB"], rows)
    return f"{table}\n{early_mb:.0f} MB resident after a tenth of the frames, {final_mb:.0f} MB at the end"
