"""Times a `KeyframeIndex` query among many keyframes, against one frame of ORB with `BFMatcher`.

    python -m benchmarks.keyframe_index [--keyframes 10000] [--threads 2]

Five keyframes show the sample scene. The others are smoothed noise, which costs a query as much as any other image.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

import runtime
from runtime import samples
from runtime.cli.options import parse_positive_int
from runtime.images import to_grey

IMAGE_SIZE = (640, 480)
MAX_KEYPOINTS = 1024
SCENE_KEYFRAME_COUNT = 5
TEXTURE_COUNT = 100  # distinct images among the other keyframes
REPEAT_COUNT = 15


def render_texture(rng: np.random.Generator) -> np.ndarray:
    """Return a gray image of smoothed noise."""
    return cv2.resize(rng.integers(0, 256, (60, 80), np.uint8), IMAGE_SIZE, interpolation=cv2.INTER_CUBIC)


def build_index(matcher: runtime.Matcher, scene: np.ndarray, keyframe_count: int) -> runtime.KeyframeIndex:
    """Return an index of crops of `scene` and of textures."""
    rng = np.random.default_rng(0)
    textures = [matcher.extract(render_texture(rng)) for _ in range(TEXTURE_COUNT)]
    index = runtime.KeyframeIndex(matcher)
    for key in range(keyframe_count):
        is_scene = key < SCENE_KEYFRAME_COUNT
        index.add(key, matcher.extract(scene[:, 16 * key :]) if is_scene else textures[key % TEXTURE_COUNT])
    return index


def main() -> None:
    """Print the median times, and the size of a saved keyframe."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keyframes", type=parse_positive_int, default=10_000, help="the size of the index")
    parser.add_argument("--threads", type=parse_positive_int, default=2, help="for both rfmatch and OpenCV")
    arguments = parser.parse_args()
    cv2.setNumThreads(arguments.threads)
    matcher = runtime.Matcher("fast", "cpu", MAX_KEYPOINTS, arguments.threads)
    left, right = (cv2.resize(to_grey(path), IMAGE_SIZE) for path in (samples.LEFT, samples.RIGHT))
    index = build_index(matcher, left, arguments.keyframes)
    seen = matcher.extract(right)
    unseen = matcher.extract(render_texture(np.random.default_rng(1)))
    orb = cv2.ORB.create(MAX_KEYPOINTS)
    orb_matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    orb_descriptors = orb.detectAndCompute(left, None)[1]

    def add_and_remove() -> None:
        index.add("temporary", seen)
        index.remove("temporary")

    cases: dict[str, Callable[[], object]] = {
        "ORB frame": lambda: orb_matcher.match(orb_descriptors, orb.detectAndCompute(right, None)[1]),
        f"query, {len(index.query(seen))} results": lambda: index.query(seen),
        f"query of an unseen place, {len(index.query(unseen))} results": lambda: index.query(unseen),
        "find_candidates": lambda: index.find_candidates(seen),
        "add and remove": add_and_remove,
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(REPEAT_COUNT):
        for name, function in cases.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{name:40s} {median * 1e3:6.1f} ms {median / statistics.median(times['ORB frame']):5.2f} ORB frames")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "index.npz"
        index.save(path)
        print(f"{path.stat().st_size / len(index) / 1000:.0f} KB a keyframe on disk")


if __name__ == "__main__":
    main()
