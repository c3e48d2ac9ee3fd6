"""Random numbers and examples that depend only on the seed and the step, so that a resumed run repeats exactly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.random import Generator

from runtime.errors import InputError
from train.data.dataset import TrainingData

Example = TypeVar("Example")


@dataclass(frozen=True, eq=False)
class SeededSource:
    """Training data with the entropy of one process.

    Attributes:
        data: The images.
        seed_sequence: The run's seed, the process's rank and, in a sampler, the worker's index.
    """

    data: TrainingData
    seed_sequence: tuple[int, ...]

    def create_rng(self, stream_name: str, index: int) -> Generator:
        """Return the generator for item `index` of a stream. The bytes of `stream_name` are part of its seed."""
        return np.random.default_rng([*self.seed_sequence, *stream_name.encode(), index])


class SlidingWindowCache(Generic[Example]):
    """A window over a sequence of examples, each of which is generated once and used in several batches.

    Args:
        generate_example: Returns the example at an index.
        window_size: The number of examples in the window, which bounds the cache's size.
    """

    def __init__(self, generate_example: Callable[[int], Example], window_size: int) -> None:
        self._generate_example = generate_example
        self._window_size = window_size
        self._examples: dict[int, Example] = {}

    def iterate_shuffled(self, rng: Generator, start: int) -> Iterator[Example]:
        """Move the window, and iterate over it in random order. The caller stops when its batch is full.

        Args:
            rng: The source of the order.
            start: The index of the window's first example.

        Yields:
            The examples.

        Raises:
            InputError: the caller needs more than the window holds.
        """
        window = range(start, start + self._window_size)
        self._examples = {index: example for index, example in self._examples.items() if index in window}
        for index in (start + rng.permutation(self._window_size)).tolist():
            if index not in self._examples:
                self._examples[index] = self._generate_example(index)
            yield self._examples[index]
        raise InputError(
            f"{self._window_size} view pairs do not fill one batch: "
            "the training images have too little texture, or the batch size is too large"
        )
