"""The training device, and this process's rank among those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed, nn

from runtime.backends.sessions import get_cpu_count

MAX_DEFAULT_WORKER_COUNT = 8


@dataclass(frozen=True)
class DistributedContext:
    """The resources of one training process.

    Attributes:
        device: The device of the model.
        rank: The index of this process.
        worker_count: The number of processes that generate its batches. With 0, it generates them itself.
    """

    device: torch.device
    rank: int = 0
    worker_count: int = 0

    @property
    def is_main_process(self) -> bool:
        """Whether this process validates and writes the checkpoint and the log."""
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        """Return a context that computes in bfloat16 if the device supports it natively."""
        if self.device.type == "cuda":
            return torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported(False))
        return torch.autocast("cpu", torch.bfloat16, enabled=torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def wrap_ddp(self, module: nn.Module) -> nn.Module:
        """Return `module` in DistributedDataParallel under `torchrun`, and otherwise unchanged."""
        if not distributed.is_initialized():
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is True in any process. All processes must call this at the same step."""
        if not distributed.is_initialized():
            return flag
        count = torch.tensor(int(flag), device=self.device)
        distributed.all_reduce(count)
        return bool(count)


@contextmanager
def init_distributed(worker_count: int | None) -> Iterator[DistributedContext]:
    """Select the device and, under `torchrun`, join the process group.

    Args:
        worker_count: The number of batch workers. None selects up to 8 with a GPU, and 0 without one.

    Yields:
        The context of this process.
    """
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # each task has fixed shapes
    if worker_count is None:
        has_idle_cores = device.type == "cuda" and hasattr(os, "fork")
        worker_count = min(get_cpu_count() - 1, MAX_DEFAULT_WORKER_COUNT) if has_idle_cores else 0
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device, worker_count=worker_count)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, distributed.get_rank(), worker_count)
    finally:
        distributed.destroy_process_group()
