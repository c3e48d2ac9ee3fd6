"""The threads that share the work of one compiled stage."""

import weakref

import numpy as np

from runtime.backends.cpu.loader import Core


class ThreadPool:
    """Owns the worker threads of `kernels/thread_pool.py`, which start on first use and block while idle.

    Attributes:
        handle: The struct that entry points take. It is valid as long as this object is alive.
        thread_count: The number of threads that can run tasks at once, including the caller's.
    """

    def __init__(self, core: Core, thread_count: int) -> None:
        kernels = core.thread_pool
        self.thread_count = min(thread_count, kernels.MAX_THREAD_COUNT)
        self.handle = kernels.ThreadPool(np.zeros(kernels.STATE_SIZE, np.int64), self.thread_count)
        # Not at interpreter exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, kernels.stop_workers, self.handle).atexit = False
