"""Kernels that use each feature of the compiler. test_compiler.py compiles them in a copy of the package."""

from numpy import bool_, float32, float64, int8, int32, int64, uint8

from runtime.backends.cpu.compiler import Arena, Array, MutableArray, allocate, entry_point, kernel, reinterpret, struct
from runtime.backends.cpu.kernels.thread_pool import ThreadPool, parallel_for

ROW_SIZE = 3


@struct
class Scaling:
    is_negated: bool_
    factor: float32


@struct
class Table:
    offset: int8
    scaling: Scaling
    values: Array(float32, "N", ROW_SIZE)
    weights: Array(float64, "N")


@entry_point
def sum_table(table: Table) -> float64:
    total = 0.0
    for row in range(len(table.values)):
        for column in range(ROW_SIZE):
            total += table.values[row, column] * table.weights[row]
    total = total * table.scaling.factor + table.offset
    return -total if table.scaling.is_negated else total


@entry_point
def read_element(values: Array(int32, None), index: int64) -> int32:
    return values[index]


@entry_point
def allocate_twice(workspace: MutableArray(uint8, None), count: int64) -> int64:
    arena = Arena(workspace, 0)
    allocate(arena, float32, count)
    allocate(arena, int64, (count, 2))
    return arena.size


@entry_point
def read_as_int32(values: Array(uint8, None), count: int64) -> int32:
    return reinterpret(values, int32, count)[0]


@kernel
def _record_task(task_index, thread_index, run_counts, thread_indices):
    run_counts[task_index] += 1
    thread_indices[task_index] = thread_index


@entry_point
def record_tasks(pool: ThreadPool, run_counts: MutableArray(int32, "N"), thread_indices: MutableArray(int32, "N")):
    parallel_for(pool, _record_task, len(run_counts), (run_counts, thread_indices))
