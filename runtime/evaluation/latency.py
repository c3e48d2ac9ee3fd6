"""The latency of methods on a video. They are interleaved frame by frame, so other load affects them equally."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from runtime.core.frame import validate_image_size
from runtime.core.profiling import StageTimer
from runtime.evaluation.methods import Method
from runtime.evaluation.system_info import parse_memory_mb, read_process_status
from runtime.images import list_images, to_grey

WARMUP_FRAME_COUNT = 3
MAX_IMAGE_COUNT = 100
PERCENTILES = {"median": 50, "p95": 95, "p99": 99}


@dataclass
class _Samples:
    """The measurements of one method, with one element per frame."""

    keypoint_counts: list[int] = field(default_factory=list)
    call_seconds: list[dict[str, float]] = field(default_factory=list)
    stage_seconds: list[dict[str, float]] = field(default_factory=list)


def load_frames(sources: Sequence[Path], size: tuple[int, int]) -> list[np.ndarray]:
    """Return the first 100 images of the files and directories in `sources`, gray and resized to (width, height)."""
    validate_image_size(*size, "frame")
    paths = []
    for source in sources:
        paths += list_images(source, required=True) if source.is_dir() else [source]
    frames = []
    for path in paths[:MAX_IMAGE_COUNT]:
        gray = to_grey(path)
        interpolation = cv2.INTER_AREA if gray.shape[1] > size[0] else cv2.INTER_CUBIC
        frames.append(cv2.resize(gray, size, interpolation=interpolation))
    return frames


def benchmark_methods(
    methods: Sequence[Method], frames: list[np.ndarray], frame_count: int, idle_seconds: float = 0.0
) -> list[dict[str, Any]]:
    """Time each method as it extracts each frame and matches it against the previous one.

    Args:
        methods: The models and baselines.
        frames: The video, which plays forward and backward in a loop.
        frame_count: The number of frames to time.
        idle_seconds: The sleep before each frame, as between the frames of a camera.

    Returns:
        One record of `rfmatch bench --json` per method.
    """
    video = frames + frames[-2:0:-1]
    previous_features = {method: method.extract(video[-1]) for method in methods}
    samples = {method: _Samples() for method in methods}
    resident_mb = {}
    for step in range(-WARMUP_FRAME_COUNT, frame_count):
        frame = video[(step + WARMUP_FRAME_COUNT) % len(video)]
        for method in methods:
            if idle_seconds:
                time.sleep(idle_seconds)
            stage_timer = StageTimer()
            start = time.perf_counter()
            features = method.extract(frame, stage_timer)
            extracted = time.perf_counter()
            method.match_for_timing(previous_features[method], features, stage_timer)
            end = time.perf_counter()
            previous_features[method] = features
            if step >= 0:
                call_seconds = {"extract": extracted - start, "match": end - extracted, "frame": end - start}
                samples[method].keypoint_counts.append(len(features.keypoints))
                samples[method].call_seconds.append(call_seconds)
                samples[method].stage_seconds.append(stage_timer.seconds)
        if step in (frame_count // 10, frame_count - 1):
            resident_mb[step] = parse_memory_mb(read_process_status(), "VmRSS")
    return [
        {
            "method": method.name,
            "label": method.label,
            "is_baseline": method.is_baseline,
            "keypoints": float(np.mean(samples[method].keypoint_counts)),
            "resident_mb": [resident_mb[frame_count // 10], resident_mb[frame_count - 1]],
            "ms": _compute_percentiles(samples[method].call_seconds),
            "stages": _compute_percentiles(samples[method].stage_seconds),
        }
        for method in methods
    ]


def _compute_percentiles(seconds_per_frame: Sequence[Mapping[str, float]]) -> dict[str, dict[str, float]]:
    """Return the percentiles in ms of each name's time. A stage takes 0 ms in a frame that skips it."""
    milliseconds: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(seconds_per_frame)))
    for index, seconds_by_name in enumerate(seconds_per_frame):
        for name, seconds in seconds_by_name.items():
            milliseconds[name][index] = 1000 * seconds
    return {
        name: {key: float(np.percentile(values, percentile)) for key, percentile in PERCENTILES.items()}
        for name, values in milliseconds.items()
    }
