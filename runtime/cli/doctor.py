"""Report which backends work on this machine, and how to repair the others."""

import json
import math
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import cv2

from runtime import samples
from runtime.backends.gpu import get_gpu_info
from runtime.backends.gpu.errors import MissingPackageError
from runtime.bundle import Bundle, list_pretrained_models
from runtime.cli.common import format_table
from runtime.cli.parity_report import print_report
from runtime.core.atomic import atomic_write
from runtime.core.options import BACKEND_PRIORITY, PRECISIONS
from runtime.core.outputs import validate_outputs
from runtime.errors import BackendError, InputError
from runtime.evaluation.parity import ParityResult, compare_features, compare_matches
from runtime.evaluation.system_info import get_system_info
from runtime.evaluation.timing import time_interleaved
from runtime.images import to_grey
from runtime.matcher import Matcher

REPORT_FORMAT_VERSION = 1
STANDARD_OUTPUT = "-"
WARMUP_SHAPE = (120, 160)
SAMPLE_SIZE = (640, 480)
MIN_TIMING_ROUND_COUNT = 3
MIN_TIMING_SECONDS = 0.2
REQUIRED_OPENCV_PACKAGE = "opencv-python-headless"
OTHER_OPENCV_PACKAGES = ("opencv-contrib-python", "opencv-python", "opencv-contrib-python-headless")


@dataclass
class CheckResults:
    """The results of `--check`. Each dictionary is keyed by "MODEL on BACKEND"."""

    parity: list[ParityResult] = field(default_factory=list)
    latency_ms: dict[str, dict[str, float]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # an optional package is missing
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether no model failed to run, and every error is within its tolerance."""
        return not self.errors and all(result.passed for result in self.parity)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare each backend with the CPU in FP32, and measure its latency; exit with status 1 on a failure",
    )
    parser.add_argument(
        "--models", nargs="+", metavar="MODEL", help="the models that --check runs (default: all pretrained)"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const=STANDARD_OUTPUT,
        metavar="FILE",
        help="write the report as JSON to FILE, or without one to standard output instead of the text",
    )


def run(arguments: Namespace) -> int:
    """Write the report, and return the exit status.

    Raises:
        InputError: `--models` is given without `--check`, or the JSON file cannot be written.
        ModelError: a model does not exist.
    """
    if arguments.models and not arguments.check:
        raise InputError("--models requires --check")
    validate_outputs({"--json": None if arguments.json == STANDARD_OUTPUT else arguments.json})
    models = arguments.models or list_pretrained_models()
    for model in models:
        Bundle.open(model)
    system_info = get_system_info() | get_gpu_info()
    opencv_problem = diagnose_opencv()
    backends = {name: _probe_backend(name) for name in BACKEND_PRIORITY}
    report = {
        "format": REPORT_FORMAT_VERSION,
        "system": system_info,
        "opencv_problem": opencv_problem,
        "backends": backends,
    }
    results = None
    if arguments.check:
        results = CheckResults()
        for model in models:
            _check_model(model, [name for name, status in backends.items() if status["works"]], results)
        report["check"] = _serialize_results(results)

    if arguments.json == STANDARD_OUTPUT:
        print(json.dumps(report, indent=2))
    else:
        _print_status(system_info, opencv_problem, backends)
        if results is not None:
            _print_results(results)
        if arguments.json:
            with atomic_write(arguments.json) as temporary_path:
                temporary_path.write_text(json.dumps(report, indent=2) + "\n")
    return int(results is not None and not results.passed)


def diagnose_opencv() -> str | None:
    """Return the problem and its repair if the headless OpenCV has overwritten another OpenCV package, else None."""
    build = getattr(cv2, "version", None)  # only the PyPI packages have it
    if not getattr(build, "headless", False) or getattr(build, "contrib", False):
        return None
    for package in OTHER_OPENCV_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(package)
            return (
                f"{REQUIRED_OPENCV_PACKAGE} has replaced the cv2 module of {package} {version}. To repair it, run: "
                f"pip uninstall -y {REQUIRED_OPENCV_PACKAGE} && "
                f"pip install --force-reinstall --no-deps {package}=={version}"
            )
    return None


def _probe_backend(name: str) -> dict[str, Any]:
    try:
        matcher = Matcher(backend=name)
        matcher.warmup(WARMUP_SHAPE)
    except BackendError as error:
        return {"works": False, "error": str(error)}
    return {"works": True, "precision": matcher.precision}


def _create_reference(model: str) -> Matcher:
    try:
        return Matcher(model, "cpu", precision="fp32", verify=True)
    except BackendError:  # without ONNX Runtime, a polar model still runs in the CPU's own precision
        return Matcher(model, "cpu", verify=True)


def _check_model(model: str, backend_names: list[str], results: CheckResults) -> None:
    try:
        reference = _create_reference(model)
    except BackendError as error:
        results.skipped[f"{model} on cpu"] = str(error)
        return
    pair = [
        cv2.resize(to_grey(path), SAMPLE_SIZE, interpolation=cv2.INTER_AREA) for path in (samples.LEFT, samples.RIGHT)
    ]
    expected_features = reference.extract_batch(pair)
    expected_matches = reference.match(*expected_features)
    for name in backend_names:
        stage = f"{model} on {name}"
        try:
            matcher = Matcher(model, name, verify=True)
            results.latency_ms[stage] = _measure_latency(matcher, pair)
            features = matcher.extract_batch(pair)  # by now, a GPU backend replays its CUDA graphs
            matches = matcher.match(*features)
        except MissingPackageError as error:
            results.skipped[stage] = str(error)
        except BackendError as error:
            results.errors[stage] = str(error)
        else:
            precision = min(matcher.precision, reference.precision, key=PRECISIONS.index)
            results.parity += compare_features(stage, features[1], expected_features[1], precision)
            results.parity.append(compare_matches(stage, matches, expected_matches, precision))


def _measure_latency(matcher: Matcher, pair: list[Any]) -> dict[str, float]:
    features0, features1 = matcher.extract_batch(pair)
    jobs = {"extract": lambda: matcher.extract(pair[0]), "match": lambda: matcher.match(features0, features1)}
    return time_interleaved(jobs, MIN_TIMING_ROUND_COUNT, MIN_TIMING_SECONDS)


def _serialize_results(results: CheckResults) -> dict[str, Any]:
    parity = [
        {
            "stage": result.stage,
            "metric": result.metric,
            "error": float(result.error) if math.isfinite(result.error) else None,
            "tolerance": result.tolerance,
            "passed": bool(result.passed),
        }
        for result in results.parity
    ]
    return {
        "passed": results.passed,
        "parity": parity,
        "latency_ms": results.latency_ms,
        "skipped": results.skipped,
        "errors": results.errors,
    }


def _print_status(system_info: dict[str, str], opencv_problem: str | None, backends: dict[str, dict[str, Any]]) -> None:
    for name, value in system_info.items():
        print(f"{name}: {value}")
    if opencv_problem:
        print(f"warning: {opencv_problem}")
    for name, status in backends.items():
        outcome = f"works, in {status['precision']}" if status["works"] else f"does not work: {status['error']}"
        print(f"backend {name} {outcome}")


def _print_results(results: CheckResults) -> None:
    print()
    print_report(results.parity)
    rows = [(stage, f"{times['extract']:.2f}", f"{times['match']:.2f}") for stage, times in results.latency_ms.items()]
    width, height = SAMPLE_SIZE
    print(f"\n{format_table([f'Median at {width}x{height}', 'extract, ms', 'match, ms'], rows)}")
    for stage, cause in results.skipped.items():
        print(f"{stage} was skipped: {cause}")
    for stage, cause in results.errors.items():
        print(f"{stage} FAILED: {cause}")
