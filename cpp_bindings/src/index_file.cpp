#include "index_file.hpp"

#include <climits>
#include <nlohmann/json.hpp>
#include <set>

#include "core.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::retrieval;

constexpr std::int64_t FORMAT_VERSION = 1;

std::vector<Key> parse_keys(std::string_view text) {
    std::vector<Key> keys;
    for (const auto& key : nlohmann::json::parse(text)) {
        keys.push_back(key.is_string() ? Key(key.get<std::string>()) : Key(key.get<std::int64_t>()));
    }
    if (std::set(keys.begin(), keys.end()).size() != keys.size()) throw FormatError("'keys' has duplicates");
    return keys;
}

IndexContent parse_index(const NpzReader& archive) {
    IndexContent content;
    content.model = archive.read_string("model");
    content.feature_id = archive.read_string("weights");
    archive.get_data("centroids", get_dtype<std::int8_t>(), {kernels::CENTROID_COUNT, ANY_SIZE});
    content.dimension = archive.get_shape("centroids")[1];
    content.vocabulary = read_vocabulary(archive, content.dimension);

    const auto keys = parse_keys(archive.get_data("keys", get_dtype<std::uint8_t>(), {ANY_SIZE}));
    const auto keyframe_count = static_cast<std::int64_t>(keys.size());
    const auto image_sizes = archive.read_array<std::int64_t>("image_sizes", {keyframe_count, 2});
    const auto keypoint_counts = archive.read_array<std::int64_t>("keypoint_counts", {keyframe_count});
    content.global_descriptors =
        archive.read_array<std::uint8_t>("global_descriptors", {keyframe_count, kernels::GLOBAL_DESCRIPTOR_SIZE});
    for (const auto side : image_sizes) {
        if (side < 1 || side > INT_MAX) throw FormatError(join_text("'image_sizes' has the side ", side));
    }

    const std::int64_t record_size = core::compression::get_record_size(content.dimension);
    auto records = archive.get_data("records", get_dtype<std::uint8_t>(), {ANY_SIZE, record_size});
    for (std::int64_t row = 0; row < keyframe_count; ++row) {
        const auto keypoint_count = static_cast<std::uint64_t>(keypoint_counts[row]);
        if (keypoint_count > records.size() / record_size) throw FormatError("'records' has too few rows");
        const auto bytes = records.substr(0, keypoint_count * record_size);
        records.remove_prefix(bytes.size());
        const auto width = static_cast<int>(image_sizes[2 * row]);
        const auto height = static_cast<int>(image_sizes[2 * row + 1]);
        content.keyframes.push_back(
            std::make_shared<Keyframe>(Keyframe{keys[row], width, height, {bytes.begin(), bytes.end()}}));
    }
    if (!records.empty()) throw FormatError("'records' has more rows than 'keypoint_counts' sums to");
    return content;
}

}  // namespace

Vocabulary read_vocabulary(const NpzReader& archive, std::int64_t dimension) {
    return {archive.read_array<std::int8_t>("centroids", {kernels::CENTROID_COUNT, dimension}),
            archive.read_array<float>("centroid_scale", {})[0],
            archive.read_array<std::int8_t>("projection", {kernels::RESIDUAL_BIT_COUNT, dimension})};
}

IndexContent read_index(const std::filesystem::path& path) try {
    const NpzReader archive(read_file(path));
    if (const auto version = archive.read_integer("index_format"); version != FORMAT_VERSION) {
        throw InputError(join_text(path.string(), ": 'index_format' is ", version, ", expected ", FORMAT_VERSION,
                                   "; upgrade rfmatch"));
    }
    return parse_index(archive);
} catch (const std::system_error& error) {
    throw InputError("cannot read " + path.string() + ": " + error.code().message());
} catch (const FormatError& error) {
    throw InputError(path.string() + " is corrupt or not a keyframe index: " + error.what());
} catch (const nlohmann::json::exception& error) {
    throw InputError(path.string() + " is corrupt or not a keyframe index: " + error.what());
}

void write_index(const std::filesystem::path& path, const IndexContent& content) try {
    const std::int64_t record_size = core::compression::get_record_size(content.dimension);
    auto keys = nlohmann::json::array();
    std::vector<std::int64_t> image_sizes;
    std::vector<std::int64_t> keypoint_counts;
    std::vector<std::string_view> records;
    std::int64_t record_count = 0;
    for (const auto& keyframe : content.keyframes) {
        std::visit([&](const auto& key) { keys.push_back(key); }, keyframe->key);
        image_sizes.insert(image_sizes.end(), {keyframe->width, keyframe->height});
        record_count += keypoint_counts.emplace_back(keyframe->records.size() / record_size);
        records.push_back(as_bytes(keyframe->records));
    }
    const auto keys_text = keys.dump();
    const auto keyframe_count = static_cast<std::int64_t>(content.keyframes.size());

    NpzWriter archive(path);
    archive.add_scalar("index_format", FORMAT_VERSION);
    archive.add_string("model", content.model);
    archive.add_string("weights", content.feature_id);
    archive.add_data("keys", get_dtype<std::uint8_t>(), {static_cast<std::int64_t>(keys_text.size())}, {keys_text});
    archive.add_array<std::int64_t>("image_sizes", image_sizes, {keyframe_count, 2});
    archive.add_array<std::int64_t>("keypoint_counts", keypoint_counts, {keyframe_count});
    archive.add_array<std::uint8_t>("global_descriptors", content.global_descriptors,
                                    {keyframe_count, kernels::GLOBAL_DESCRIPTOR_SIZE});
    const auto& vocabulary = content.vocabulary;
    archive.add_array<std::int8_t>("centroids", vocabulary.centroids, {kernels::CENTROID_COUNT, content.dimension});
    archive.add_scalar("centroid_scale", vocabulary.centroid_scale);
    archive.add_array<std::int8_t>("projection", vocabulary.projection,
                                   {kernels::RESIDUAL_BIT_COUNT, content.dimension});
    archive.add_data("records", get_dtype<std::uint8_t>(), {record_count, record_size}, records);
    archive.commit();
} catch (const std::system_error& error) {
    throw InputError("cannot write " + path.string() + ": " + error.code().message());
} catch (const nlohmann::json::exception& error) {
    throw InputError("cannot write " + path.string() + ": a key is not valid UTF-8: " + error.what());
}

}  // namespace rfmatch
