// The input of one extraction, and the mapping between its two pixel grids, as in runtime/core/frame.py.
#pragma once

#include "core.hpp"
#include "rfmatch/matcher.hpp"

namespace rfmatch {

struct Size {
    int width;
    int height;
};

// An image after its conversion to 8-bit gray and its downscaling.
struct Frame {
    Size image_size;
    Size size;  // of `gray` and `mask`
    std::vector<std::uint8_t> gray;
    std::vector<std::uint8_t> mask;  // 1 where a keypoint may lie, else 0. Empty for all

    core::Array<const std::uint8_t, 2> get_gray() const { return {gray.data(), {size.height, size.width}}; }
    core::Array<const bool, 2> get_mask() const {
        return {reinterpret_cast<const bool*>(mask.data()), {mask.empty() ? 0 : size.height, size.width}};
    }

    // Returns the image pixels per frame pixel along the long side.
    float get_downscale_factor() const;
};

// Validates and converts the arguments of Matcher::extract, with the `max_side` and `input_range` of `options`.
// Throws InputError.
Frame preprocess_image(const core::thread_pool::ThreadPool& pool, ImageView image, std::optional<ImageView> mask,
                       const Options& options);

// Returns the size with the aspect ratio of `size` and a long side of at most `max_side`, unless that is 0.
Size compute_downscaled_size(Size size, int max_side);

// Maps `points` between two sizes of one image. Pixel centers have integer coordinates.
void rescale_points(std::vector<Point>& points, Size source_size, Size target_size);

}  // namespace rfmatch
