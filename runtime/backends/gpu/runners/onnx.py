"""Runs a network on ONNX Runtime's CUDA provider."""

from collections.abc import Callable, Mapping

import numpy as np

from runtime.backends.gpu.cuda.memory import DeviceTensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.errors import MissingPackageError
from runtime.backends.sessions import create_session_options, import_onnxruntime
from runtime.bundle import Bundle
from runtime.errors import BackendError

PROVIDER = "CUDAExecutionProvider"


class OnnxRunner:
    """A `NetworkRunner` with I/O binding.

    Raises:
        BackendError: ONNX Runtime or its CUDA provider cannot be loaded.
    """

    def __init__(self, stream: Stream, bundle: Bundle, graph_name: str, precision: str) -> None:
        purpose = f"the {graph_name} of {bundle.name} on the cuda backend"
        onnxruntime = import_onnxruntime(purpose)
        if PROVIDER not in onnxruntime.get_available_providers():
            raise MissingPackageError(
                f"{purpose} needs ONNX Runtime's CUDA provider: pip uninstall onnxruntime, "
                'then pip install "onnxruntime-gpu[cuda,cudnn]"'
            )
        if hasattr(onnxruntime, "preload_dlls"):  # from 1.21; it finds the CUDA and cuDNN that pip installed
            onnxruntime.preload_dlls()
        provider_options = {
            "user_compute_stream": str(int(stream.handle)),
            "use_tf32": str(int(precision == "fp16")),  # without it, FP16 convolutions use no tensor cores either
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        graph_path = bundle.get_graph_path(graph_name, precision)
        self._session = onnxruntime.InferenceSession(
            graph_path, create_session_options(1), [(PROVIDER, provider_options)]
        )
        if PROVIDER not in self._session.get_providers():  # it falls back to the CPU, and only logs that
            raise BackendError(
                "ONNX Runtime could not load its CUDA provider: install the CUDA and cuDNN that it names"
            )
        self._session.disable_fallback()
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._stream = stream  # the session uses its handle
        self.output_names = [output.name for output in self._session.get_outputs()]

    def bind(self, tensors: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        binding = self._session.io_binding()
        for name, tensor in tensors.items():
            bind_tensor = binding.bind_output if name in self.output_names else binding.bind_input
            bind_tensor(name, "cuda", 0, np.float32, tensor.shape, tensor.address)

        def run_network() -> None:
            try:
                self._session.run_with_iobinding(binding, self._run_options)
            except RuntimeError as error:
                raise BackendError(f"ONNX Runtime failed: {' '.join(str(error).split())}") from error

        return run_network
