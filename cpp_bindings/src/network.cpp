#include "network.hpp"

#include <algorithm>

#include "text.hpp"

namespace rfmatch {

std::vector<Tensor> Network::run_padded(std::vector<NetworkInput> inputs, std::int64_t padded_row_count) const {
    const std::int64_t row_count = inputs[0].shape[0];
    if (row_count == padded_row_count) return run(inputs);
    std::vector<std::vector<float>> padded_inputs;
    for (auto& input : inputs) {
        const float* rows = std::get<const float*>(input.data);
        auto& padded = padded_inputs.emplace_back(padded_row_count * input.shape[1]);
        std::copy_n(rows, row_count * input.shape[1], padded.begin());
        input.data = padded.data();
        input.shape[0] = padded_row_count;
    }
    auto outputs = run(inputs);
    for (auto& [shape, values] : outputs) {
        values.resize(values.size() / padded_row_count * row_count);
        shape.at(0) = row_count;
    }
    return outputs;
}

std::string format_profile_shapes(const std::vector<NetworkInput>& inputs) {
    std::string text;
    for (const auto& input : inputs) {
        text += (text.empty() ? "" : ",") + input.name;
        for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
            text += join_text(axis == 0 ? ":" : "x", input.shape[axis]);
        }
    }
    return text;
}

#ifndef RFMATCH_ONNXRUNTIME_PATH
std::unique_ptr<Network> create_network(const std::filesystem::path& graph_path, const Options&) {
    throw BackendError(graph_path.string() +
                       " needs ONNX Runtime, but rfmatch was built without it; "
                       "'fast' and 'accurate' run without it, in int8 on the CPU");
}
#endif

}  // namespace rfmatch
