"""The `Backend` that the `tensorrt` and `cuda` network runners share."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.base import Extraction
from runtime.backends.gpu.cuda.driver import get_device
from runtime.backends.gpu.cuda.memory import round_up_to_power_of_two
from runtime.backends.gpu.cuda.staging import CHUNK_COUNT, StagingBuffer
from runtime.backends.gpu.cuda.stream import Stream, StreamLock
from runtime.backends.gpu.extraction import ExtractionPlan, HostOutput
from runtime.backends.gpu.feature_cache import CacheEntry, DeviceFeatureCache, DeviceFrame
from runtime.backends.gpu.match_state import DeviceView, MatchStages
from runtime.backends.gpu.matching import MatchingPlan
from runtime.backends.gpu.preprocessing import FrameUploader
from runtime.backends.gpu.refinement import validate_refinement
from runtime.backends.gpu.runners import factory
from runtime.backends.gpu.scoring import validate_head
from runtime.backends.gpu.search import normalize_descriptors
from runtime.backends.gpu.verification import PatchVerifier
from runtime.backends.sessions import resolve_thread_count
from runtime.bundle import Bundle
from runtime.core.features import Features
from runtime.core.frame import Frame
from runtime.core.keypoints import DetectorMaps, KeypointLimits
from runtime.core.matches import Matches
from runtime.core.options import MAX_KEYPOINTS, MatcherOptions
from runtime.core.profiling import StageCallback, ignore_stage
from runtime.core.request import MatchRequest
from runtime.errors import BackendError, InputError

GPU_PRECISIONS = ("fp16", "fp32")
MAX_CACHED_PLANS = 4  # of each kind; a rig's cameras may differ in size
WALL_CLOCK_STAGE = "device, by the wall clock"
EVENT_CLOCK_STAGE = "device, by CUDA events"


class _PendingFrame(NamedTuple):
    """A frame whose extraction is enqueued. It keeps the buffers alive until they have been read."""

    frame: Frame
    plan: ExtractionPlan
    host_output: HostOutput
    descriptors: np.ndarray
    cache_entry: CacheEntry
    device_frame: DeviceFrame


class GpuBackend:
    """Runs every stage on the GPU. Threads take turns on its stream.

    Args:
        name: "tensorrt" or "cuda", which selects the network runners.
        bundle: The model.
        options: The Matcher's options.

    Raises:
        BackendError: CUDA or a network runner cannot be loaded, or does not support the model or the precision.
    """

    def __init__(self, name: str, bundle: Bundle, options: MatcherOptions) -> None:
        config = bundle.config
        if options.precision not in (None, *GPU_PRECISIONS):
            raise BackendError(f"the {name} backend runs in fp16 or fp32, got precision={options.precision!r}")
        validate_head(config.head, len(config.selection.level_weights))
        validate_refinement(config.matching)
        self.name = name
        self._config = config
        self._max_keypoints = options.max_keypoints
        helper_count = min(resolve_thread_count(options.threads), CHUNK_COUNT) - 1
        self._copy_executor = ThreadPoolExecutor(helper_count, "rfmatch-upload") if helper_count else None
        self._uploaders: dict[int, FrameUploader] = {}
        self._descriptor_buffers = (StagingBuffer(), StagingBuffer())
        self._frame_buffers = (StagingBuffer(), StagingBuffer())
        with get_device() as device:
            stream = Stream()
            runners, self.precision = factory.create_runners(stream, name, bundle, options)
            device.load_module()
            self._stream = stream
            self._upload_stream = Stream()
            self._lock = StreamLock(stream)
            self._feature_cache = DeviceFeatureCache(self._lock)
            self._verifier = None
            if config.verifier_pattern is not None:
                self._verifier = PatchVerifier(stream, config.verifier_pattern, runners["verifier"], MAX_KEYPOINTS)
        cache_plans = lru_cache(MAX_CACHED_PLANS)
        self._get_extraction_plan = cache_plans(partial(ExtractionPlan, stream, config, runners))
        self._get_matching_plan = cache_plans(partial(MatchingPlan, stream, config, runners, self._verifier))

    def extract(
        self, frames: Sequence[Frame], limits: Sequence[KeypointLimits], record_stage: StageCallback
    ) -> list[Extraction]:
        with self._lock:
            self._start_timer(record_stage)
            pending_frames = [
                self._enqueue_frame(batch_index, frame, limits[batch_index], ExtractionPlan.extract_features)
                for batch_index, frame in enumerate(frames)
            ]
            self._synchronize(record_stage)
            return [self._read_extraction(pending) for pending in pending_frames]

    def describe(
        self, frame: Frame, points: np.ndarray, scales: np.ndarray | None, angles: np.ndarray | None
    ) -> Extraction:
        limits = KeypointLimits(self._get_capacity(len(points)))
        with self._lock as stream:
            pending = self._enqueue_frame(0, frame, limits, lambda plan: plan.describe_points(points, scales, angles))
            stream.synchronize()
            return self._read_extraction(pending)

    def compute_maps(self, frame: Frame) -> DetectorMaps:
        with self._lock:
            return self._convert_frame(0, frame, KeypointLimits(self._max_keypoints)).compute_maps(frame)

    def match(
        self, features0: Features, features1: Features, request: MatchRequest, record_stage: StageCallback
    ) -> Matches:
        stages = MatchStages.from_request(self._config, features0, features1, request)
        frame0 = self._resolve_frame(features0) if stages.reads_frames else None
        frame1 = self._resolve_frame(features1) if stages.reads_frames else None
        capacity = self._get_capacity(max(len(features0), len(features1)))
        with self._lock:
            try:
                plan = self._get_matching_plan(capacity, features0.descriptors.shape[1])
                self._start_timer(record_stage)
                view0 = self._upload_view(0, features0, frame0)
                view1 = self._upload_view(1, features1, frame1)
                plan.start_match(view0, view1, request, stages)
                self._synchronize(record_stage)
                for stage_name, retry in (("tilt", plan.retry_tilted), ("verify", plan.retry_verified)):
                    if retry(view0, view1, stages):
                        self._stream.synchronize()
                        record_stage(stage_name)
                return plan.read_matches()
            except BaseException:
                self._get_matching_plan.cache_clear()
                raise

    def score_patches(self, patches0: np.ndarray, patches1: np.ndarray) -> np.ndarray:
        assert self._verifier is not None
        with self._lock:
            return self._verifier.score_patches(patches0, patches1)

    def _get_capacity(self, keypoint_count: int) -> int:
        """Return the capacity of the plan for `keypoint_count`, which is one for all counts up to `max_keypoints`."""
        return (
            self._max_keypoints if keypoint_count <= self._max_keypoints else round_up_to_power_of_two(keypoint_count)
        )

    def _convert_frame(self, batch_index: int, frame: Frame, limits: KeypointLimits) -> ExtractionPlan:
        plan = self._get_extraction_plan(frame.shape, limits)
        if batch_index not in self._uploaders:
            self._uploaders[batch_index] = FrameUploader(self._copy_executor)
        # After the first frame of a batch, an upload overlaps the kernels of the previous frames.
        upload_stream = self._upload_stream if batch_index else self._stream
        try:
            pixels, mask = self._uploaders[batch_index].upload(upload_stream, frame)
        finally:
            if batch_index:
                self._stream.wait_stream(upload_stream.handle)
        plan.converter.convert(frame, pixels, mask)
        return plan

    def _enqueue_frame(
        self, batch_index: int, frame: Frame, limits: KeypointLimits, enqueue_work: Callable[[ExtractionPlan], None]
    ) -> _PendingFrame:
        plan = self._convert_frame(batch_index, frame, limits)
        enqueue_work(plan)
        cache_entry, device_frame = self._feature_cache.insert(plan.features, plan.frame_offset, plan.frame_shape)
        host_output = plan.download_features(batch_index)
        return _PendingFrame(frame, plan, host_output, host_output.allocate_descriptors(), cache_entry, device_frame)

    def _read_extraction(self, pending: _PendingFrame) -> Extraction:
        keypoints, descriptors = pending.host_output.read_features(pending.frame, pending.descriptors)
        pending.cache_entry.attach_descriptors(descriptors)
        return Extraction(keypoints, descriptors, pending.device_frame if self._config.requires_frame else None)

    def _resolve_frame(self, features: Features) -> DeviceFrame | np.ndarray:
        """Return one of this backend's frames, or else a host array. It may take another backend's lock."""
        source = features.frame_source
        if isinstance(source, DeviceFrame) and source.lock is self._lock:
            return source
        frame = np.asarray(source)
        if frame.ndim != 2 or not frame.size:
            raise InputError(f"Features.frame must be a non-empty (H, W) array, got shape {frame.shape}")
        return frame

    def _upload_view(self, side: int, features: Features, frame: Any) -> DeviceView:
        """Enqueue the upload of those arrays of `features` that are not in the cache."""
        descriptors = self._feature_cache.find_descriptors(features.descriptors)
        if descriptors is None:
            descriptors = self._descriptor_buffers[side].upload(self._stream, features.descriptors, np.float32)
            normalize_descriptors(self._stream, descriptors)
        frame_tensor = frame.tensor if isinstance(frame, DeviceFrame) else None
        if frame is not None and frame_tensor is None:
            frame_tensor = self._frame_buffers[side].upload(self._stream, np.asarray(frame), np.uint8)
        return DeviceView(features, descriptors, frame_tensor)

    def _start_timer(self, record_stage: StageCallback) -> None:
        if record_stage is not ignore_stage:
            self._stream.start_timer()

    def _synchronize(self, record_stage: StageCallback) -> None:
        if record_stage is ignore_stage:
            self._stream.synchronize()
            return
        self._stream.stop_timer()
        self._stream.synchronize()
        record_stage(WALL_CLOCK_STAGE)
        record_stage(EVENT_CLOCK_STAGE, self._stream.get_elapsed_seconds())
