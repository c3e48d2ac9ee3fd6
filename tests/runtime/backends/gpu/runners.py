"""Network runners for machines on which TensorRT or the CUDA provider cannot run, and minimal GPU arrays."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from runtime.backends.gpu.runners.engine_builder import import_tensorrt
from runtime.backends.sessions import create_session
from tests.runtime.backends.gpu.emulator import Operation, view_memory

ACTIVATION_BYTES_PER_INPUT = 16


class EmulatedEngine:
    """Replaces a deserialized TensorRT engine on the emulator. Its `content` is its ONNX graph's path."""

    is_capturable = True
    operation_kind = "network"

    def __init__(self, driver, content):
        self.driver = driver
        self.session = create_session(Path(content.decode()), 1)
        self.input_names = [tensor.name for tensor in self.session.get_inputs()]
        self.output_names = [tensor.name for tensor in self.session.get_outputs()]
        self.num_io_tensors = len(self.input_names + self.output_names)

    def compute_outputs(self, inputs):
        return self.session.run(None, inputs)

    def get_tensor_name(self, index):
        return (self.input_names + self.output_names)[index]

    def get_tensor_mode(self, name):
        modes = import_tensorrt().TensorIOMode
        return modes.OUTPUT if name in self.output_names else modes.INPUT

    def create_runtime_config(self):
        config = SimpleNamespace()
        config.set_execution_context_allocation_strategy = lambda strategy: setattr(config, "strategy", strategy)
        return config

    def create_execution_context(self, config):
        trt = import_tensorrt()
        assert getattr(config, "strategy", config) == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if trt.__name__ == "tensorrt_rtx":
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            assert config.dynamic_shapes_kernel_specialization_strategy == strategies.EAGER
        return EmulatedContext(self)


class EmulatedContext:
    def __init__(self, engine):
        self.engine = engine
        self.shapes = {}
        self.addresses = {}
        self.memory_address = None

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        allocations = self.engine.driver.device_allocations.items()
        return any(0 <= address - start < size and (address - start) % 256 == 0 for start, size in list(allocations))

    def update_device_memory_size_for_shapes(self):
        return ACTIVATION_BYTES_PER_INPUT * sum(int(np.prod(self.shapes[name])) for name in self.engine.input_names)

    def set_device_memory(self, address, size):
        assert self.engine.driver.device_allocations[address] >= size >= self.update_device_memory_size_for_shapes()
        self.memory_address = address

    def is_stream_capturable(self, stream):
        return self.engine.is_capturable

    def execute_async_v3(self, stream):
        self.engine.driver.enqueue(stream, Operation(self.engine.operation_kind, self._run_network))
        return True

    def _run_network(self):
        assert self.memory_address in self.engine.driver.device_allocations
        inputs = {name: view_memory(self.addresses[name], self.shapes[name]) for name in self.engine.input_names}
        for name, output in zip(self.engine.output_names, self.engine.compute_outputs(inputs), strict=True):
            view_memory(self.addresses[name], output.shape)[:] = output


class TorchRunner:
    """Replaces `OnnxRunner` on a real GPU, with PyTorch."""

    def __init__(self, stream, bundle, graph_name, precision):
        from train.pretrained import load_network

        self.network = load_network(bundle.directory, graph_name).cuda()
        self.stream = stream
        self.precision = precision
        self.output_names = [
            tensor.name for tensor in create_session(bundle.get_graph_path(graph_name), 1).get_outputs()
        ]

    def bind(self, tensors):
        import torch

        arrays = {
            name: torch.as_tensor(InterfaceArray(tensor.address, tensor.shape), device="cuda")
            for name, tensor in tensors.items()
        }
        inputs = [array for name, array in arrays.items() if name not in self.output_names]

        @torch.no_grad()
        def run_network():
            stream = torch.cuda.ExternalStream(int(self.stream.handle))
            with torch.cuda.stream(stream), torch.autocast("cuda", enabled=self.precision == "fp16"):
                outputs = self.network(*inputs)
                outputs = outputs if isinstance(outputs, tuple) else [outputs]
                for name, output in zip(self.output_names, outputs, strict=True):
                    arrays[name].copy_(output)

        return run_network


class InterfaceArray:
    """A GPU array with nothing but `__cuda_array_interface__`."""

    def __init__(self, address, shape, dtype=np.float32, strides=None, owner=None, **extra_entries):
        self.owner = owner
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (int(address), False),
            "shape": tuple(shape),
            "typestr": np.dtype(dtype).str,
            "strides": strides,
            **extra_entries,
        }


class DlpackArray:
    """A GPU array with nothing but DLPack. NumPy exports `view`, whose address is that of device memory."""

    def __init__(self, view, owner):
        self.view = view
        self.owner = owner

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        return self.view.__dlpack__()


def copy_to_device(stream, array, protocol="interface"):
    """Return a GPU array with the values and the strides of `array`, which is contiguous or a view of such an array."""
    base = array if array.base is None else array.base
    tensor = stream.create_tensor(base.reshape(-1).view(np.uint8))
    offset = array.ctypes.data - base.ctypes.data
    if protocol == "interface":
        return InterfaceArray(tensor.address + offset, array.shape, array.dtype, array.strides, tensor)
    memory = view_memory(tensor.address, tensor.shape, np.uint8)
    return DlpackArray(np.ndarray(array.shape, array.dtype, memory, offset, array.strides), tensor)
