// The types on which the generated core.hpp builds. runtime/backends/cpu/abi.py defines their layout.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rfmatch::core {

// A view of a C-contiguous array.
template <typename Element, int Rank>
struct Array {
    Element* data;
    std::int64_t shape[Rank];

    operator Array<const Element, Rank>() const {
        Array<const Element, Rank> view{data, {}};
        for (int axis = 0; axis < Rank; ++axis) view.shape[axis] = shape[axis];
        return view;
    }
};

struct Target {
    const char* name;
    const char* required_flags;  // separated by spaces
};

// Returns the index in TARGETS of $RFMATCH_CPU_TARGET, or by default of the fastest target that this processor runs.
// Throws BackendError if it cannot run the one that the variable names.
std::size_t get_target_index();

}  // namespace rfmatch::core
