"""The weights of a polar descriptor network, for the backends that run it in their own kernels."""

import json
from typing import NamedTuple

import numpy as np

from runtime.bundle import WEIGHTS_FILE, Bundle
from runtime.core.constants import BATCH_NORM_EPSILON, POLAR_SECTOR_COUNT
from runtime.errors import ModelError

TENSOR_PREFIX = "descriptor."
TENSOR_DTYPES = {"F16": "<f2", "F32": "<f4"}
BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
HEADER_SIZE_BYTES = 8
PAIRED_LAYER_COUNT = 2  # the first layers read each sector together with the next one


class PolarLayer(NamedTuple):
    """A dense layer and its batch norm, shared by all sectors. Its activation is abs if it is first, else ReLU."""

    weight: np.ndarray  # (outputs, inputs) float32. The inputs of a paired layer are sector s, then sector s + 1
    batch_norm: np.ndarray  # (4, outputs) float32, in the order of BATCH_NORM_TENSORS

    def fold_batch_norm(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (outputs, inputs) weight and the (outputs,) bias of the equivalent affine layer."""
        gamma, beta, mean, variance = self.batch_norm
        scale = gamma / np.sqrt(variance + np.float32(BATCH_NORM_EPSILON))
        return self.weight * scale[:, None], beta - mean * scale


class PolarWeights(NamedTuple):
    """The float32 parameters of `train.networks.polar.PolarNet`."""

    layers: tuple[PolarLayer, ...]
    head_weight: np.ndarray  # (C, sectors, width): output sector t is the sum over s of [:, (s - t) % sectors] @ x[s]
    head_bias: np.ndarray  # (C,), where C is the descriptor dimension over the sector count
    offset_weight: np.ndarray | None  # (2, width): the radial and tangential weights, if the network predicts offsets

    def list_tensors(self) -> list[np.ndarray]:
        """Return all arrays, in the order of the fields."""
        tensors = [*(tensor for layer in self.layers for tensor in layer), self.head_weight, self.head_bias]
        return tensors if self.offset_weight is None else [*tensors, self.offset_weight]


def load_polar_weights(bundle: Bundle) -> PolarWeights | None:
    """Return the descriptor weights of `bundle`, or None if its descriptor is not a polar network.

    Raises:
        ModelError: The weights file is corrupt, or a weight is not finite.
    """
    config = bundle.config
    if config.sector_count != POLAR_SECTOR_COUNT or WEIGHTS_FILE not in bundle.file_hashes:
        return None
    try:
        tensors = _parse_descriptor_tensors(bundle.read_verified_file(WEIGHTS_FILE))
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{bundle.directory / WEIGHTS_FILE} is corrupt: {error!r}") from error
    weights = _take_polar_weights(tensors)
    if weights is None or tensors or not _has_polar_shapes(weights, len(config.pattern), config.descriptor_dim):
        return None
    if not all(np.isfinite(tensor).all() for tensor in weights.list_tensors()):
        raise ModelError(f"{bundle.directory / WEIGHTS_FILE} has descriptor weights that are NaN or infinite")
    return weights


def _parse_descriptor_tensors(content: bytes) -> dict[str, np.ndarray]:
    """Return the descriptor's floating-point tensors in a safetensors file, as float32 and without TENSOR_PREFIX."""
    data_start = HEADER_SIZE_BYTES + int.from_bytes(content[:HEADER_SIZE_BYTES], "little")
    tensors = {}
    for name, entry in json.loads(content[HEADER_SIZE_BYTES:data_start]).items():
        if name.startswith(TENSOR_PREFIX) and entry["dtype"] in TENSOR_DTYPES:
            start, end = entry["data_offsets"]
            values = np.frombuffer(content[data_start + start : data_start + end], TENSOR_DTYPES[entry["dtype"]])
            tensors[name.removeprefix(TENSOR_PREFIX)] = values.astype(np.float32).reshape(entry["shape"])
    return tensors


def _take_polar_weights(tensors: dict[str, np.ndarray]) -> PolarWeights | None:
    """Remove the tensors of a polar network from `tensors`, and return them. Return None if one is missing."""
    layers: list[PolarLayer] = []
    try:
        while (name := f"layers.{len(layers)}.dense.weight") in tensors:
            batch_norm = np.stack([tensors.pop(f"layers.{len(layers)}.norm.{each}") for each in BATCH_NORM_TENSORS])
            layers.append(PolarLayer(tensors.pop(name), batch_norm))
        head = [tensors.pop(name) for name in ("head.weight", "head.bias")]
    except KeyError:
        return None
    return PolarWeights(tuple(layers), head[0], head[1], tensors.pop("offset.weight", None))


def _has_polar_shapes(weights: PolarWeights, sample_count: int, descriptor_dim: int) -> bool:
    width = sample_count // POLAR_SECTOR_COUNT
    for index, layer in enumerate(weights.layers):
        input_count = 2 * width if index < PAIRED_LAYER_COUNT else width
        width = layer.batch_norm.shape[-1]
        if layer.weight.shape != (width, input_count):
            return False
    channel_count = descriptor_dim // POLAR_SECTOR_COUNT
    return (
        len(weights.layers) > 0
        and sample_count % POLAR_SECTOR_COUNT == descriptor_dim % POLAR_SECTOR_COUNT == 0
        and weights.head_weight.shape == (channel_count, POLAR_SECTOR_COUNT, width)
        and weights.head_bias.shape == (channel_count,)
        and (weights.offset_weight is None or weights.offset_weight.shape == (2, width))
    )
