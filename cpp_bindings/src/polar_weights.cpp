#include "polar_weights.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "rfmatch/errors.hpp"
#include "safetensors.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

using core::dense::POLAR_SECTOR_COUNT;

constexpr const char* WEIGHTS_FILE = "weights.safetensors";
constexpr std::size_t PAIRED_LAYER_COUNT = 2;  // the first layers read each sector together with the next one

std::map<std::string, Tensor> read_descriptor_tensors(const Bundle& bundle) try {
    return parse_safetensors(bundle.read_verified_file(WEIGHTS_FILE), "descriptor.");
} catch (const FormatError& error) {
    throw ModelError((bundle.directory / WEIGHTS_FILE).string() + " is corrupt: " + error.what());
} catch (const nlohmann::json::exception& error) {
    throw ModelError((bundle.directory / WEIGHTS_FILE).string() + " is corrupt: " + error.what());
}

}  // namespace

std::optional<PolarWeights> load_polar_weights(const Bundle& bundle) {
    const bool has_sectors = bundle.sector_count == POLAR_SECTOR_COUNT &&
                             bundle.pattern.size() % POLAR_SECTOR_COUNT == 0 &&
                             bundle.descriptor_dim % POLAR_SECTOR_COUNT == 0;
    if (!has_sectors || !bundle.has_file(WEIGHTS_FILE)) return std::nullopt;
    auto tensors = read_descriptor_tensors(bundle);
    PolarWeights weights{{}, tensors.count("offset.weight") > 0, {}};
    bool is_polar = true;
    const auto take_tensor = [&](const std::string& name, const Shape& shape) {
        const auto node = tensors.extract(name);
        is_polar = is_polar && node && node.mapped().shape == shape;
        if (!is_polar) return;
        weights.parameters.insert(weights.parameters.end(), node.mapped().values.begin(), node.mapped().values.end());
    };

    std::int64_t width = bundle.pattern.size() / POLAR_SECTOR_COUNT;
    for (std::size_t index = 0; tensors.count(join_text("layers.", index, ".norm.bias")); ++index) {
        const auto prefix = join_text("layers.", index, ".");
        const std::int64_t input_count = index < PAIRED_LAYER_COUNT ? 2 * width : width;
        width = weights.widths.emplace_back(tensors.at(prefix + "norm.bias").values.size());
        take_tensor(prefix + "dense.weight", {width, input_count});
        for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
            take_tensor(prefix + "norm." + name, {width});
        }
    }
    const std::int64_t channel_count = bundle.descriptor_dim / POLAR_SECTOR_COUNT;
    take_tensor("head.weight", {channel_count, POLAR_SECTOR_COUNT, width});
    take_tensor("head.bias", {channel_count});
    if (weights.has_offsets) take_tensor("offset.weight", {2, width});
    if (!is_polar || weights.widths.empty() || !tensors.empty()) return std::nullopt;

    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!std::all_of(weights.parameters.begin(), weights.parameters.end(), is_finite)) {
        throw ModelError((bundle.directory / WEIGHTS_FILE).string() +
                         " has descriptor weights that are NaN or infinite");
    }
    return weights;
}

}  // namespace rfmatch
