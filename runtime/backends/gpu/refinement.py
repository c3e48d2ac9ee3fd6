"""Sub-pixel refinement of matches."""

from runtime.backends.gpu.cuda.launch import LaunchConfig
from runtime.backends.gpu.match_state import MatchBuffers
from runtime.core.config import MatchingConfig
from runtime.core.constants import MAX_REFINEMENT_PATCH_SIZE
from runtime.errors import BackendError


def validate_refinement(config: MatchingConfig) -> None:
    """Raise a `BackendError` if the patch of `config` does not fit the kernel's shared memory."""
    if config.refinement_patch_size > MAX_REFINEMENT_PATCH_SIZE:
        raise BackendError(
            f"on a GPU, refinement_patch_size must be at most {MAX_REFINEMENT_PATCH_SIZE}, "
            f"got {config.refinement_patch_size}"
        )


def refine_matches(buffers: MatchBuffers) -> None:
    """Enqueue the alignment of the inliers and the guided matches."""
    buffers.stream.launch(
        "refine_matches",
        LaunchConfig.warp_per_item(buffers.capacity),
        inputs=buffers.inputs,
        config=buffers.config_struct,
        state=buffers.state,
        best=buffers.best,
        claims=buffers.claims,
        guides=buffers.guides,
    )
