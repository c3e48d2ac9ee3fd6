"""The time and peak memory of a new process, up to its first match."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from runtime.core.options import MatcherOptions
from runtime.errors import Error
from runtime.evaluation.system_info import parse_memory_mb

REPEAT_COUNT = 5

TIMED_PROGRAM = """
import json, sys, time
start = time.perf_counter()
{statements}
seconds = time.perf_counter() - start
print(json.dumps([seconds, open("/proc/self/status").read() if sys.platform == "linux" else ""]))
"""
FIRST_MATCH_STATEMENTS = """
import numpy, runtime
runtime.Matcher(**json.loads(sys.argv[1])).match(*numpy.load(sys.argv[2]))
"""


def measure_cold_starts(
    models: Sequence[str], options: MatcherOptions, frames: Sequence[np.ndarray]
) -> list[dict[str, Any]]:
    """Return the median ms and peak MB of importing the libraries alone, then of each model's first match."""
    import_statement = "import cv2, onnxruntime" if find_spec("onnxruntime") else "import cv2"
    programs = {import_statement: [TIMED_PROGRAM.format(statements=import_statement)]}
    with tempfile.TemporaryDirectory() as directory:
        pair_path = Path(directory, "pair.npy")
        np.save(pair_path, [frames[0], frames[min(1, len(frames) - 1)]])
        for model in models:
            programs[f"{model}: import, construct, match"] = [
                TIMED_PROGRAM.format(statements=FIRST_MATCH_STATEMENTS),
                json.dumps(vars(options) | {"model": model}),
                str(pair_path),
            ]
        rounds = [[_run_cold_start(arguments) for arguments in programs.values()] for _ in range(REPEAT_COUNT)]
    medians = np.median(rounds, axis=0).tolist()
    return [
        {"what": name, "ms": milliseconds, "peak_mb": peak_mb}
        for name, (milliseconds, peak_mb) in zip(programs, medians, strict=True)
    ]


def _run_cold_start(arguments: list[str]) -> tuple[float, float]:
    environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
    process = subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, env=environment)
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise Error(f"the cold start process exited with status {process.returncode}: {last_line}")
    seconds, status = json.loads(process.stdout.splitlines()[-1])
    return 1000 * seconds, parse_memory_mb(status, "VmHWM")
