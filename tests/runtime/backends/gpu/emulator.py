"""An emulated CUDA driver. Device memory is host memory, and kernels run through emulator.cpp.

Work stays queued until its stream is synchronized or awaited, so that a missing dependency gives a wrong result.
"""

import ctypes
import itertools
import os
import re
import subprocess
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from cuda import bindings
from cuda.bindings import driver as real_driver

from runtime.backends.gpu.cuda import launch
from runtime.backends.gpu.cuda.compiler import read_kernel_source

Status = real_driver.CUresult
CONTEXT_FREE_PREFIXES = ("cuInit", "cuDevice", "cuDriver", "cuCtx")
NODE_TYPES = {"upload": "MEMCPY", "download": "MEMCPY", "copy": "MEMCPY", "memset": "MEMSET", "callback": "HOST"}
NODE_INDEX_BITS = 16
COMPILER_FLAGS = (
    *("-std=c++17", "-O2", "-g1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"),
    "-fcf-protection=none" if os.uname().machine == "x86_64" else "-mbranch-protection=none",  # fibers switch stacks
)

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
libc.malloc.argtypes = [ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]


def list_kernel_names():
    return re.findall(r"^\w*KERNEL (\w+)", read_kernel_source(), re.MULTILINE)


def create_layout_assertions(c_type):
    """Yield C++ assertions that a struct has the layout that `launch` computes for it."""
    if issubclass(c_type, ctypes.Structure):
        name = c_type.__name__
        yield f"static_assert(sizeof({name}) == {ctypes.sizeof(c_type)});\n"
        for field in launch.get_struct_fields(name):
            yield f"static_assert(offsetof({name}, {field.name}) == {getattr(c_type, field.name).offset});\n"


def compile_library(directory):
    """Compile the kernels for the CPU, with AddressSanitizer if this process has loaded it."""
    source = read_kernel_source()
    lines = [f"EXPORT_KERNEL({name})\n" for name in list_kernel_names()]
    for name in re.findall(r"^struct (\w+) {", re.sub(r"^namespace .*?^}  //", "", source, flags=re.M | re.S), re.M):
        lines += create_layout_assertions(launch.get_c_type(name))
    (directory / "kernels.h").write_text(source + "".join(lines))
    sanitizer = ["-fsanitize=address", "--param=asan-stack=0"] if "asan" in os.environ.get("LD_PRELOAD", "") else []
    library_path = directory / "kernels.so"
    source_path = Path(__file__).with_suffix(".cpp")
    subprocess.run(["g++", *COMPILER_FLAGS, *sanitizer, f"-I{directory}", source_path, "-o", library_path], check=True)
    return ctypes.CDLL(str(library_path))


def view_memory(address, shape, dtype=np.float32):
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * byte_count).from_address(int(address)), dtype).reshape(shape)


class Operation(NamedTuple):
    kind: str
    run: Callable[[], object]
    byte_count: int = 0


class EmulatedDriver:
    """Replaces the module `cuda.bindings.driver`. Types, constants and the parsing of arguments are the real ones."""

    def __init__(self, library):
        self.calls = Counter()  # by function name
        self.operations = Counter()  # completed ones by kind, and their bytes under "KIND bytes"
        self.device_allocations = {}  # sizes by address
        self.pinned_allocations = {}
        self.awaited_streams = []
        self.injected_statuses = {}  # the status that the next call of a function returns
        self.driver_version = 1000 * int(bindings.__version__.split(".")[0])
        self._library = library
        self._queues = defaultdict(deque)
        self._captures = {}  # the operations so far, by stream
        self._objects = {}  # kernel names, graphs and recorded events, by handle
        self._handles = itertools.count(100)
        self._thread_state = threading.local()
        self._lock = threading.RLock()

    def __getattr__(self, name):
        real_attribute = getattr(real_driver, name)
        if not name.startswith("cu"):
            return real_attribute

        def call_function(*arguments):
            if not self.calls[name] and not Path("/dev/nvidiactl").exists():
                with pytest.raises(RuntimeError):  # there is no driver; a wrong argument raises TypeError first
                    real_attribute(*arguments)
            self.calls[name] += 1
            if name in self.injected_statuses:
                if name == "cuStreamEndCapture":
                    del self._captures[int(arguments[0])]
                return self.injected_statuses.pop(name), None
            if not name.startswith(CONTEXT_FREE_PREFIXES) and not getattr(self._thread_state, "context_depth", 0):
                return Status.CUDA_ERROR_INVALID_CONTEXT, None
            with self._lock:
                results = getattr(EmulatedDriver, f"_{name}", lambda *_: None)(self, *arguments)
            return Status.CUDA_SUCCESS, *(results if isinstance(results, tuple) else [results])

        return call_function

    def enqueue(self, stream, operation):
        self._captures.get(int(stream), self._queues[int(stream)]).append(operation)

    def _run_queue(self, stream, is_complete=lambda: False):
        queue = self._queues[int(stream)]
        while queue and not is_complete():
            operation = queue.popleft()
            self.operations.update({operation.kind: 1, f"{operation.kind} bytes": operation.byte_count})
            operation.run()

    def _create_handle(self, value=None):
        handle = next(self._handles)
        self._objects[handle] = value
        return handle

    def _is_pinned(self, address):
        return any(start <= address < start + size for start, size in list(self.pinned_allocations.items()))

    def _free_memory(self, allocations, address):
        for stream in list(self._queues):
            self._run_queue(stream)
        del allocations[address]
        libc.free(address)

    def _get_node(self, node):
        graph, index = divmod(int(node), 1 << NODE_INDEX_BITS)
        return self._objects[graph][index]

    def _cuDeviceGet(self, ordinal):
        return real_driver.CUdevice(0)

    def _cuDeviceGetName(self, length, device):
        return b"Emulator".ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return 8 if attribute.name.endswith("MAJOR") else 7

    def _cuDriverGetVersion(self):
        return self.driver_version

    def _cuDevicePrimaryCtxRetain(self, device):
        return real_driver.CUcontext(1)

    def _cuCtxPushCurrent(self, context):
        self._thread_state.context_depth = getattr(self._thread_state, "context_depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread_state.context_depth -= 1

    def _cuModuleLoadData(self, cubin):
        return real_driver.CUmodule(1)

    def _cuModuleGetFunction(self, module, name):
        return real_driver.CUfunction(self._create_handle(name.decode()))

    def _cuMemAlloc(self, size):
        address = libc.malloc(size)
        ctypes.memset(address, 0xFF, size)  # NaN as floats, and negative as counts
        self.device_allocations[address] = size
        return real_driver.CUdeviceptr(address)

    def _cuMemHostAlloc(self, size, flags):
        address = libc.malloc(size)
        self.pinned_allocations[address] = size
        return address

    def _cuMemFree(self, address):
        self._free_memory(self.device_allocations, address)

    def _cuMemFreeHost(self, address):
        self._free_memory(self.pinned_allocations, address)

    def _cuPointerGetAttribute(self, attribute, address):
        return 0

    def _cuStreamCreate(self, flags):
        return real_driver.CUstream(self._create_handle())

    def _cuStreamSynchronize(self, stream):
        assert int(stream) not in self._captures, "a stream cannot be synchronized during its capture"
        self._run_queue(stream)

    def _cuEventCreate(self, flags):
        return real_driver.CUevent(self._create_handle())

    def _cuEventRecord(self, event, stream):
        completion = threading.Event()
        self._objects[int(event)] = (int(stream), completion)
        self.enqueue(stream, Operation("event", completion.set))

    def _cuStreamWaitEvent(self, stream, event, flags):
        recorded_stream, completion = self._objects[int(event)]
        self.awaited_streams.append(recorded_stream)
        self.enqueue(stream, Operation("wait", lambda: self._run_queue(recorded_stream, completion.is_set)))

    def _cuEventElapsedTime(self, start, end):
        return float("nan")

    def _cuMemcpyHtoDAsync(self, destination, source, size, stream):
        if not self._is_pinned(source):
            source = ctypes.string_at(source, size)
        self.enqueue(stream, Operation("upload", lambda: ctypes.memmove(destination, source, size), size))

    def _cuMemcpyDtoHAsync(self, destination, source, size, stream):
        self.enqueue(stream, Operation("download", lambda: ctypes.memmove(destination, source, size), size))

    def _cuMemcpyDtoDAsync(self, destination, source, size, stream):
        self.enqueue(stream, Operation("copy", lambda: ctypes.memmove(destination, source, size), size))

    def _cuMemsetD8Async(self, destination, value, size, stream):
        self.enqueue(stream, Operation("memset", lambda: ctypes.memset(destination, value, size), size))

    def _cuLaunchKernel(self, function, *rest):
        *dimensions, _shared_bytes, stream, pointers_address, _extra = rest
        thread_count = np.prod(dimensions[3:])
        assert min(dimensions) >= 1 and max(dimensions[1:3]) <= 65535
        assert thread_count <= 1024 and thread_count % 32 == 0
        name = self._objects[int(function)]
        get_sizes = getattr(self._library, f"get_parameter_sizes_{name}")
        get_sizes.restype = ctypes.POINTER(ctypes.c_int)
        sizes = list(itertools.takewhile(bool, get_sizes()))
        assert sizes == [ctypes.sizeof(parameter.c_type) for parameter in launch.get_signature(name)]
        addresses = view_memory(pointers_address, len(sizes), np.uint64).tolist()
        values = [ctypes.create_string_buffer(content) for content in map(ctypes.string_at, addresses, sizes)]
        launch_kernel = getattr(self._library, f"launch_{name}")
        launch_kernel.restype = ctypes.c_bool

        def run_kernel():
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            assert launch_kernel((ctypes.c_uint * 6)(*dimensions), pointers), f"{name} has a divergent warp operation"

        self.enqueue(stream, Operation("kernel", run_kernel))

    def _cuStreamBeginCapture(self, stream, mode):
        self._captures[int(stream)] = []

    def _cuStreamIsCapturing(self, stream):
        return real_driver.CUstreamCaptureStatus(int(int(stream) in self._captures))

    def _cuStreamEndCapture(self, stream):
        return real_driver.CUgraph(self._create_handle(self._captures.pop(int(stream))))

    def _cuGraphGetNodes(self, graph, max_count):
        node_count = len(self._objects[int(graph)])
        handles = [int(graph) << NODE_INDEX_BITS | index for index in range(min(max_count, node_count))]
        return list(map(real_driver.CUgraphNode, handles)), node_count

    def _cuGraphNodeGetType(self, node):
        type_name = NODE_TYPES.get(self._get_node(node).kind, "KERNEL")
        return getattr(real_driver.CUgraphNodeType, f"CU_GRAPH_NODE_TYPE_{type_name}")

    def _cuGraphMemcpyNodeGetParams(self, node):
        parameters = real_driver.CUDA_MEMCPY3D()
        memory_type = "HOST" if self._get_node(node).kind == "upload" else "DEVICE"
        parameters.srcMemoryType = getattr(real_driver.CUmemorytype, f"CU_MEMORYTYPE_{memory_type}")
        return parameters

    def _cuGraphInstantiate(self, graph, flags):
        return real_driver.CUgraphExec(int(graph))

    def _cuGraphLaunch(self, graph, stream):
        self._queues[int(stream)] += self._objects[int(graph)]
