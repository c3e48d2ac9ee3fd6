"""Runs a network as a TensorRT engine."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from runtime.backends.gpu.cuda.driver import get_device
from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream, is_capturing
from runtime.backends.gpu.runners.engine_builder import (
    Profile,
    get_logger,
    get_optimization_profile,
    import_tensorrt,
    is_tensorrt_rtx,
    make_tensorrt_error,
)
from runtime.backends.gpu.runners.engine_cache import EngineCache
from runtime.backends.gpu.runners.engine_check import check_runner
from runtime.bundle import Bundle
from runtime.core.options import MatcherOptions
from runtime.errors import BackendError, InputError


class ContextMemory:
    """The activation memory that the execution contexts of one stream share, since they never run at the same time."""

    def __init__(self) -> None:
        self._buffer: DeviceTensor | None = None

    def reserve(self, byte_count: int) -> DeviceTensor:
        """Return the shared buffer, which grows to `byte_count`. A context keeps the buffer that it was given."""
        if self._buffer is None or self._buffer.nbytes < byte_count:
            self._buffer = allocate_tensor(byte_count, np.uint8)
        return self._buffer


class TensorRtRunner:
    """A `NetworkRunner` for the serialized engine `content`, which was built for `profile`.

    Raises:
        BackendError: TensorRT rejects the engine.
    """

    def __init__(self, stream: Stream, memory: ContextMemory, profile: Profile, content: bytes) -> None:
        trt = import_tensorrt()
        self._stream = stream
        self._memory = memory
        self._profile = profile
        try:
            self._runtime = trt.Runtime(get_logger())  # it must outlive the engine
        except TypeError as error:  # the bindings raise this when the library returns no runtime
            raise make_tensorrt_error("create a runtime") from error
        self._engine = self._runtime.deserialize_cuda_engine(content)
        if self._engine is None:
            raise make_tensorrt_error("load the engine")
        self._rtx_config = _create_rtx_config(self._engine) if is_tensorrt_rtx() else None
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        self.output_names = [name for name in names if self._engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]

    def bind(self, tensors: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        self._validate_shapes(tensors)
        trt = import_tensorrt()
        # Each binding has its own context, because a CUDA graph captures a context's state.
        context = self._engine.create_execution_context(
            self._rtx_config or trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if context is None:
            raise make_tensorrt_error("create an execution context")
        for name, tensor in tensors.items():
            has_shape = name in self.output_names or context.set_input_shape(name, tensor.shape)
            if not has_shape or not context.set_tensor_address(name, tensor.address):
                raise make_tensorrt_error(f"bind the tensor {name}")
        activations = self._memory.reserve(context.update_device_memory_size_for_shapes())
        context.set_device_memory(activations.address, activations.nbytes)
        return _BoundContext(self, self._stream, context, activations).run_network

    def _validate_shapes(self, tensors: Mapping[str, DeviceTensor]) -> None:
        for name, (min_shape, _, max_shape) in self._profile.items():
            shape = tensors[name].shape
            if not all(low <= side <= high for low, side, high in zip(min_shape, shape, max_shape, strict=True)):
                raise InputError(
                    f"the engine accepts sides of {min_shape[-1]} to {max_shape[-1]} pixels, "
                    f"got {shape[-1]}x{shape[-2]}: set max_side accordingly"
                )


class _BoundContext:
    """An execution context, which keeps its engine and its activation memory alive."""

    def __init__(self, runner: TensorRtRunner, stream: Stream, context: Any, activations: DeviceTensor) -> None:
        self._context = context
        self._stream = stream
        self._dependencies = (runner, activations)
        self._is_capturable: bool | None = None  # TensorRT-RTX knows it after the first run

    def run_network(self) -> None:
        context = self._context
        stream_handle = int(self._stream.handle)
        if self._is_capturable is False and is_capturing(self._stream):
            raise BackendError("TensorRT-RTX reports that the engine is not stream-capturable")
        if not context.execute_async_v3(stream_handle):
            raise make_tensorrt_error("run the engine")
        if self._is_capturable is None:
            rtx_context = context if is_tensorrt_rtx() else None
            self._is_capturable = rtx_context is None or bool(rtx_context.is_stream_capturable(stream_handle))


def create_tensorrt_runner(
    stream: Stream, memory: ContextMemory, bundle: Bundle, graph_name: str, precision: str, options: MatcherOptions
) -> TensorRtRunner:
    """Return the runner of a graph's cached engine. A new engine is checked against the CPU before it is cached.

    Raises:
        BackendError: TensorRT cannot be imported, or the engine cannot be built, checked or loaded.
    """
    device = get_device()
    profile = get_optimization_profile(bundle, graph_name, options.max_side)

    def check_engine(content: bytes) -> None:
        runner = TensorRtRunner(stream, ContextMemory(), profile, content)
        check_runner(stream, runner, bundle, graph_name, precision, profile)

    cache = EngineCache(device.name, device.compute_capability, options.build)
    load_engine = partial(TensorRtRunner, stream, memory, profile)
    return cache.load_or_build(bundle, graph_name, precision, profile, load_engine, check_engine)


def _create_rtx_config(rtx_engine: Any) -> Any:
    rtx = import_tensorrt()
    rtx_config = rtx_engine.create_runtime_config()
    rtx_config.set_execution_context_allocation_strategy(rtx.ExecutionContextAllocationStrategy.USER_MANAGED)
    # The default, LAZY, runs fallback kernels at first, and a capture would keep them forever.
    rtx_config.dynamic_shapes_kernel_specialization_strategy = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
    return rtx_config
