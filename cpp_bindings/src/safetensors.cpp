#include "safetensors.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

namespace rfmatch {
namespace {

float convert_half(std::uint16_t bits) {
    const int exponent = bits >> 10 & 0x1F;
    const int fraction = bits & 0x3FF;
    float magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 0x400, exponent - 25);
    if (exponent == 0x1F) magnitude = fraction == 0 ? INFINITY : NAN;
    return bits & 0x8000 ? -magnitude : magnitude;
}

}  // namespace

std::map<std::string, Tensor> parse_safetensors(std::string_view content, const std::string& prefix) {
    const auto header_text = slice_bytes(content, sizeof(std::uint64_t), read_value<std::uint64_t>(content, 0));
    const auto data = content.substr(sizeof(std::uint64_t) + header_text.size());
    const auto header = nlohmann::json::parse(header_text);
    std::map<std::string, Tensor> tensors;
    for (const auto& [name, entry] : header.items()) {
        if (name.rfind(prefix, 0) != 0) continue;
        const bool is_half = entry.at("dtype") == "F16";
        if (!is_half && entry.at("dtype") != "F32") continue;
        const std::uint64_t begin = entry.at("data_offsets").at(0);
        const std::uint64_t end = entry.at("data_offsets").at(1);
        const auto bytes = slice_bytes(data, begin, end - begin);

        Tensor tensor{entry.at("shape").get<Shape>(), {}};
        for (std::size_t offset = 0; offset < bytes.size(); offset += is_half ? 2 : 4) {
            tensor.values.push_back(is_half ? convert_half(read_value<std::uint16_t>(bytes, offset))
                                            : read_value<float>(bytes, offset));
        }
        double element_count = 1;
        for (const auto size : tensor.shape) element_count *= std::max<std::int64_t>(size, 0);
        if (element_count != tensor.values.size()) throw FormatError("the size of " + name + " differs from its shape");
        tensors.emplace(name.substr(prefix.size()), std::move(tensor));
    }
    return tensors;
}

}  // namespace rfmatch
