"""The interface of a network on the GPU."""

from collections.abc import Callable, Mapping
from typing import Protocol

from runtime.backends.gpu.cuda.memory import DeviceTensor

NETWORK_NAMES = ("detector", "descriptor", "verifier")
BATCH_SIZES = {"descriptor": 1024, "verifier": 256}  # the maximum number of rows in one run


class NetworkRunner(Protocol):
    """Runs one of a bundle's graphs on the stream with which it was created."""

    output_names: list[str]

    def bind(self, tensors: Mapping[str, DeviceTensor]) -> Callable[[], None]:
        """Return a function that enqueues one run on these float32 inputs and outputs, which the caller keeps alive.

        After one run has completed, the function may be captured in a CUDA graph.

        Raises:
            InputError: the network does not accept the shapes of `tensors`.
            BackendError: the binding failed.
        """
