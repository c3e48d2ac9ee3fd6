"""Runs a polar descriptor network in a single kernel, with no inference library."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from runtime.backends.gpu.cuda.launch import LaunchConfig, get_constant, get_dtype
from runtime.backends.gpu.cuda.memory import DeviceTensor, round_up
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.polar_weights import PAIRED_LAYER_COUNT, PolarWeights

OFFSET_CHANNEL_COUNT = 2


def fits_polar_kernel(weights: PolarWeights) -> bool:
    """Return whether every layer of `weights` fits the kernel's shared memory."""
    return all(max(weight.shape) <= get_constant("MAX_POLAR_WIDTH") for weight, _ in _create_convolutions(weights))


class PolarRunner:
    """A `NetworkRunner` that computes in FP32, for `weights` that `fits_polar_kernel` accepts."""

    def __init__(self, stream: Stream, weights: PolarWeights) -> None:
        self._stream = stream
        self.output_names = ["descriptors"] if weights.offset_weight is None else ["descriptors", "offsets"]
        convolutions = _create_convolutions(weights)
        layers = np.empty(len(convolutions), get_dtype("PolarLayer"))
        parameters: list[np.ndarray] = []
        for layer, (weight, bias) in zip(layers, convolutions, strict=True):
            output_size, span, input_size = weight.shape
            padding = round_up(output_size, get_constant("WARP_SIZE")) - output_size
            layer["input_size"] = input_size
            layer["output_size"] = output_size + padding
            layer["span"] = span
            layer["weight_offset"] = sum(map(len, parameters))
            parameters.append(np.pad(weight.T, ((0, 0), (0, 0), (0, padding))).ravel())
            layer["bias_offset"] = sum(map(len, parameters))
            parameters.append(np.pad(bias, (0, padding)))
        self._layers = stream.create_tensor(layers)
        self._parameters = stream.create_tensor(np.concatenate(parameters, dtype=np.float32))

    def bind(self, tensors: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        patch_count, descriptor_dim = tensors["descriptors"].shape
        return partial(
            self._stream.launch,
            "run_polar_network",
            LaunchConfig.warp_per_item(patch_count, "POLAR_WARPS_PER_BLOCK"),
            patches=tensors["patches"],
            patch_count=patch_count,
            layers=self._layers,
            layer_count=len(self._layers),
            parameters=self._parameters,
            descriptor_dim=descriptor_dim,
            descriptors=tensors["descriptors"],
            offsets=tensors.get("offsets"),
        )


def _create_convolutions(weights: PolarWeights) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each layer as a circular convolution over the sectors: its (outputs, span, inputs) weight and its bias."""
    convolutions = []
    for index, layer in enumerate(weights.layers):
        weight, bias = layer.fold_batch_norm()
        span = 2 if index < PAIRED_LAYER_COUNT else 1
        convolutions.append((weight.reshape(len(weight), span, -1), bias))
    head_weight = np.pad(weights.head_weight, ((0, OFFSET_CHANNEL_COUNT), (0, 0), (0, 0)))
    if weights.offset_weight is not None:
        head_weight[-OFFSET_CHANNEL_COUNT:, 0] = weights.offset_weight
    return [*convolutions, (head_weight, np.pad(weights.head_bias, (0, OFFSET_CHANNEL_COUNT)))]
