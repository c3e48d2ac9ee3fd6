"""The descriptor stage: patches through the descriptor network, a batch at a time."""

from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.backends.gpu.pyramid import Pyramid
from runtime.backends.gpu.runners.base import BATCH_SIZES, NetworkRunner
from runtime.backends.gpu.sampling import PatchSampler
from runtime.backends.gpu.selection import DeviceKeypoints


class DescriptorStage:
    """Describes keypoints into the (K, D) tensor `descriptors`.

    Attributes:
        offsets: The network's (K, 2) offsets, or None if it predicts none.
    """

    def __init__(self, stream: Stream, runner: NetworkRunner, sample_count: int, descriptors: DeviceTensor) -> None:
        self._stream = stream
        self._capacity = len(descriptors)
        self._outputs = {"descriptors": descriptors}
        if "offsets" in runner.output_names:
            self._outputs["offsets"] = allocate_tensor((self._capacity, 2))
        self.offsets = self._outputs.get("offsets")

        batch_size = min(self._capacity, BATCH_SIZES["descriptor"])
        self._patches = allocate_tensor((batch_size, sample_count))
        self._batch_outputs = self._outputs
        if batch_size < self._capacity:  # a runner's addresses are fixed, so each batch is copied to its rows
            self._batch_outputs = {
                name: allocate_tensor((batch_size, output.shape[1])) for name, output in self._outputs.items()
            }
        self._run_network = runner.bind({"patches": self._patches, **self._batch_outputs})

    def describe_keypoints(self, sampler: PatchSampler, pyramid: Pyramid, keypoints: DeviceKeypoints) -> None:
        """Enqueue the sampling and the network for all K rows."""
        batch_size = len(self._patches)
        for start in range(0, self._capacity, batch_size):
            sampler.sample_patches(pyramid, keypoints, start, self._patches)
            self._run_network()
            if batch_size < self._capacity:
                for name, output in self._outputs.items():
                    self._stream.copy(output.slice_rows(start, batch_size), self._batch_outputs[name])
