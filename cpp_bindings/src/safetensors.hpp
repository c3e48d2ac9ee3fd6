// The weights of a bundle.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "npz.hpp"

namespace rfmatch {

struct Tensor {
    Shape shape;
    std::vector<float> values;
};

// Returns the F16 and F32 tensors in the safetensors file `content` whose names start with `prefix`, without it.
// Throws FormatError or nlohmann::json::exception if it is corrupt.
std::map<std::string, Tensor> parse_safetensors(std::string_view content, const std::string& prefix);

}  // namespace rfmatch
