"""The identifier that a model's features carry. It depends only on the weights of the detector and the descriptor.

It is the hash of those weights, with one exception. Format 1 hashed the verifier too, and users' stored features carry
those values. So a checkpoint records the identifier of the extractor that it started from, in a mapping named
`feature_ids` from the extractor's hash to its identifier. The entry applies for as long as the extractor is unchanged.
"""

from collections.abc import Mapping

from safetensors.torch import save
from torch import Tensor

from runtime.bundle import compute_sha256

FEATURE_ID_LENGTH = 16  # hexadecimal digits
VERIFIER_PREFIX = "verifier."


def round_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights to the types in which a bundle stores them.

    Args:
        weights: A model's state dict.

    Returns:
        Contiguous CPU tensors. Floating-point tensors with two or more dimensions are FP16.
    """
    return {
        name: (tensor.half() if tensor.ndim > 1 and tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in weights.items()
    }


def compute_feature_id(weights: Mapping[str, Tensor], feature_ids: Mapping[str, str]) -> str:
    """Compute the identifier of a model's features.

    Args:
        weights: The model's state dict.
        feature_ids: The identifiers that were assigned earlier, by extractor hash.

    Returns:
        The extractor's earlier identifier if it has one, or else its hash.
    """
    extractor_hash = _hash_extractor(weights)
    return feature_ids.get(extractor_hash, extractor_hash)


def record_feature_id(weights: Mapping[str, Tensor], feature_id: str | None = None) -> dict[str, str]:
    """Create the `feature_ids` mapping of a bundle or of a format 1 checkpoint.

    Args:
        weights: The model's state dict.
        feature_id: The bundle's identifier. None computes the one that format 1 gave to `weights`.

    Returns:
        One entry, from the extractor's hash to the identifier.
    """
    return {_hash_extractor(weights): feature_id or _hash_weights(weights)}


def _hash_extractor(weights: Mapping[str, Tensor]) -> str:
    return _hash_weights({name: tensor for name, tensor in weights.items() if not name.startswith(VERIFIER_PREFIX)})


def _hash_weights(weights: Mapping[str, Tensor]) -> str:
    return compute_sha256(save(round_weights(weights)))[:FEATURE_ID_LENGTH]
