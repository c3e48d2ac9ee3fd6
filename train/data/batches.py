"""The batches of a schedule, prefetched by worker processes."""

import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runtime.core.interrupts import STOP_SIGNALS
from runtime.errors import Error
from train.data.seeded_source import SeededSource

Sampler = Callable[[int], Sequence[np.ndarray]]  # the index of a batch -> its arrays
SamplerFactory = Callable[[SeededSource], Sampler]


class _BatchKey(NamedTuple):
    step: int
    worker_index: int
    batch_index: int  # the number of batches that this worker has drawn from this step's sampler


class BatchLoader(Dataset):
    """Distributes steps over the workers in rotation. Each worker has its own seed, so no view is generated twice.

    Args:
        factories: The sampler factory of each step of the schedule.
        source: The data and the seed.
        worker_count: The number of worker processes. With 0, the calling process generates the batches.
    """

    def __init__(self, factories: Sequence[SamplerFactory], source: SeededSource, worker_count: int) -> None:
        self._factories = factories
        self._source = source
        self._worker_count = worker_count
        self._samplers: dict[tuple[SamplerFactory, int], Sampler] = {}

    def iterate_batches(self, first_step: int, steps: Iterable[int]) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Generate batches in order.

        Args:
            first_step: The number of steps that an earlier process completed.
            steps: Increasing step indices from `first_step` on. It is consumed a few batches ahead.

        Yields:
            Each step index with its batch.

        Raises:
            InputError: an image is unreadable, or the data cannot fill a batch.
        """
        options: dict[str, Any] = {}
        if self._worker_count:  # samplers are closures, which only fork can pass to a worker
            options = {"multiprocessing_context": "fork", "worker_init_fn": _ignore_stop_signals}
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=self._generate_keys(first_step, steps),
            num_workers=self._worker_count,
            pin_memory=torch.cuda.is_available(),
            **options,
        )
        for result in loader:
            if isinstance(result, Error):
                raise result
            yield result

    def __getitem__(self, key: _BatchKey) -> tuple[int, Sequence[np.ndarray]] | Error:
        factory = self._factories[key.step]
        if (factory, key.worker_index) not in self._samplers:
            source = replace(self._source, seed_sequence=(*self._source.seed_sequence, key.worker_index))
            self._samplers[factory, key.worker_index] = factory(source)
        try:
            return key.step, self._samplers[factory, key.worker_index](key.batch_index)
        except Error as error:  # DataLoader would put the worker's traceback into the message
            return error

    def _generate_keys(self, first_step: int, steps: Iterable[int]) -> Iterator[_BatchKey]:
        stream_count = max(self._worker_count, 1)
        batch_counts = Counter((self._factories[step], step % stream_count) for step in range(first_step))
        for position, step in enumerate(steps, first_step):
            worker_index = position % stream_count
            yield _BatchKey(step, worker_index, batch_counts[self._factories[step], worker_index])
            batch_counts[self._factories[step], worker_index] += 1


def _ignore_stop_signals(worker_index: int) -> None:
    """Survive a signal to the process group, so that the training process can finish its step and save."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
