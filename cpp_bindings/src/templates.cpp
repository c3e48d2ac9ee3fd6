#include "templates.hpp"

#include <algorithm>
#include <cmath>

#include "validation.hpp"

namespace rfmatch {
namespace {

constexpr double MIN_AREA_RATIO = 2;          // of the larger image to the smaller one
constexpr double MIN_MATCHED_FRACTION = 0.4;  // of the smaller image's keypoints
constexpr long MAX_SEARCH_SIDE = 8192;

}  // namespace

std::optional<Options> get_search_options(const Pipeline& pipeline, const Features& crop, const Features& image,
                                          std::size_t match_count) {
    const double area_ratio = static_cast<double>(image.width * image.height) / (crop.width * crop.height);
    if (area_ratio < MIN_AREA_RATIO || match_count >= MIN_MATCHED_FRACTION * crop.size()) return std::nullopt;
    Options options = pipeline.options;
    options.spread = true;
    options.max_keypoints =
        std::clamp<long>(std::lrint(crop.size() * area_ratio), options.max_keypoints, MAX_KEYPOINTS);
    // A detector network keeps max_side, which bounds its memory.
    if (options.max_side != 0 && !pipeline.bundle.has_graph("detector")) {
        const int crop_side = std::max(crop.width, crop.height);
        const double crop_scale = static_cast<double>(std::min(crop_side, options.max_side)) / crop_side;
        const long side = std::min(std::lrint(std::max(image.width, image.height) * crop_scale), MAX_SEARCH_SIDE);
        options.max_side = std::max<long>(side, options.max_side);
    }
    return options;
}

}  // namespace rfmatch
