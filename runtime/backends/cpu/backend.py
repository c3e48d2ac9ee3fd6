"""`CpuBackend`, which chains the compiled stages and the bundle's ONNX graphs."""

from collections.abc import Callable, Sequence

import numpy as np

from runtime.backends.base import Extraction
from runtime.backends.cpu.conversion import convert_to_gray
from runtime.backends.cpu.loader import load_core
from runtime.backends.cpu.matching import CpuMatcher
from runtime.backends.cpu.stages import IDENTITY, ExtractionStages
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.backends.polar_weights import load_polar_weights
from runtime.backends.sessions import GraphRunner, resolve_thread_count
from runtime.bundle import Bundle
from runtime.core.config import CornerHead
from runtime.core.features import Features
from runtime.core.frame import Frame
from runtime.core.keypoints import DetectorMaps, KeypointLimits, Keypoints
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback, ignore_stage
from runtime.core.request import MatchRequest

DEFAULT_PRECISION = "int8"
SAMPLES_PER_BATCH = 1 << 17  # of the patches in one run of an ONNX graph, which bounds its memory


class CpuBackend:
    """The `Backend` on the CPU core. A polar network at int8 runs in the kernels, and all others on ONNX Runtime.

    Args:
        bundle: The model.
        precision: That of the networks. None is int8.
        thread_count: The number of threads that share one call. None is the default for this machine.

    Raises:
        BackendError: The platform or `precision` is not supported, or the model needs ONNX Runtime and it is missing.
        ModelError: A file of `bundle` is missing or corrupt.
    """

    name = "cpu"

    def __init__(self, bundle: Bundle, precision: str | None, thread_count: int | None) -> None:
        self.precision = precision or DEFAULT_PRECISION
        config = bundle.config
        core = load_core()
        pool = ThreadPool(core, resolve_thread_count(thread_count))
        self._config = config
        self._core = core
        self._pool = pool
        polar_weights = load_polar_weights(bundle) if self.precision == "int8" else None
        self._stages = ExtractionStages(core, pool, config.pattern, config.selection, polar_weights)
        self._matcher = CpuMatcher(config, core, pool, self._describe_tilted, self._verify)

        graph_names = [] if self._stages.has_network else ["descriptor"]
        if not isinstance(config.head, CornerHead):
            graph_names.append("detector")
        if config.verifier_pattern is not None:
            graph_names.append("verifier")
            self._verifier_stages = [ExtractionStages(core, pool, config.verifier_pattern) for _ in range(2)]
        self._graphs = {
            name: GraphRunner(bundle.get_graph_path(name, self.precision), thread_count) for name in graph_names
        }

    def extract(
        self, frames: Sequence[Frame], limits: Sequence[KeypointLimits], record_stage: StageCallback
    ) -> list[Extraction]:
        """See `Backend.extract`."""
        return [self._extract_frame(*arguments, record_stage) for arguments in zip(frames, limits, strict=True)]

    def describe(
        self, frame: Frame, points: np.ndarray, scales: np.ndarray | None, angles: np.ndarray | None
    ) -> Extraction:
        """See `Backend.describe`."""
        gray, _ = convert_to_gray(self._core, self._pool, frame)
        self._stages.load_frame(gray)
        keypoints = self._stages.read_keypoints(points, self._run_detector(0) if "detector" in self._graphs else None)
        if scales is not None:
            keypoints.scales[:] = scales
        if angles is not None:
            keypoints.angles[:] = angles
        descriptors, _ = self._run_descriptor(keypoints)
        return Extraction(keypoints, descriptors, gray if self._config.requires_frame else None)

    def compute_maps(self, frame: Frame) -> DetectorMaps:
        """See `Backend.compute_maps`."""
        self._stages.load_frame(convert_to_gray(self._core, self._pool, frame)[0])
        if "detector" in self._graphs:
            return self._run_detector(0)
        return DetectorMaps(self._stages.compute_corner_response())

    def match(
        self, features0: Features, features1: Features, request: MatchRequest, record_stage: StageCallback
    ) -> Matches:
        """See `Backend.match`."""
        return self._matcher.match(features0, features1, request, record_stage)

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        """See `Backend.score_patches`."""
        return self._run_verifier(lambda rows: [patches0[rows], patches1[rows]], len(patches0))

    def _extract_frame(self, frame: Frame, limits: KeypointLimits, record_stage: StageCallback) -> Extraction:
        gray, mask = convert_to_gray(self._core, self._pool, frame)
        record_stage("convert")
        if self._stages.has_network and "detector" not in self._graphs and record_stage is ignore_stage:
            keypoints, descriptors = self._stages.extract_features(gray, mask, limits)
        else:
            keypoints, descriptors = self._extract_by_stage(gray, mask, limits, record_stage)
        return Extraction(keypoints, descriptors, gray if self._config.requires_frame else None)

    def _extract_by_stage(
        self, gray: np.ndarray, mask: np.ndarray | None, limits: KeypointLimits, record_stage: StageCallback
    ) -> tuple[Keypoints, np.ndarray]:
        stages = self._stages
        stages.load_frame(gray, limits)
        record_stage("pyramid")
        if "detector" in self._graphs:
            for level in range(len(self._config.selection.level_weights)):
                stages.add_map_peaks(level, self._run_detector(level), mask)
        else:
            stages.add_corner_peaks(mask)
        record_stage("detect")
        keypoints = stages.select_keypoints()
        record_stage("select")
        descriptors, offsets = self._run_descriptor(keypoints)
        stages.apply_offsets(keypoints, offsets, mask)
        record_stage("describe")
        return keypoints, descriptors

    def _run_detector(self, level: int) -> DetectorMaps:
        head = self._config.head
        assert not isinstance(head, CornerHead)
        [outputs] = self._graphs["detector"].run(frame=self._stages.copy_level(level)[None, None])
        return self._stages.apply_head(head, level, outputs[0])

    def _run_descriptor(self, keypoints: Keypoints, transform: np.ndarray = IDENTITY) -> tuple[np.ndarray, np.ndarray]:
        """Return the descriptors and the offsets of `keypoints`. The offsets are 0 if the network predicts none."""
        if self._stages.has_network:
            return self._stages.describe_keypoints(keypoints, transform)
        count = len(keypoints.points)
        descriptors = np.empty((count, self._config.descriptor_dim), np.float32)
        offsets = np.zeros((count, 2), np.float32)
        for rows in _split_into_batches(count, len(self._config.pattern)):
            patches = self._stages.sample_patches(keypoints.take(rows), transform)
            descriptors[rows], *predicted_offsets = self._graphs["descriptor"].run(patches=patches)
            if predicted_offsets:
                offsets[rows] = predicted_offsets[0]
        return descriptors, offsets

    def _describe_tilted(self, gray: np.ndarray, keypoints: Keypoints, transform: np.ndarray) -> np.ndarray:
        self._stages.load_frame(gray)
        return self._run_descriptor(keypoints, transform)[0]

    def _verify(self, frames: tuple[np.ndarray, np.ndarray], keypoints: tuple[Keypoints, Keypoints]) -> np.ndarray:
        for stages, gray in zip(self._verifier_stages, frames, strict=True):
            stages.load_frame(gray)

        def sample_patch_pairs(rows: slice) -> list[np.ndarray]:
            return [self._verifier_stages[side].sample_patches(keypoints[side].take(rows)) for side in range(2)]

        return self._run_verifier(sample_patch_pairs, len(keypoints[0].points))

    def _run_verifier(self, get_patch_pairs: Callable[[slice], list[np.ndarray]], count: int) -> np.ndarray:
        assert self._config.verifier_pattern is not None
        probabilities = np.empty(count, np.float32)
        for rows in _split_into_batches(count, len(self._config.verifier_pattern)):
            patches0, patches1 = get_patch_pairs(rows)
            [probabilities[rows]] = self._graphs["verifier"].run(first=patches0, second=patches1)
        return probabilities


def _split_into_batches(patch_count: int, sample_count: int) -> list[slice]:
    batch_size = max(SAMPLES_PER_BATCH // sample_count, 1)
    return [slice(start, start + batch_size) for start in range(0, patch_count, batch_size)]
