"""Extraction: one upload, the conversion, one CUDA graph and one download per frame."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from runtime.backends.gpu.cuda.launch import get_dtype
from runtime.backends.gpu.cuda.memory import BufferLayout, DeviceTensor, Shape, allocate_pinned
from runtime.backends.gpu.cuda.stream import CudaGraph, Stream
from runtime.backends.gpu.descriptor import DescriptorStage
from runtime.backends.gpu.preprocessing import FrameConverter, check_conversion_flags
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.runners.base import NetworkRunner
from runtime.backends.gpu.sampling import PatchSampler, pack_keypoints
from runtime.backends.gpu.scoring import create_score_stage
from runtime.backends.gpu.selection import DeviceKeypoints, KeypointSelector
from runtime.core.config import ModelConfig
from runtime.core.frame import Frame
from runtime.core.keypoints import DetectorMaps, KeypointLimits, Keypoints


class HostOutput(NamedTuple):
    """The pinned destination of one frame's download."""

    content: np.ndarray
    arrays: dict[str, np.ndarray]  # views of `content`

    def allocate_descriptors(self) -> np.ndarray:
        """Return an array for `read_features`. Filling it now moves its page faults into the wait for the GPU."""
        descriptors = np.empty_like(self.arrays["descriptors"])
        descriptors.view(np.uint8).fill(0)
        return descriptors

    def read_features(self, frame: Frame, descriptors: np.ndarray) -> tuple[Keypoints, np.ndarray]:
        """Return copies of the keypoints and the descriptors of `frame`. The stream must be synchronized.

        Args:
            frame: The frame of the download.
            descriptors: The result of `allocate_descriptors`, which is used if every row has a keypoint.

        Raises:
            InputError: `frame` has a NaN or an infinity outside its mask.
        """
        check_conversion_flags(frame, self.arrays["flags"])
        count = int(self.arrays["count"])
        rows = self.arrays["keypoints"][:count]
        points = np.empty((count, 2), np.float32)
        points[:, 0] = rows["x"]
        points[:, 1] = rows["y"]
        keypoints = Keypoints(points, rows["score"].copy(), rows["scale"].copy(), rows["angle"].copy())
        if count < len(descriptors):
            return keypoints, self.arrays["descriptors"][:count].copy()
        np.copyto(descriptors, self.arrays["descriptors"])
        return keypoints, descriptors


class ExtractionPlan:
    """The buffers and the CUDA graph for one frame shape and one set of limits.

    Attributes:
        converter: Writes the frame that the other methods process.
        features: The descriptors, followed at `frame_offset` bytes by the frame if matching requires it.
    """

    def __init__(
        self,
        stream: Stream,
        config: ModelConfig,
        runners: Mapping[str, NetworkRunner],
        shape: Shape,
        limits: KeypointLimits,
    ) -> None:
        self._stream = stream
        self._layout = BufferLayout(
            count=((), np.int32),
            flags=((), get_dtype("ConversionFlags")),
            keypoints=((limits.max_keypoints,), get_dtype("Keypoint")),
            descriptors=((limits.max_keypoints, config.descriptor_dim), np.float32),
            gray=(shape, np.uint8),
        )
        self._output = stream.create_zeroed_tensor(self._layout.nbytes, np.uint8)
        tensors = self._layout.create_device_views(self._output)
        self._host_outputs: dict[int, HostOutput] = {}
        self._keypoints = DeviceKeypoints(tensors["keypoints"], tensors["count"])
        self._flags = tensors["flags"]

        offsets = self._layout.offsets
        self.frame_offset = offsets["gray"] - offsets["descriptors"]
        self.frame_shape = shape if config.requires_frame else (0, 0)
        feature_bytes = self.frame_offset + (tensors["gray"].nbytes if config.requires_frame else 0)
        self.features = self._output.create_view((feature_bytes,), np.uint8, offsets["descriptors"])

        level_count = len(config.selection.level_weights)
        self.converter = FrameConverter(stream, tensors["gray"], tensors["flags"])
        self._pyramid = Pyramid(stream, config.pattern, shape, level_count)
        self._score_stage = create_score_stage(stream, config.head, shape, level_count)
        self._selector = KeypointSelector(stream, config.selection, limits, self._score_stage, self._keypoints)
        self._sampler = PatchSampler(stream, config.pattern)
        self._run_detector = None
        if self._score_stage.maps is not None:  # first, because it needs more of the shared context memory
            level0 = self._pyramid.levels.create_view((1, 1, *shape), np.float32)
            self._run_detector = runners["detector"].bind({"frame": level0, "maps": self._score_stage.maps})
        self._descriptor_stage = DescriptorStage(
            stream, runners["descriptor"], len(config.pattern), tensors["descriptors"]
        )
        self._graph = CudaGraph(stream, "extraction")

    def extract_features(self) -> None:
        """Enqueue the detection and the description of the converted frame."""
        self._graph.launch(self._enqueue_extraction)

    def describe_points(self, points: np.ndarray, scales: np.ndarray | None, angles: np.ndarray | None) -> None:
        """Enqueue the description of `points` in the converted frame. See `Backend.describe`."""
        rows = pack_keypoints(points, 1 if scales is None else scales, 0 if angles is None else angles)
        self._stream.upload(self._keypoints.rows, rows)
        self._stream.upload(self._keypoints.row_count, np.array(len(rows), np.int32))
        self._compute_scores()
        self._selector.sample_attributes(reads_scales=scales is None, reads_angles=angles is None)
        self._descriptor_stage.describe_keypoints(self._sampler, self._pyramid, self._keypoints)

    def download_features(self, batch_index: int) -> HostOutput:
        """Enqueue the download of the latest features, to the host buffer of frame `batch_index` of a batch."""
        if batch_index not in self._host_outputs:
            content = allocate_pinned(self._layout.offsets["gray"])
            self._host_outputs[batch_index] = HostOutput(content, self._layout.create_host_views(content))
        host_output = self._host_outputs[batch_index]
        self._stream.download(host_output.content, self._output)
        return host_output

    def compute_maps(self, frame: Frame) -> DetectorMaps:
        """Return the detector's maps of `frame`, which has been converted. It synchronizes the stream."""
        self._compute_scores()
        check_conversion_flags(frame, self._stream.read_tensor(self._flags))
        stage = self._score_stage

        def read_map(tensor: DeviceTensor) -> np.ndarray:
            return self._stream.read_tensor(tensor.create_view(frame.shape, np.float32))

        return DetectorMaps(
            score=read_map(stage.scores),
            scale=None if stage.scales is None else read_map(stage.scales),
            orientation=None if stage.angles is None else read_map(stage.angles),
        )

    def _enqueue_extraction(self) -> None:
        self._compute_scores()
        self._selector.select_keypoints(self._pyramid.levels, self.converter.mask)
        self._descriptor_stage.describe_keypoints(self._sampler, self._pyramid, self._keypoints)
        self._selector.apply_offsets(self._descriptor_stage.offsets, self.converter.mask)

    def _compute_scores(self) -> None:
        self._pyramid.build(self.converter.gray)
        if self._run_detector is not None:
            self._run_detector()
        self._score_stage.compute_scores(self._pyramid.levels)
