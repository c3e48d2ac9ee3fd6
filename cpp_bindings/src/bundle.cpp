#include "bundle.hpp"

#include <openssl/sha.h>

#include <iomanip>
#include <nlohmann/json.hpp>

#include "bytes.hpp"
#include "files.hpp"
#include "host.hpp"
#include "matching_defaults.hpp"
#include "rfmatch/errors.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

using Json = nlohmann::json;

constexpr int FORMAT_VERSION = 2;
constexpr std::size_t GRAPH_ID_LENGTH = 16;
constexpr const char* MANIFEST_FILE = "manifest.json";

std::string read_bundle_file(const std::filesystem::path& path) try {
    return read_file(path);
} catch (const std::system_error& error) {
    throw ModelError("cannot read " + path.string() + ": " + error.code().message());
}

std::string compute_sha256(const std::string& content) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest);
    std::ostringstream text;
    for (const int byte : digest) text << std::hex << std::setw(2) << std::setfill('0') << byte;
    return text.str();
}

// Format 1 has no "matching" object. Its bundles use guided matching if they have a graph named "guide".
void migrate_format_1(Json& stored) {
    stored["format"] = 2;
    stored["matching"] = Json::parse(DEFAULT_MATCHING_JSON);
    stored["matching"]["use_guided_matching"] = stored.at("graphs").contains("guide");
}

HeadConfig parse_head(const Json& stored) {
    HeadConfig head;
    const std::string kind = stored.at("kind");
    if (kind == "SoftmaxNms") {
        head.kind = HeadConfig::Kind::softmax_nms;
        stored.at("scales").get_to(head.scales);
        head.window_size = stored.at("window");
        head.inverse_temperature = stored.at("sharpness");
        head.layer_inverse_temperature = stored.at("layer_sharpness");
    } else if (kind == "Votes") {
        head.kind = HeadConfig::Kind::votes;
        head.stride = stored.at("stride");
        head.origin = stored.at("origin");
    } else if (kind != "Corners") {
        throw FormatError("unknown head kind '" + kind + "'");
    }
    return head;
}

SelectionConfig parse_selection(const Json& stored) {
    return {stored.at("threshold"), stored.at("window"), stored.at("border"), stored.at("gains")};
}

SamplingPattern parse_pattern(const Json& stored) {
    SamplingPattern pattern{stored.at("samples"), stored.at("max_scale"), {}, {}};
    if (pattern.samples.empty() || pattern.samples.size() % 3 != 0) throw FormatError("'samples' must have 3P values");
    if (!stored.at("knee").is_null()) pattern.log_offset = stored.at("knee").get<float>();
    if (!stored.at("noise_floor").is_null()) pattern.variance_epsilon = stored.at("noise_floor").get<float>();
    return pattern;
}

}  // namespace

Bundle::Bundle(const std::filesystem::path& bundle_directory) : directory(std::filesystem::absolute(bundle_directory)) {
    const auto path = directory / MANIFEST_FILE;
    try {
        auto stored = Json::parse(read_bundle_file(path));
        if (stored.at("format") == 1) migrate_format_1(stored);
        if (stored.at("format") != FORMAT_VERSION) {
            throw ModelError(join_text(path.string(), ": 'format' is ", stored.at("format"), ", expected at most ",
                                       FORMAT_VERSION, "; upgrade rfmatch"));
        }
        stored.at("name").get_to(name);
        stored.at("weights").get_to(feature_id);
        stored.at("graphs").get_to(graphs_);
        stored.at("files").get_to(file_hashes_);

        const auto& config = stored.at("recipe");
        head = parse_head(config.at("head"));
        selection = parse_selection(config.at("selection"));
        pattern = parse_pattern(config.at("pattern"));
        if (!config.at("verifier_pattern").is_null()) verifier_pattern = parse_pattern(config.at("verifier_pattern"));
        descriptor_dim = config.at("dimensions");
        sector_count = config.at("sectors");
        if (descriptor_dim < 1 || sector_count < 1) throw FormatError("'dimensions' and 'sectors' must be positive");

        matching.visit_fields([&](const char* key, auto& field) {
            const Json& value = stored.at("matching").at(key);
            if constexpr (std::is_arithmetic_v<std::decay_t<decltype(field)>>) {
                value.get_to(field);
            } else {
                field = as_array(value.get_to(matching_arrays_[key]));
            }
        });
        if (!core::matching_config::is_valid_config(matching))
            throw FormatError("a size in 'matching' is out of range");
    } catch (const Json::exception& error) {
        throw ModelError(path.string() + " is corrupt: " + error.what());
    } catch (const FormatError& error) {
        throw ModelError(path.string() + " is corrupt: " + error.what());
    }
}

std::filesystem::path Bundle::get_graph_path(const std::string& graph_name, const std::string& precision) const try {
    const auto& file_names = graphs_.at(graph_name).at(precision);
    for (const auto& file_name : file_names) read_verified_file(file_name);
    return directory / file_names.at(0);
} catch (const std::out_of_range&) {
    throw ModelError(directory.string() + " has no '" + graph_name + "' graph in " + precision);
}

std::string Bundle::compute_graph_id(const std::string& graph_name, const std::string& precision) const {
    std::string hashes;
    for (const auto& file_name : graphs_.at(graph_name).at(precision)) hashes += file_hashes_.at(file_name);
    return compute_sha256(hashes).substr(0, GRAPH_ID_LENGTH);
}

std::string Bundle::read_verified_file(const std::string& file_name) const {
    const auto path = directory / file_name;
    auto content = read_bundle_file(path);
    if (!has_file(file_name) || compute_sha256(content) != file_hashes_.at(file_name)) {
        throw ModelError(path.string() + " is corrupt: its SHA-256 differs from the one in " + MANIFEST_FILE);
    }
    return content;
}

}  // namespace rfmatch
