"""The baselines: ORB, RootSIFT, the FAST detector and XFeat."""

import subprocess
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from runtime.backends.sessions import create_session, import_onnxruntime
from runtime.core.frame import rescale_points
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback, ignore_stage
from runtime.errors import InputError
from runtime.evaluation.methods import Method
from runtime.evaluation.metrics import find_top2
from runtime.images import downscale_image

MAX_RATIO = 0.9
SIFT_CONTRAST_THRESHOLD = 0.01  # low enough to reach max_keypoints
FAST_THRESHOLD = 3
XFEAT_SIZE_MULTIPLE = 32


class BaselineFeatures(NamedTuple):
    keypoints: np.ndarray
    descriptors: np.ndarray


class Baseline(Method):
    """Downscales images to `max_side` as a `Matcher` does, and matches mutual nearest neighbors with a ratio test."""

    is_baseline = True

    def __init__(self, max_keypoints: int, max_side: int | None) -> None:
        self.max_keypoints = max_keypoints
        self._max_side = max_side

    @abstractmethod
    def detect_and_compute(self, frame: np.ndarray) -> tuple[Any, Any]:
        """Return the (N, 2) points and the descriptors of a downscaled uint8 image."""

    def extract(self, gray: np.ndarray, record_stage: StageCallback = ignore_stage) -> BaselineFeatures:
        frame = downscale_image(gray, self._max_side)
        points, descriptors = self.detect_and_compute(frame)
        points = np.asarray(points, np.float32).reshape(-1, 2)
        return BaselineFeatures(rescale_points(points, frame.shape[::-1], gray.shape[::-1]), descriptors)

    def match(
        self, features0: BaselineFeatures, features1: BaselineFeatures, record_stage: StageCallback = ignore_stage
    ) -> Matches:
        if min(len(features0.keypoints), len(features1.keypoints)) < 2:
            return Matches.empty()
        descriptors0 = self.normalize_descriptors(features0.descriptors)
        descriptors1 = self.normalize_descriptors(features1.descriptors)
        similarities = descriptors0 @ descriptors1.T
        column_maxima = similarities.max(0)
        columns, highest, second_highest = find_top2(similarities)
        is_mutual = highest >= column_maxima[columns]
        passes_ratio_test = 1 - highest < MAX_RATIO**2 * (1 - second_highest)
        rows = np.flatnonzero(is_mutual & passes_ratio_test)
        indices = np.stack([rows, columns[rows]], axis=1)
        return Matches(features0.keypoints[rows], features1.keypoints[columns[rows]], indices, highest[rows])


class Orb(Baseline):
    """OpenCV's ORB. It is timed with `BFMatcher` and cross-check."""

    name = "orb"

    def detect_and_compute(self, frame: np.ndarray) -> tuple[Any, Any]:
        keypoints, descriptors = cv2.ORB.create(self.max_keypoints).detectAndCompute(frame, None)
        return cv2.KeyPoint.convert(keypoints), descriptors

    def normalize_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        signs = np.unpackbits(descriptors, axis=1) * np.float32(2) - 1
        return signs / np.sqrt(signs.shape[1], dtype=np.float32)

    def match_for_timing(
        self, features0: BaselineFeatures, features1: BaselineFeatures, record_stage: StageCallback = ignore_stage
    ) -> object:
        if not len(features0.keypoints) or not len(features1.keypoints):
            return ()
        return cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(features0.descriptors, features1.descriptors)


class RootSift(Baseline):
    """OpenCV's SIFT, with the square root of its L1-normalized descriptors."""

    name = "sift"

    def detect_and_compute(self, frame: np.ndarray) -> tuple[Any, Any]:
        sift = cv2.SIFT.create(
            self.max_keypoints, contrastThreshold=SIFT_CONTRAST_THRESHOLD, enable_precise_upscale=True
        )
        keypoints, descriptors = sift.detectAndCompute(frame, None)
        return cv2.KeyPoint.convert(keypoints), descriptors

    def normalize_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        return np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True), 1e-9))

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        return (self._describe_patches(patches0) * self._describe_patches(patches1)).sum(1)

    def _describe_patches(self, patches: np.ndarray) -> np.ndarray:
        sift = cv2.SIFT.create()
        patch_size = patches.shape[1]
        center = (patch_size - 1) / 2
        keypoints = [cv2.KeyPoint(center, center, patch_size / 6, 0)]  # SIFT's window is six times the keypoint's size
        return self.normalize_descriptors(np.concatenate([sift.compute(patch, keypoints)[1] for patch in patches]))


class FastCorners(Baseline):
    """OpenCV's FAST detector, which has no descriptor."""

    name = "fast-corners"

    def detect_and_compute(self, frame: np.ndarray) -> tuple[Any, Any]:
        keypoints = cv2.FastFeatureDetector.create(FAST_THRESHOLD).detect(frame)
        strongest = sorted(keypoints, key=lambda keypoint: -keypoint.response)[: self.max_keypoints]
        return [keypoint.pt for keypoint in strongest], None

    def normalize_descriptors(self, descriptors: np.ndarray) -> np.ndarray:
        raise InputError("fast-corners has no descriptor: use it with --measure repeatability")


class XFeat(Baseline):
    """XFeat in FP32 on ONNX Runtime, with the CUDA provider if `use_gpu` and it is available."""

    name = "xfeat"

    def __init__(
        self, max_keypoints: int, max_side: int | None, graph_path: Path, thread_count: int | None, use_gpu: bool
    ) -> None:
        super().__init__(max_keypoints, max_side)
        self._session = create_session(graph_path, thread_count)
        if use_gpu and "CUDAExecutionProvider" in import_onnxruntime("XFeat").get_available_providers():
            self._session.set_providers(["CUDAExecutionProvider", "CPUExecutionProvider"])

    @property
    def label(self) -> str:
        provider = self._session.get_providers()[0].removesuffix("ExecutionProvider").lower()
        return f"xfeat ({provider}, fp32)"

    def detect_and_compute(self, frame: np.ndarray) -> tuple[Any, Any]:
        width, height = (max(side // XFEAT_SIZE_MULTIPLE, 1) * XFEAT_SIZE_MULTIPLE for side in frame.shape[::-1])
        inputs = {"frame": cv2.resize(frame, (width, height)), "limit": np.array(self.max_keypoints)}
        points, descriptors = self._session.run(None, inputs)
        return rescale_points(points, (width, height), frame.shape[::-1]), descriptors


BASELINES: dict[str, type[Baseline]] = {"orb": Orb, "sift": RootSift, "fast-corners": FastCorners}


@contextmanager
def open_xfeat_graph(weights_path: Path | None) -> Iterator[Path | None]:
    """Yield the path of XFeat's ONNX graph, or None if `weights_path` is None.

    PyTorch weights are converted in a subprocess, so that PyTorch affects no time or memory that this one measures.
    """
    if weights_path and not weights_path.is_file():
        raise InputError(f"--xfeat: there is no file {weights_path}")
    if weights_path is None or weights_path.suffix.lower() == ".onnx":
        yield weights_path
        return
    with tempfile.TemporaryDirectory() as directory:
        graph_path = Path(directory, "xfeat.onnx")
        command = [sys.executable, "-m", "export.xfeat", str(weights_path.absolute()), str(graph_path)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise InputError(process.stderr.strip().splitlines()[-1].removeprefix("error: "))
        yield graph_path
