"""The host-to-host latency of a frame on a GPU backend, for docs/gpu.md. Run: python -m benchmarks.gpu_latency"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter

import cv2
import numpy as np

from runtime import Matcher, samples
from runtime.backends.gpu import get_gpu_info
from runtime.backends.gpu.backend import EVENT_CLOCK_STAGE
from runtime.cli.common import format_table
from runtime.core.profiling import StageTimer
from runtime.images import read_image

WARMUP_FRAME_COUNT = 20
BATCH_SIZE = 4
COLUMNS = ("extract", "match", "frame", "frame, 99th percentile", "extract on the GPU", "match on the GPU")


def load_pair(size: tuple[int, int], is_color: bool) -> list[np.ndarray]:
    """Return the sample pair at this (width, height), as BGR or gray."""
    images = [
        cv2.resize(read_image(path), size, interpolation=cv2.INTER_AREA) for path in (samples.LEFT, samples.RIGHT)
    ]
    return images if is_color else [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in images]


def measure_frames(matcher: Matcher, pair: list[np.ndarray], frame_count: int) -> list[float]:
    """Return the value of each of `COLUMNS` in seconds. Frames alternate, and each is matched with the previous one."""
    seconds = defaultdict(list)
    previous = matcher.extract(pair[1])
    for index in range(WARMUP_FRAME_COUNT + frame_count):
        start = perf_counter()
        features = matcher.extract(pair[index % 2])
        middle = perf_counter()
        matcher.match(previous, features)
        seconds["match"].append(perf_counter() - middle)
        seconds["extract"].append(middle - start)
        previous = features
    for _ in range(WARMUP_FRAME_COUNT):
        timers = {"extract on the GPU": StageTimer(), "match on the GPU": StageTimer()}
        features = matcher.extract(pair[1 - frame_count % 2], record_stage=timers["extract on the GPU"])
        matcher.match(matcher.extract(pair[frame_count % 2]), features, record_stage=timers["match on the GPU"])
        for name, timer in timers.items():
            seconds[name].append(timer.seconds[EVENT_CLOCK_STAGE])
    frame_seconds = np.add(seconds["extract"], seconds["match"])[WARMUP_FRAME_COUNT:]
    values = {name: np.median(times) for name, times in seconds.items()}
    values |= {"frame": np.median(frame_seconds), "frame, 99th percentile": np.percentile(frame_seconds, 99)}
    return [float(values[name]) for name in COLUMNS]


def measure_call(function: Callable[[], object], call_count: int) -> float:
    """Return the median seconds of `function`."""
    seconds = []
    for _ in range(call_count):
        start = perf_counter()
        function()
        seconds.append(perf_counter() - start)
    return float(np.median(seconds))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "tensorrt"], default="cuda", help="default: cuda")
    parser.add_argument("--models", nargs="+", default=["fast", "accurate"], help="default: fast accurate")
    parser.add_argument("--frames", type=int, default=500, help="the number of timed frames per row (default: 500)")
    arguments = parser.parse_args()
    print(get_gpu_info())
    gray_pair = load_pair((640, 480), is_color=False)
    cases = {
        "640x480 gray": gray_pair,
        "640x480 gray, rotated by 180 degrees": [gray_pair[0], np.rot90(gray_pair[1], 2).copy()],
        "640x480 uint16": [image * np.uint16(64) for image in gray_pair],
        "1920x1080 BGR": load_pair((1920, 1080), is_color=True),
    }
    rows = []
    for model in arguments.models:
        matcher = Matcher(model, arguments.backend)
        for name, pair in cases.items():
            times = measure_frames(matcher, pair, arguments.frames)
            rows.append([model, name, *(f"{1000 * seconds:.3f}" for seconds in times)])
        batch = gray_pair * (BATCH_SIZE // 2)
        seconds = measure_call(lambda: matcher.extract_batch(batch), arguments.frames) / BATCH_SIZE  # noqa: B023
        rows.append([model, f"640x480 gray, in batches of {BATCH_SIZE}", f"{1000 * seconds:.3f}", *[""] * 5])
    print(format_table(["Model", "Input; medians in ms", *COLUMNS], rows))


if __name__ == "__main__":
    main()
