"""Keypoint selection."""

import math
from typing import NamedTuple

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_constant
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.scoring import ScoreStage
from runtime.core.config import SelectionConfig
from runtime.core.keypoints import KeypointLimits


class DeviceKeypoints(NamedTuple):
    """Keypoints whose number is known only on the device."""

    rows: DeviceTensor  # of `Keypoint`; its length is the capacity
    row_count: DeviceTensor  # one int32


class KeypointSelector:
    """Selects keypoints from the maps of `score_stage`, by descending score, into `keypoints`."""

    def __init__(
        self,
        stream: Stream,
        config: SelectionConfig,
        limits: KeypointLimits,
        score_stage: ScoreStage,
        keypoints: DeviceKeypoints,
    ) -> None:
        self._stream = stream
        self._config = config
        self._limits = limits
        self._stage = score_stage
        self._keypoints = keypoints
        self._level_weights = stream.create_tensor(np.array(config.level_weights, np.float32))
        min_distance = config.nms_window_size // 2 + 1
        max_peak_count = sum(
            math.ceil(height / min_distance) * math.ceil(width / min_distance)
            for height, width in score_stage.level_shapes
        )
        self._peaks = allocate_tensor(max_peak_count, np.uint64)
        self._peak_count = allocate_tensor(1, np.int32)
        self._shortlist = allocate_tensor(limits.max_keypoints + get_constant("SHORTLIST_MARGIN"), np.uint64)
        self._shortlist_count = allocate_tensor(1, np.int32)
        self._min_contrast = allocate_tensor(1)
        self._cell_maxima = None
        if limits.cell_size:
            grid_shape = (score_stage.height // limits.cell_size + 1, score_stage.width // limits.cell_size + 1)
            self._cell_maxima = allocate_tensor((len(config.level_weights), *grid_shape), np.uint32)

    def select_keypoints(self, pyramid: DeviceTensor, mask: DeviceTensor) -> None:
        """Enqueue the selection. `pyramid` gives the contrast for the rejection of noise."""
        self._find_peaks(pyramid, mask)
        self._stream.launch(
            "radix_select_top_k",
            LaunchConfig.single_block(),
            peaks=self._peaks,
            peak_count=self._peak_count,
            max_keypoints=self._limits.max_keypoints,
            shortlist=self._shortlist,
            shortlist_count=self._shortlist_count,
            keypoint_count=self._keypoints.row_count,
        )
        self._stream.launch(
            "write_sorted_keypoints",
            LaunchConfig.warp_per_item(len(self._shortlist)),
            shortlist=self._shortlist,
            shortlist_count=self._shortlist_count,
            max_keypoints=self._limits.max_keypoints,
            scores=self._stage.scores,
            scales=self._stage.scales,
            angles=self._stage.angles,
            width=self._stage.width,
            height=self._stage.height,
            keypoints=self._keypoints.rows,
        )

    def sample_attributes(self, reads_scales: bool, reads_angles: bool) -> None:
        """Enqueue the lookup of the scores of given keypoints, and optionally of their scales and angles."""
        self._stream.launch(
            "sample_keypoint_attributes",
            LaunchConfig.thread_per_item(self._limits.max_keypoints),
            keypoint_count=self._keypoints.row_count,
            scores=self._stage.scores,
            scales=self._stage.scales if reads_scales else None,
            angles=self._stage.angles if reads_angles else None,
            width=self._stage.width,
            height=self._stage.height,
            keypoints=self._keypoints.rows,
        )

    def apply_offsets(self, offsets: DeviceTensor | None, mask: DeviceTensor) -> None:
        """Enqueue the motion of the keypoints by the descriptor network's `offsets`, within `mask`."""
        self._stream.launch(
            "apply_offsets",
            LaunchConfig.thread_per_item(self._limits.max_keypoints),
            keypoint_count=self._keypoints.row_count,
            offsets=offsets,
            mask=mask,
            width=self._stage.width,
            height=self._stage.height,
            keypoints=self._keypoints.rows,
        )

    def _find_peaks(self, pyramid: DeviceTensor, mask: DeviceTensor) -> None:
        stage = self._stage
        self._stream.launch(
            "estimate_noise_contrast",
            LaunchConfig.single_block(),
            pyramid=pyramid,
            width=stage.width,
            height=stage.height,
            min_contrast=self._min_contrast,
            peak_count=self._peak_count,
        )
        if self._cell_maxima is not None:
            self._stream.memset_zero(self._cell_maxima)
        self._stream.launch(
            "find_local_maxima",
            LaunchConfig.thread_per_pyramid_pixel(stage.level_shapes),
            scores=stage.scores,
            width=stage.width,
            height=stage.height,
            threshold=self._config.threshold,
            radius=self._config.nms_window_size // 2,
            border=self._config.border,
            level_weights=self._level_weights,
            mask=mask,
            pyramid=pyramid,
            min_contrast=self._min_contrast,
            cell_size=self._limits.cell_size,
            cell_maxima=self._cell_maxima,
            peaks=self._peaks,
            peak_count=self._peak_count,
        )
        if self._cell_maxima is not None:
            self._stream.launch(
                "normalize_scores_by_cell",
                LaunchConfig.thread_per_item(len(self._peaks)),
                peaks=self._peaks,
                peak_count=self._peak_count,
                width=stage.width,
                height=stage.height,
                cell_size=self._limits.cell_size,
                cell_maxima=self._cell_maxima,
            )
