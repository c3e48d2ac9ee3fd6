"""Calls the compiled matching policy of `kernels/matching/`, and runs the networks that it asks for."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from runtime.backends.cpu.loader import Core, allocate_aligned
from runtime.backends.cpu.thread_pool import ThreadPool
from runtime.core.config import MatchingConfig, ModelConfig
from runtime.core.features import Features
from runtime.core.keypoints import Keypoints
from runtime.core.matches import Matches
from runtime.core.profiling import StageCallback
from runtime.core.request import MatchRequest
from runtime.errors import InputError

# (gray frame, keypoints, (2, 2) transform of the sampling pattern) -> (N, D) descriptors
DescribeTilted = Callable[[np.ndarray, Keypoints, np.ndarray], np.ndarray]
# (the two gray frames, M keypoints in each) -> (M,) probabilities
Verify = Callable[[tuple[np.ndarray, np.ndarray], tuple[Keypoints, Keypoints]], np.ndarray]

_NO_FRAME = np.empty((0, 0), np.uint8)
_NO_POINTS = np.empty((0, 2), np.float32)


def create_config_struct(core: Core, config: MatchingConfig) -> Any:
    """Return `config` as the struct that the matching kernels of `core` take."""
    fields = vars(config) | {"irls_scales_px": np.array(config.irls_scales_px, np.float32)}
    return core.matching_config.MatchingConfig(**fields)


class CpuMatcher:
    """`Backend.match` on the CPU core. It is safe to share between threads, each of which has its own workspace.

    Args:
        config: The model's configuration.
        core: The compiled kernels.
        pool: The threads that share a large match.
        describe_tilted: Runs the descriptor for the retry with tilted patterns.
        verify: Runs the verifier. It is called only if `config` has a verifier pattern.
    """

    def __init__(
        self, config: ModelConfig, core: Core, pool: ThreadPool, describe_tilted: DescribeTilted, verify: Verify
    ) -> None:
        self._config = config
        self._config_struct = create_config_struct(core, config.matching)
        self._kernels = core.matching
        self._pool = pool
        self._describe_tilted = describe_tilted
        self._verify = verify
        self._thread_state = threading.local()

    def match(
        self, features0: Features, features1: Features, request: MatchRequest, record_stage: StageCallback
    ) -> Matches:
        """Match two non-empty feature sets.

        Raises:
            InputError: the shapes of the descriptors or of the window disagree.
        """
        kernels = self._kernels
        problem = self._create_problem(features0, features1, request)
        workspace = self._get_workspace(problem)
        stage = kernels.start_matching(self._pool.handle, problem, workspace)
        record_stage("search")
        if stage == kernels.STAGE_TILT:
            stage = self._retry_tilted(problem, features0, workspace)
            record_stage("tilt")
        sector = kernels.get_sector(problem, workspace)
        if stage == kernels.STAGE_VERIFY:
            self._verify_matches(problem, 2 * math.pi * sector / problem.sector_count, workspace)
            record_stage("verify")

        capacity = min(len(features0), len(features1))
        points0 = np.empty((capacity, 2), np.float32)
        points1 = np.empty((capacity, 2), np.float32)
        indices = np.empty((capacity, 2), np.int64)
        scores = np.empty(capacity, np.float32)
        count = kernels.finish_matching(self._pool.handle, problem, points0, points1, indices, scores, workspace)
        record_stage("refine")
        roll = 360 * sector / problem.sector_count
        return Matches(points0[:count], points1[:count], indices[:count], scores[:count], roll)

    def _create_problem(self, features0: Features, features1: Features, request: MatchRequest) -> Any:
        window = request.window
        return self._kernels.MatchProblem(
            config=self._config_struct,
            features0=self._create_feature_set(features0),
            features1=self._create_feature_set(features1),
            window_centers=np.ascontiguousarray(window.centers if window else _NO_POINTS, np.float32),
            window_half_sizes=np.ascontiguousarray(window.half_sizes if window else _NO_POINTS, np.float32),
            sector_count=1 if request.upright else self._config.sector_count,
            ratio=request.ratio or 0.0,
            verify=request.verify and self._config.verifier_pattern is not None,
            refine=request.refine,
        )

    def _create_feature_set(self, features: Features) -> Any:
        frame = features.frame if self._config.requires_frame else None
        return self._kernels.FeatureSet(
            keypoints=features.keypoints,
            descriptors=features.descriptors,
            frame=_NO_FRAME if frame is None else np.ascontiguousarray(frame),
            image_width=features.image_size[0],
            image_height=features.image_size[1],
            is_single_image=features.is_single_image,
        )

    def _get_workspace(self, problem: Any) -> np.ndarray:
        byte_count = self._kernels.get_matching_workspace_size(problem)
        if byte_count < 0:
            raise InputError(
                f"cannot match descriptors of shapes {problem.features0.descriptors.shape} and "
                f"{problem.features1.descriptors.shape} with {len(problem.window_centers)} windows"
            )
        workspace = getattr(self._thread_state, "workspace", None)
        if workspace is None or len(workspace) < byte_count:
            workspace = self._thread_state.workspace = allocate_aligned(byte_count)
        return workspace

    def _retry_tilted(self, problem: Any, features0: Features, workspace: np.ndarray) -> int:
        kernels = self._kernels
        points = np.empty_like(features0.keypoints)
        scales = np.empty_like(features0.sizes)
        kernels.get_tilt_keypoints(problem.features0, features0.sizes, self._config.pattern.max_scale, points, scales)
        keypoints = Keypoints(points, features0.scores, scales, features0.angles)
        transforms = np.empty((self._config.matching.tilt_count, 2, 2), np.float32)
        kernels.get_tilt_transforms(self._config_struct, transforms)
        variants = [self._describe_tilted(problem.features0.frame, keypoints, transform) for transform in transforms]
        return kernels.retry_tilted(self._pool.handle, problem, np.stack(variants), workspace)

    def _verify_matches(self, problem: Any, angle: float, workspace: np.ndarray) -> None:
        points0 = np.empty_like(problem.features0.keypoints)
        points1 = np.empty_like(points0)
        count = self._kernels.get_verifier_pairs(problem, points0, points1, workspace)
        if count:
            keypoints0 = Keypoints.upright(points0[:count])
            keypoints1 = Keypoints.upright(points1[:count])
            keypoints1.angles.fill(angle)
            probabilities = self._verify((problem.features0.frame, problem.features1.frame), (keypoints0, keypoints1))
            self._kernels.apply_verifier(problem, probabilities, workspace)
