// The weights of a polar descriptor network, as in runtime/backends/polar_weights.py.
#pragma once

#include "bundle.hpp"

namespace rfmatch {

struct PolarWeights {
    std::vector<std::int64_t> widths;  // of each layer, per sector
    bool has_offsets;
    std::vector<float> parameters;  // in the order of the kernel `pack_network`
};

// Returns nothing if the descriptor of `bundle` is not a polar network. Throws ModelError if its weights are corrupt.
std::optional<PolarWeights> load_polar_weights(const Bundle& bundle);

}  // namespace rfmatch
