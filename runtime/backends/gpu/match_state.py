"""What the stages of a match share. `kernels/matching.cuh` documents the structs in device memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.gpu.cuda.launch import create_struct, get_c_type, get_dtype, get_struct_fields
from runtime.backends.gpu.cuda.memory import BufferLayout, DeviceTensor, TransferBuffer, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.core.config import MatchingConfig, ModelConfig
from runtime.core.features import Features
from runtime.core.request import MatchRequest, SearchWindow


class MatchStages(NamedTuple):
    """Which stages a pair may run. Each combination has its own CUDA graph."""

    is_map: bool  # the keypoints of one side share no image
    searches_rotation: bool
    uses_consensus: bool  # rather than the plain ratio test
    uses_guided_search: bool
    uses_refinement: bool
    uses_tilts: bool
    uses_verifier: bool

    @classmethod
    def from_request(
        cls, config: ModelConfig, features0: Features, features1: Features, request: MatchRequest
    ) -> "MatchStages":
        """Return the stages that `train.reference_matching` runs for these arguments."""
        is_map = not (features0.is_single_image and features1.is_single_image)
        has_frames = not is_map and features0.frame_source is not None and features1.frame_source is not None
        uses_consensus = not is_map and request.ratio is None
        is_guided = uses_consensus and config.matching.use_guided_matching
        can_describe = has_frames and features0.descriptors.shape[1] == config.descriptor_dim
        return cls(
            is_map=is_map,
            searches_rotation=config.sector_count > 1 and not request.upright,
            uses_consensus=uses_consensus,
            uses_guided_search=is_guided and request.window is None,
            uses_refinement=is_guided and has_frames and request.refine,
            uses_tilts=config.matching.tilt_count > 0 and can_describe and uses_consensus and request.window is None,
            uses_verifier=config.verifier_pattern is not None and has_frames and request.verify,
        )

    @property
    def reads_frames(self) -> bool:
        """Whether one of the stages reads the pixels."""
        return self.uses_refinement or self.uses_tilts or self.uses_verifier


class DeviceView(NamedTuple):
    """One side of a match, with the arrays that are on the device already."""

    features: Features
    descriptors: DeviceTensor  # a buffer that starts with them, at unit length
    frame: DeviceTensor | None  # None unless a stage may read it


class MatchBuffers:
    """The inputs and the hypotheses of a match between two sets of up to `capacity` keypoints."""

    def __init__(self, stream: Stream, config: MatchingConfig, capacity: int) -> None:
        self.stream = stream
        self.config = config
        self.capacity = capacity
        fields = {field.name: getattr(config, field.name) for field in get_struct_fields("MatchingConfig")}
        self.config_struct = create_struct("MatchingConfig", **fields)
        self._upload = TransferBuffer(
            BufferLayout(
                inputs=((), get_dtype("MatchInputs")),
                state=((), get_dtype("MatchState")),  # stays zero on the host, so each upload resets it
                points0=((capacity, 2), np.float32),
                points1=((capacity, 2), np.float32),
                windows=((capacity, 4), np.float32),
            )
        )
        self._host_inputs = get_c_type("MatchInputs").from_buffer(self._upload.host_bytes)
        self._host_inputs.view0.points = self._upload.device["points0"].address
        self._host_inputs.view1.points = self._upload.device["points1"].address
        self._bytes_without_windows = self._upload.host_bytes[: self._upload.layout.offsets["windows"]]
        self.inputs = self._upload.device["inputs"]
        self.state = self._upload.device["state"]
        self.trial = allocate_tensor(capacity, get_dtype("Correspondence"))
        self.best = allocate_tensor(capacity, get_dtype("Correspondence"))
        self.guides = allocate_tensor(capacity, get_dtype("Guide"))
        self.claims = allocate_tensor(capacity, np.uint64)  # per keypoint of image 1, the key of its best guided query
        self.is_matched = allocate_tensor(capacity, np.bool_)  # per keypoint of image 1

    def upload_inputs(
        self, view0: DeviceView, view1: DeviceView, window: SearchWindow | None, max_ratio: float | None
    ) -> None:
        """Enqueue the one upload that starts a match. The stream must be synchronized before the next call."""
        host = self._upload.host
        self._write_view(self._host_inputs.view0, host["points0"], view0)
        self._write_view(self._host_inputs.view1, host["points1"], view1)
        self._host_inputs.max_ratio = max_ratio or 0
        if window is None:
            self._host_inputs.windows = None
            self.stream.upload(self._upload.device_bytes, self._bytes_without_windows)
        else:
            self._host_inputs.windows = self._upload.device["windows"].address
            host["windows"][: len(window.centers), :2] = window.centers
            host["windows"][: len(window.centers), 2:] = window.half_sizes
            self.stream.upload(self._upload.device_bytes, self._upload.host_bytes)

    def _write_view(self, struct: Any, points: np.ndarray, view: DeviceView) -> None:
        keypoints = view.features.keypoints
        width, height = view.features.image_size
        points[: len(keypoints)] = keypoints
        struct.count = len(keypoints)
        struct.descriptors = view.descriptors.address
        struct.threshold_scale = math.sqrt(max(width * height / self.config.reference_image_area, 1))
        if view.frame is None:
            struct.frame = None
            return
        struct.frame = view.frame.address
        struct.frame_height, struct.frame_width = view.frame.shape
        struct.frame_scale_x = view.frame.shape[1] / width
        struct.frame_scale_y = view.frame.shape[0] / height
