// Features, and the file format that runtime/core/features.py defines.
#include "rfmatch/features.hpp"

#include <climits>

#include "npz.hpp"
#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {
namespace {

constexpr std::int64_t FORMAT_VERSION = 1;

// Returns `source` without its keypoints and its frame.
Features copy_metadata(const Features& source) {
    Features features;
    features.dimensions = source.dimensions;
    features.width = source.width;
    features.height = source.height;
    features.model = source.model;
    features.weights = source.weights;
    features.is_single_image = source.is_single_image;
    return features;
}

void append_keypoint(const Features& source, std::size_t index, Features& target) {
    const auto descriptor = source.descriptors.begin() + index * source.dimensions;
    target.descriptors.insert(target.descriptors.end(), descriptor, descriptor + source.dimensions);
    target.keypoints.push_back(source.keypoints[index]);
    target.scores.push_back(source.scores[index]);
    target.sizes.push_back(source.sizes[index]);
    target.angles.push_back(source.angles[index]);
}

int narrow_size(std::int64_t size) {
    if (size < 0 || size > INT_MAX) throw FormatError(join_text("a size is out of range: ", size));
    return static_cast<int>(size);
}

Features parse_features(const NpzReader& archive) {
    Features features;
    features.keypoints = archive.read_array<float, Point>("keypoints", {ANY_SIZE, 2});
    const auto count = static_cast<std::int64_t>(features.size());
    features.scores = archive.read_array<float>("scores", {count});
    features.descriptors = archive.read_array<float>("descriptors", {count, ANY_SIZE});
    features.dimensions = narrow_size(archive.get_shape("descriptors")[1]);
    features.sizes = archive.read_array<float>("sizes", {count});
    features.angles = archive.read_array<float>("angles", {count});
    const auto image_size = archive.read_array<std::int64_t>("image_size", {2});
    features.width = narrow_size(image_size[0]);
    features.height = narrow_size(image_size[1]);
    features.model = archive.read_string("model");
    features.weights = archive.read_string("weights");
    if (archive.has_array("frame")) {
        features.frame = archive.read_array<std::uint8_t>("frame", {ANY_SIZE, ANY_SIZE});
        features.frame_height = narrow_size(archive.get_shape("frame")[0]);
        features.frame_width = narrow_size(archive.get_shape("frame")[1]);
    }
    if (archive.has_array("is_single_image")) {
        features.is_single_image = archive.read_array<bool, std::uint8_t>("is_single_image", {})[0] != 0;
    }
    return features;
}

}  // namespace

Features Features::take(const std::vector<std::size_t>& indices) const {
    validate_features(*this);
    Features subset = copy_metadata(*this);
    subset.frame = frame;
    subset.frame_width = frame_width;
    subset.frame_height = frame_height;
    for (const std::size_t index : indices) {
        if (index >= size())
            throw InputError(join_text("index ", index, " is out of range for ", size(), " keypoints"));
        append_keypoint(*this, index, subset);
    }
    return subset;
}

Features Features::concatenate(const std::vector<Features>& feature_sets) {
    if (feature_sets.empty()) throw InputError("Features::concatenate requires at least one Features, got none");
    if (feature_sets.size() == 1) return feature_sets[0];
    Features joined = copy_metadata(feature_sets[0]);
    joined.is_single_image = false;
    for (const auto& features : feature_sets) {
        validate_features(features);
        validate_same_model(joined, features);
        for (std::size_t index = 0; index < features.size(); ++index) append_keypoint(features, index, joined);
    }
    return joined;
}

void Features::save(const std::filesystem::path& path, bool include_frame) const try {
    validate_features(*this);
    const auto count = static_cast<std::int64_t>(size());
    NpzWriter archive(path);
    archive.add_scalar("format", FORMAT_VERSION);
    archive.add_array<float>("keypoints", keypoints, {count, 2});
    archive.add_array<float>("scores", scores, {count});
    archive.add_array<float>("descriptors", descriptors, {count, dimensions});
    archive.add_array<float>("sizes", sizes, {count});
    archive.add_array<float>("angles", angles, {count});
    archive.add_array<std::int64_t>("image_size", Shape{width, height}, {2});
    archive.add_string("model", model);
    archive.add_string("weights", weights);
    if (include_frame && !frame.empty()) archive.add_array<std::uint8_t>("frame", frame, {frame_height, frame_width});
    if (!is_single_image) archive.add_scalar("is_single_image", false);
    archive.commit();
} catch (const std::system_error& error) {
    throw InputError("cannot write " + path.string() + ": " + error.code().message());
}

Features Features::load(const std::filesystem::path& path) try {
    const NpzReader archive(read_file(path));
    if (const auto version = archive.read_integer("format"); version != FORMAT_VERSION) {
        throw InputError(
            join_text(path.string(), ": 'format' is ", version, ", expected ", FORMAT_VERSION, "; upgrade rfmatch"));
    }
    return parse_features(archive);
} catch (const std::system_error& error) {
    throw InputError("cannot read " + path.string() + ": " + error.code().message());
} catch (const FormatError& error) {
    throw InputError(path.string() + " is corrupt or not a feature file: " + error.what());
}

}  // namespace rfmatch
