// The results of extraction and matching.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace rfmatch {

// In pixels of the caller's image, where the center of the top-left pixel is (0, 0).
struct Point {
    float x;
    float y;
};

// The keypoints of one image, by descending score, with their descriptors.
struct Features {
    std::vector<Point> keypoints;
    std::vector<float> scores;
    std::vector<float> descriptors;  // row-major, size() x dimensions; each row has unit length
    std::vector<float> sizes;        // image pixels per pixel of the model's sampling pattern
    std::vector<float> angles;       // the rotation of the pattern, in radians from x towards y
    int dimensions = 0;
    int width = 0;  // of the image
    int height = 0;
    std::string model;    // the name of the model that extracted them
    std::string weights;  // the identifier of its extractor. Features with equal identifiers can be matched

    // The downscaled gray image, for refinement and verification. Features match without it.
    std::vector<std::uint8_t> frame;
    int frame_width = 0;
    int frame_height = 0;

    bool is_single_image = true;  // false if the keypoints come from several images, as a map's points do

    std::size_t size() const { return keypoints.size(); }

    // Returns the keypoints at `indices`, in that order. Throws InputError if an index is out of range.
    Features take(const std::vector<std::size_t>& indices) const;

    // Joins `feature_sets` in order, as the points of a map. The result has no frame.
    // Throws InputError if there are none, and ModelError if they come from different models.
    static Features concatenate(const std::vector<Features>& feature_sets);

    // Atomically writes a .npz file that Python's Features.load reads. With `include_frame` it contains the whole
    // image, masked regions included. Throws InputError if `path` cannot be written.
    void save(const std::filesystem::path& path, bool include_frame = false) const;

    // Reads a file that either language saved. Throws InputError if it is unreadable, corrupt or of a later format.
    static Features load(const std::filesystem::path& path);
};

// One-to-one matches, in the order of the keypoints of image 0.
struct Matches {
    std::vector<Point> points0;
    std::vector<Point> points1;
    std::vector<std::array<std::int64_t, 2>> indices;  // into the keypoints of image 0 and of image 1
    std::vector<float> scores;
    float roll = 0;  // the rotation from image 0 to image 1, in degrees, to the nearest sector

    std::size_t size() const { return indices.size(); }
};

}  // namespace rfmatch
