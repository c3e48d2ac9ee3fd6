// An ONNX graph with float32 outputs, on one of ONNX Runtime's providers.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "rfmatch/matcher.hpp"
#include "safetensors.hpp"

namespace rfmatch {

struct NetworkInput {
    std::string name;
    std::variant<const float*, const std::uint8_t*, const std::int64_t*> data;
    Shape shape;
};

// It is thread-safe. On a GPU each set of input shapes gets its own session, so the provider sees only fixed shapes.
class Network {
public:
    virtual ~Network() = default;

    // Returns the outputs in the graph's order. Throws BackendError.
    virtual std::vector<Tensor> run(const std::vector<NetworkInput>& inputs) const = 0;

    // Runs `inputs`, which are (N, P) float32, padded with zeros to `padded_row_count` rows. Returns N rows of each
    // output.
    std::vector<Tensor> run_padded(std::vector<NetworkInput> inputs, std::int64_t padded_row_count) const;
};

// Loads ONNX Runtime on first use. `options.engine_cache` is this graph's own directory.
// Throws BackendError if this build has no ONNX Runtime, or that lacks the provider.
std::unique_ptr<Network> create_network(const std::filesystem::path& graph_path, const Options& options);

// Returns `inputs` in the syntax of the TensorRT provider's profile options, such as "first:64x4096,second:64x4096".
std::string format_profile_shapes(const std::vector<NetworkInput>& inputs);

}  // namespace rfmatch
