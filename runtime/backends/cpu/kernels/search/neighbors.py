"""The result of a search, the merge of two results, and the one-to-one assignment."""

from numpy import float32, int32

from runtime.backends.cpu.compiler import (
    MutableArray,
    allocate,
    entry_point,
    kernel,
    struct,
)
from runtime.core.constants import NO_SIMILARITY


@struct
class Neighbors:
    """The nearest candidate of each query."""

    indices: MutableArray(int32, "N")  # -1 if the query has no candidate
    similarity: MutableArray(float32, "N")  # its cosine, or NO_SIMILARITY
    second_similarity: MutableArray(float32, "N")  # the highest cosine of any other candidate, or NO_SIMILARITY


@kernel
def allocate_neighbors(arena, count):
    """Return uninitialized `Neighbors` for `count` queries from `arena`."""
    return Neighbors(allocate(arena, int32, count), allocate(arena, float32, count), allocate(arena, float32, count))


@entry_point
def merge_neighbors(current: Neighbors, update: Neighbors) -> None:
    """Combine the search of another variant of the same queries into `current`: each pair has its higher cosine."""
    for row in range(min(len(current.indices), len(update.indices))):
        if current.indices[row] == update.indices[row]:
            other_similarity = float32(NO_SIMILARITY)
        else:
            other_similarity = min(current.similarity[row], update.similarity[row])
        second_similarity = max(current.second_similarity[row], update.second_similarity[row])
        current.second_similarity[row] = max(second_similarity, other_similarity)
        if update.similarity[row] > current.similarity[row]:
            current.indices[row] = update.indices[row]
            current.similarity[row] = update.similarity[row]


@kernel
def enforce_one_to_one(neighbors, rows, best_rows):
    """Set `best_rows[c]` to the most similar of the queries `rows` that chose candidate c, or -1.

    Of equally similar queries, the first in `rows` wins.
    """
    best_rows.fill(-1)
    for row in rows:
        candidate = neighbors.indices[row]
        if candidate >= 0:
            best_row = best_rows[candidate]
            if best_row < 0 or neighbors.similarity[row] > neighbors.similarity[best_row]:
                best_rows[candidate] = row
