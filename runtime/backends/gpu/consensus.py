"""The inlier tests, and the prediction of positions."""

from typing import Any

from runtime.backends.gpu.cuda.launch import LaunchConfig, create_struct, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.match_state import MatchBuffers


class Consensus:
    """The local affine fits on `buffers`."""

    def __init__(self, buffers: MatchBuffers) -> None:
        config = buffers.config
        self._buffers = buffers
        seed_capacity = max(config.max_seed_count, config.max_guide_match_count)
        self._seeds = allocate_tensor(seed_capacity, get_dtype("Seed"))
        self._residuals = [allocate_tensor(seed_capacity) for _ in config.irls_scales_px]

    def filter_by_ratio(self) -> None:
        """Enqueue the plain ratio test of the trial."""
        buffers = self._buffers
        buffers.stream.launch(
            "filter_by_ratio",
            LaunchConfig.thread_per_item(buffers.capacity),
            inputs=buffers.inputs,
            state=buffers.state,
            trial=buffers.trial,
        )

    def filter_by_local_affine(self) -> None:
        """Enqueue the consensus of the trial."""
        buffers = self._buffers
        buffers.stream.launch(
            "select_consensus_seeds",
            LaunchConfig.warp_per_item(buffers.capacity),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            trial=buffers.trial,
            seeds=self._seeds,
        )
        weights = self._reweight_seeds(buffers.config.max_seed_count, is_prediction=False)
        buffers.stream.launch(
            "filter_by_local_affine",
            LaunchConfig.warp_per_item(buffers.capacity),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            weights=weights,
            trial=buffers.trial,
        )

    def predict_positions(self) -> None:
        """Enqueue the prediction of each keypoint's motion from the inliers of the best hypothesis."""
        buffers = self._buffers
        buffers.stream.launch(
            "select_guide_seeds",
            LaunchConfig.single_block(),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            best=buffers.best,
            is_matched=buffers.is_matched,
            claims=buffers.claims,
            seeds=self._seeds,
        )
        weights = self._reweight_seeds(buffers.config.max_guide_match_count, is_prediction=True)
        buffers.stream.launch(
            "predict_positions",
            LaunchConfig.warp_per_item(buffers.capacity),
            inputs=buffers.inputs,
            config=buffers.config_struct,
            state=buffers.state,
            weights=weights,
            guides=buffers.guides,
        )

    def _reweight_seeds(self, max_seed_count: int, is_prediction: bool) -> Any:
        """Enqueue the iterations of IRLS, and return the final `SeedWeights`."""
        buffers = self._buffers
        weights = self._create_weights(None, scale_px=1)
        for scale_px, residuals in zip(buffers.config.irls_scales_px, self._residuals, strict=True):
            buffers.stream.launch(
                "compute_seed_residuals",
                LaunchConfig.warp_per_item(min(max_seed_count, buffers.capacity)),
                config=buffers.config_struct,
                state=buffers.state,
                weights=weights,
                is_prediction=is_prediction,
                residuals=residuals,
            )
            weights = self._create_weights(residuals, scale_px)
        return weights

    def _create_weights(self, residuals: DeviceTensor | None, scale_px: float) -> Any:
        lenient_scale_px = self._buffers.config.irls_scales_px[0]
        return create_struct(
            "SeedWeights", seeds=self._seeds, residuals=residuals, scale_px=scale_px, lenient_scale_px=lenient_scale_px
        )
