"""Times models through every interface, over image sizes and keypoint counts, as a multiple of a baseline's time.

python -m benchmarks.interfaces IMAGES [--cpp PREFIX]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from runtime import Matcher, Tracker, images
from runtime.bundle import MODELS_DIRECTORY, list_pretrained_models
from runtime.cli import options
from runtime.cli.common import format_table, handle_cli_errors
from runtime.colmap import create_database
from runtime.core.options import DEFAULT_MAX_SIDE
from runtime.evaluation.baselines import Orb
from runtime.evaluation.methods import Method, RfmatchMethod
from runtime.evaluation.timing import time_interleaved
from runtime.hloc import extract_directory

SIZES = [(640, 480), (320, 240), (1280, 720), (1920, 1080), (4000, 3000)]  # the others are compared with the first
KEYPOINT_COUNTS = [128, 1024, 8192]
INTERFACES = ["python", "color", "tracker", "cpp", "command", "directory", "colmap"]
IMAGE_COUNT = 3
MIN_ROUND_COUNT = 3
MIN_SECONDS = 0.5

RFMATCH_PROGRAM = "import sys, runtime.cli; sys.exit(runtime.cli.main())"
ORB_PROGRAM = f"""
import sys, cv2
descriptors = []
for path in sys.argv[2:]:
    gray = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2GRAY)
    if (scale := {DEFAULT_MAX_SIDE} / max(gray.shape)) < 1:
        gray = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    descriptors.append(cv2.ORB.create(int(sys.argv[1])).detectAndCompute(gray, None)[1])
cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(*descriptors)
"""

Job = Callable[[], object]


class Workload:
    """The images at one size, as arrays and as files in `directory`, with one keypoint count."""

    def __init__(self, paths: Sequence[Path], size: tuple[int, int], max_keypoints: int, directory: Path) -> None:
        self._max_keypoints = max_keypoints
        self._directory = directory
        self._image_directory = directory / "images"
        self._image_directory.mkdir()
        self._colors = [
            cv2.resize(np.asarray(cv2.imread(str(path))), size, None, 0, 0, cv2.INTER_AREA) for path in paths
        ]
        self._grays = list(map(images.to_grey, self._colors))
        self._jpeg_paths = [self._image_directory / f"{index}.jpg" for index in range(len(paths))]
        self._pgm_paths = [directory / f"{index}.pgm" for index in range(len(paths))]
        for path, image in zip(self._jpeg_paths + self._pgm_paths, self._colors + self._grays, strict=True):
            cv2.imwrite(str(path), image)
        self._orb = Orb(max_keypoints, DEFAULT_MAX_SIDE)

    def measure_ratio(self, model: str, interface: str, cpp_prefix: Path | None) -> float:
        """Return the time of `model` through `interface`, over the baseline's: ORB, or for COLMAP its own SIFT."""
        matcher = Matcher(model, "cpu", self._max_keypoints)
        job: Job
        baseline_job = self._create_frame_job(self._orb, _loop_video(self._grays))
        match interface:
            case "python":
                job = self._create_frame_job(RfmatchMethod(matcher), _loop_video(self._grays))
            case "color":
                job = self._create_frame_job(RfmatchMethod(matcher), _loop_video(self._colors))
                gray_frames = (cv2.cvtColor(color, cv2.COLOR_BGR2GRAY) for color in _loop_video(self._colors))
                baseline_job = self._create_frame_job(self._orb, gray_frames)
            case "tracker":
                job = partial(next, map(Tracker(matcher).update, _loop_video(self._grays)))
            case "cpp":
                return self._time_cpp_frame(model, Path(str(cpp_prefix))) / _time_jobs(baseline_job)[0]
            case "command":
                arguments = (self._max_keypoints, *self._jpeg_paths[:2])
                command = (sys.executable, "-c", RFMATCH_PROGRAM, "match", "--model", model, "--backend", "cpu", "-k")
                job = partial(_run_process, *command, *arguments)
                baseline_job = partial(_run_process, sys.executable, "-c", ORB_PROGRAM, *arguments)
            case "directory":
                job = partial(self._write_output, partial(extract_directory, matcher))
                baseline_job = self._extract_directory_with_orb
            case _:
                job = partial(self._write_output, partial(create_database, matcher))
                baseline_job = partial(self._write_output, self._create_sift_database)
        milliseconds, baseline_milliseconds = _time_jobs(job, baseline_job, is_slow=interface == "colmap")
        return milliseconds / baseline_milliseconds

    def _create_frame_job(self, method: Method, video: Iterator[np.ndarray]) -> Job:
        previous_features = method.extract(next(video))

        def process_frame() -> None:
            nonlocal previous_features
            features = method.extract(next(video))
            method.match_for_timing(previous_features, features)
            previous_features = features

        return process_frame

    def _time_cpp_frame(self, model: str, prefix: Path) -> float:
        thread_count = 0  # the default
        arguments = (MODELS_DIRECTORY / model, *self._pgm_paths[:2], thread_count, self._max_keypoints)
        output = _run_process(prefix / "bin/rfmatch-bench", *arguments)
        return sum(map(float, re.findall(r"^(?:extract|match) +median +(\S+)", output, re.MULTILINE)))

    def _write_output(self, write: Callable[[Path, Path], object]) -> None:
        """Call `write` with the image directory and a new output path."""
        with tempfile.TemporaryDirectory(dir=self._directory) as output_directory:
            write(self._image_directory, Path(output_directory, "output"))

    def _extract_directory_with_orb(self) -> None:
        for path in self._jpeg_paths:
            gray = cv2.cvtColor(np.asarray(cv2.imread(str(path))), cv2.COLOR_BGR2GRAY)
            np.savez(self._directory / path.stem, *self._orb.extract(gray))

    def _create_sift_database(self, image_directory: Path, database_path: Path) -> None:
        sift_options = pycolmap.FeatureExtractionOptions(max_image_size=DEFAULT_MAX_SIDE)
        sift_options.sift.max_num_features = self._max_keypoints
        device = pycolmap.Device.cpu
        pycolmap.extract_features(database_path, image_directory, extraction_options=sift_options, device=device)
        pycolmap.match_exhaustive(database_path, device=device)


def _loop_video(frames: list[np.ndarray]) -> Iterator[np.ndarray]:
    return cycle(frames + frames[-2:0:-1])


def _time_jobs(*jobs: Job, is_slow: bool = False) -> list[float]:
    jobs_by_name = {str(index): job for index, job in enumerate(jobs)}
    return list(time_interleaved(jobs_by_name, 1 if is_slow else MIN_ROUND_COUNT, MIN_SECONDS).values())


def _run_process(*arguments: object) -> str:
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True).stdout


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    add = parser.add_argument
    add("images", type=Path, help=f"a directory whose first {IMAGE_COUNT} images show one scene")
    add("--cpp", type=Path, metavar="PREFIX", help="the install prefix of the C++ library, to time it too")
    add("--models", nargs="+", choices=list_pretrained_models(), default=list_pretrained_models(), help="default: all")
    add("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, help="default: all")
    add("--sizes", type=options.parse_size, nargs="+", default=SIZES, metavar="WxH", help="default: five, to 4000x3000")
    add("-k", type=options.parse_positive_int, nargs="+", default=KEYPOINT_COUNTS, help="default: 128 1024 8192")
    return parser.parse_args(argv)


@handle_cli_errors
def main(argv: list[str] | None = None) -> None:
    """Print each interface's ratios at the first size, and the largest factor by which another size exceeds them."""
    arguments = _parse_arguments(argv)
    pycolmap.logging.minloglevel = int(pycolmap.logging.ERROR)
    paths = images.list_images(arguments.images, required=True)[:IMAGE_COUNT]
    interfaces = [interface for interface in arguments.interfaces if interface != "cpp" or arguments.cpp]
    sizes = arguments.sizes
    counts = arguments.k

    ratios: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros((len(sizes), len(counts))))
    for (row, (width, height)), (column, count) in product(enumerate(sizes), enumerate(counts)):
        with tempfile.TemporaryDirectory() as directory:
            workload = Workload(paths, (width, height), count, Path(directory))
            for model, interface in product(arguments.models, interfaces):
                ratio = workload.measure_ratio(model, interface, arguments.cpp)
                ratios[model, interface][row, column] = ratio
                print(f"{width}x{height}, K = {count}, {model}, {interface}: {ratio:.2f}", file=sys.stderr)

    rows = []
    for (model, interface), values in ratios.items():
        growth = values / values[0]
        row, column = divmod(int(growth.argmax()), len(counts))
        width, height = sizes[row]
        worst_case = f"{width}x{height}, K = {counts[column]}"
        rows.append([model, interface, *(f"{ratio:.2f}" for ratio in values[0]), f"{growth.max():.1f}x", worst_case])
    print(format_table(["Model", "Interface", *(f"K = {count}" for count in counts), "Worst growth", "At"], rows))


if __name__ == "__main__":
    sys.exit(main())
