"""The extraction stages of `kernels/extraction.py`, on NumPy arrays."""

import logging
import threading
from typing import Any

import numpy as np

from runtime.backends.cpu.loader import Core, allocate_aligned
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.backends.polar_weights import PolarWeights
from runtime.core.config import SamplingPattern, SelectionConfig, SoftmaxNmsHead, VotingHead
from runtime.core.constants import POLAR_SECTOR_COUNT
from runtime.core.keypoints import DetectorMaps, KeypointLimits, Keypoints
from runtime.errors import InputError, ModelError

logger = logging.getLogger(__name__)

NO_SELECTION = SelectionConfig(threshold=0.0, level_weights=())
NO_KEYPOINTS = KeypointLimits(0)
IDENTITY = np.eye(2, dtype=np.float32)
MAX_SPARE_BYTES = 32 << 20  # a workspace that exceeds the next frame's needs by more is released

_NO_MASK = np.empty((0, 0), bool)


class ExtractionStages:
    """The compiled stages of one model. It is safe to share between threads.

    Each thread has its own current frame, which `load_frame` sets and the other methods read. Masks are (H, W) bool
    arrays that are True where a keypoint may lie, or None. A transform is a (2, 2) matrix that multiplies the pattern's
    offsets before each keypoint's scale and rotation.

    Args:
        core: The compiled kernels.
        pool: The threads that share a stage.
        pattern: The sampling pattern, which also defines the pyramid.
        selection: The selection of keypoints, if any are detected.
        polar_weights: The descriptor network, if the kernels are to run it.

    Attributes:
        has_network: Whether `polar_weights` were given, and have sizes that the kernels support.

    Raises:
        ModelError: The kernels do not support `pattern` or `selection`.
    """

    def __init__(
        self,
        core: Core,
        pool: ThreadPool,
        pattern: SamplingPattern,
        selection: SelectionConfig = NO_SELECTION,
        polar_weights: PolarWeights | None = None,
    ) -> None:
        self._core = core
        self._kernels = core.extraction
        self._pool = pool
        self._thread_state = threading.local()
        self._model = self._kernels.Model(
            pattern=core.sampling.SamplingPattern(
                samples=np.ascontiguousarray(pattern.samples, np.float32),
                max_scale=pattern.max_scale,
                log_offset=pattern.log_offset or 0.0,
                variance_epsilon=-1.0 if pattern.variance_epsilon is None else pattern.variance_epsilon,
            ),
            selection=core.selection.SelectionConfig(
                threshold=selection.threshold,
                nms_window_size=selection.nms_window_size,
                border=selection.border,
                level_weights=np.array(selection.level_weights, np.float32),
            ),
            network=pack_network(core, len(pattern), polar_weights),
        )
        self.has_network = len(self._model.network.packed) > 0
        if not self._kernels.is_model_supported(self._model):
            raise ModelError(
                f"the CPU backend needs an odd nms_window_size from 3 to {core.selection.MAX_WINDOW_SIZE} that fits "
                f"the border, positive level_weights, and a finite pattern of at most {core.selection.MAX_LEVEL_COUNT} "
                f"levels; got {selection} and {len(pattern)} samples with max_scale={pattern.max_scale}"
            )

    def extract_features(
        self, gray: np.ndarray, mask: np.ndarray | None, limits: KeypointLimits
    ) -> tuple[Keypoints, np.ndarray]:
        """Run all stages of a corner head and a polar network on `gray`, and return the keypoints and descriptors."""
        plan = self._update_plan(gray.shape, limits)
        keypoints = _allocate_keypoints(limits.max_keypoints)
        descriptors = np.empty((limits.max_keypoints, self._model.network.shape.descriptor_dim), np.float32)
        count = self._kernels.extract_features(plan, gray, _get_mask(mask), self._wrap(keypoints), descriptors)
        _check_shapes(count >= 0, "extract_features")
        if count == limits.max_keypoints:
            return keypoints, descriptors
        descriptors.resize((count, descriptors.shape[1]), refcheck=False)  # releases the unused rows, with no copy
        return keypoints.take(slice(count)), descriptors

    def load_frame(self, gray: np.ndarray, limits: KeypointLimits = NO_KEYPOINTS) -> None:
        """Build the pyramid of the (H, W) uint8 `gray`, and start a selection within `limits`."""
        self._kernels.load_frame(self._update_plan(gray.shape, limits), np.ascontiguousarray(gray))

    def copy_level(self, level: int) -> np.ndarray:
        """Return the float32 intensities of pyramid `level`."""
        intensities = self._allocate_map(level)
        _check_shapes(self._kernels.copy_level(self._plan, level, intensities), "copy_level")
        return intensities

    def compute_corner_response(self) -> np.ndarray:
        """Return the (H, W) corner response of level 0."""
        score = self._allocate_map(0)
        self._kernels.compute_corner_response(self._plan, score)
        return score

    def apply_head(self, head: SoftmaxNmsHead | VotingHead, level: int, outputs: np.ndarray) -> DetectorMaps:
        """Return the maps of `level` from the (C, h, w) `outputs` of a detector network."""
        heads = self._core.heads
        scratch = self._allocate_map(level)
        if isinstance(head, VotingHead):
            score = self._allocate_map(level)
            heads.accumulate_votes(head.stride, head.origin, outputs, scratch, score)
            return DetectorMaps(score)
        maps = DetectorMaps(self._allocate_map(level), self._allocate_map(level), self._allocate_map(level))
        parameters = heads.SoftmaxNmsHead(**vars(head) | {"scales": np.array(head.scales, np.float32)})
        is_valid = heads.apply_softmax_nms(self._pool.handle, parameters, outputs, scratch, self._wrap_maps(maps))
        _check_shapes(is_valid, "apply_softmax_nms")
        return maps

    def add_corner_peaks(self, mask: np.ndarray | None = None) -> None:
        """Add the corners of every searched level to the selection."""
        _check_shapes(self._kernels.add_corner_peaks(self._plan, _get_mask(mask)), "add_corner_peaks")

    def add_map_peaks(self, level: int, maps: DetectorMaps, mask: np.ndarray | None = None) -> None:
        """Add the local maxima of the `maps` of `level` to the selection."""
        is_valid = self._kernels.add_map_peaks(self._plan, level, self._wrap_maps(maps), _get_mask(mask))
        _check_shapes(is_valid, "add_map_peaks")

    def select_keypoints(self) -> Keypoints:
        """Return the best of the added peaks, by descending score."""
        keypoints = _allocate_keypoints(self._plan.max_keypoints)
        return keypoints.take(slice(self._kernels.select_keypoints(self._plan, self._wrap(keypoints))))

    def read_keypoints(self, points: np.ndarray, maps: DetectorMaps | None) -> Keypoints:
        """Return keypoints at `points`, with the nearest values of the `maps` of level 0, or of the corner response."""
        keypoints = Keypoints.upright(np.array(points, np.float32, order="C"))
        if maps is None:
            self._kernels.read_corner_scores(self._plan, self._wrap(keypoints))
        else:
            is_valid = self._kernels.read_map_values(self._plan, self._wrap_maps(maps), self._wrap(keypoints))
            _check_shapes(is_valid, "read_map_values")
        return keypoints

    def sample_patches(self, keypoints: Keypoints, transform: np.ndarray = IDENTITY) -> np.ndarray:
        """Return the (N, P) float32 patches of `keypoints`."""
        patches = np.empty((len(keypoints.points), len(self._model.pattern.samples)), np.float32)
        self._kernels.sample_patches(
            self._plan, self._wrap_copy(keypoints), 0, self._wrap_transform(transform), patches
        )
        return patches

    def describe_keypoints(
        self, keypoints: Keypoints, transform: np.ndarray = IDENTITY
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the polar network's (N, D) descriptors and (N, 2) offsets of `keypoints`."""
        descriptors = np.empty((len(keypoints.points), self._model.network.shape.descriptor_dim), np.float32)
        offsets = np.empty((len(keypoints.points), 2), np.float32)
        is_valid = self._kernels.describe_keypoints(
            self._plan, self._wrap_copy(keypoints), self._wrap_transform(transform), descriptors, offsets
        )
        _check_shapes(is_valid, "describe_keypoints")
        return descriptors, offsets

    def apply_offsets(self, keypoints: Keypoints, offsets: np.ndarray, mask: np.ndarray | None) -> None:
        """Move the points of the result of `select_keypoints` in place, as `Backend.extract` describes."""
        is_valid = self._kernels.apply_offsets(self._plan, offsets, _get_mask(mask), self._wrap(keypoints))
        _check_shapes(is_valid, "apply_offsets")

    @property
    def _plan(self) -> Any:
        return self._thread_state.plan

    def _update_plan(self, shape: tuple[int, ...], limits: KeypointLimits) -> Any:
        """Return this thread's plan, after adapting it to a frame of `shape` and to `limits`."""
        state = vars(self._thread_state)
        key = (*shape, *limits)
        if state.get("key") != key:
            byte_count = self._kernels.get_workspace_size(self._model, self._pool.handle, *key)
            if byte_count < 0:
                max_side = self._core.selection.MAX_FRAME_SIDE
                raise InputError(f"each side of a frame must be from 1 to {max_side}, got {shape} with {limits}")
            workspace = state["plan"].workspace if state else None
            state.clear()
            if workspace is None or not 0 <= len(workspace) - byte_count <= MAX_SPARE_BYTES:
                workspace = allocate_aligned(byte_count)
            state.update(key=key, plan=self._kernels.Plan(self._model, self._pool.handle, *key, workspace))
        return state["plan"]

    def _allocate_map(self, level: int) -> np.ndarray:
        return np.empty((-(-self._plan.height >> level), -(-self._plan.width >> level)), np.float32)

    def _wrap(self, keypoints: Keypoints) -> Any:
        return self._core.selection.Keypoints(*keypoints)

    def _wrap_copy(self, keypoints: Keypoints) -> Any:
        """Return the struct of a caller's `keypoints`, which may be strided or read-only."""
        return self._core.selection.Keypoints(*(np.array(values, np.float32, order="C") for values in keypoints))

    def _wrap_maps(self, maps: DetectorMaps) -> Any:
        return self._core.selection.ScoreMaps(*(maps.score[:0] if values is None else values for values in maps))

    def _wrap_transform(self, transform: np.ndarray) -> Any:
        return self._core.sampling.Transform(*transform.flat)


def pack_network(core: Core, sample_count: int, weights: PolarWeights | None) -> Any:
    """Fold, quantize and pack a polar network for the target of `core`.

    Args:
        core: The compiled kernels.
        sample_count: The number of samples in a patch.
        weights: The network, or None.

    Returns:
        A `PolarNetwork` struct. It is empty if `weights` is None, or has sizes that the kernels do not support.
    """
    kernels = core.descriptor
    if weights is not None:
        shape = kernels.PolarShape(
            sample_count=sample_count,
            widths=np.array([len(layer.weight) for layer in weights.layers], np.int64),
            descriptor_dim=POLAR_SECTOR_COUNT * len(weights.head_bias),
            has_offsets=weights.offset_weight is not None,
        )
        if byte_count := kernels.get_packed_size(shape):
            network = kernels.PolarNetwork(shape, allocate_aligned(byte_count))
            kernels.pack_network(network, np.concatenate(weights.list_tensors(), axis=None))
            return network
        logger.info("the CPU kernels do not support a polar network of widths %s", shape.widths)
    return kernels.PolarNetwork(kernels.PolarShape(0, np.empty(0, np.int64), 0, False), np.empty(0, np.uint8))


def _allocate_keypoints(count: int) -> Keypoints:
    return Keypoints(np.empty((count, 2), np.float32), *(np.empty(count, np.float32) for _ in range(3)))


def _get_mask(mask: np.ndarray | None) -> np.ndarray:
    return _NO_MASK if mask is None else np.ascontiguousarray(mask)


def _check_shapes(is_valid: bool, function_name: str) -> None:
    if not is_valid:
        raise ValueError(f"{function_name}: the shapes of the arguments do not fit the frame or the model")
