// The content of a keyframe index, and the file format that runtime/core/index_file.py defines.
#pragma once

#include <memory>

#include "npz.hpp"
#include "rfmatch/keyframe_index.hpp"

namespace rfmatch {

struct Vocabulary {
    std::vector<std::int8_t> centroids;  // (CENTROID_COUNT, D)
    float centroid_scale;
    std::vector<std::int8_t> projection;  // (RESIDUAL_BIT_COUNT, D)
};

struct Keyframe {
    Key key;
    int width;
    int height;
    std::vector<std::uint8_t> records;  // (N, record size), one row per keypoint
};

struct IndexContent {
    std::string model;
    std::string feature_id;
    std::int64_t dimension;
    Vocabulary vocabulary;
    std::vector<std::shared_ptr<const Keyframe>> keyframes;  // shared, so that a query matches them without a lock
    std::vector<std::uint8_t> global_descriptors;            // (keyframes, GLOBAL_DESCRIPTOR_SIZE)
};

// Returns the vocabulary in `archive` for descriptors of `dimension` elements. Throws FormatError.
Vocabulary read_vocabulary(const NpzReader& archive, std::int64_t dimension);

// Both throw InputError.
IndexContent read_index(const std::filesystem::path& path);
void write_index(const std::filesystem::path& path, const IndexContent& content);

}  // namespace rfmatch
