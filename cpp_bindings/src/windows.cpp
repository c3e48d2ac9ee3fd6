#include "windows.hpp"

#include <cmath>

#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {

SearchWindow create_guess_window(const Features& features0, const Features& features1, const MatchOptions& options) {
    const auto& radii = options.radius;
    const std::size_t count = features0.size();
    if (radii.empty()) {
        if (!options.guess.empty()) throw InputError("guess requires radius, but radius is empty");
        return {};
    }
    if (radii.size() != 1 && radii.size() != count) {
        throw InputError(
            join_text("radius has ", radii.size(), " values, expected 1 or one for each of the ", count, " keypoints"));
    }
    for (const float radius : radii) validate_positive(radius, "radius");
    if (!options.guess.empty() && options.guess.size() != count) {
        throw InputError(join_text("guess has ", options.guess.size(), " points, expected one for each of the ", count,
                                   " keypoints"));
    }

    SearchWindow window{options.guess.empty() ? features0.keypoints : options.guess, {}};
    for (std::size_t index = 0; index < count; ++index) {
        Point& center = window.centers[index];
        if (std::isinf(center.x) || std::isinf(center.y)) throw InputError("guess must be finite or NaN, got infinity");
        if (std::isnan(center.x) || std::isnan(center.y)) {
            center = {(features1.width - 1) / 2.f, (features1.height - 1) / 2.f};
            window.half_sizes.push_back({features1.width / 2.f, features1.height / 2.f});
        } else {
            const float radius = radii[radii.size() == 1 ? 0 : index];
            window.half_sizes.push_back({radius, radius});
        }
    }
    return window;
}

SearchWindow create_stereo_window(const Features& left, std::optional<float> max_disparity, float tolerance) {
    validate_positive(tolerance, "tolerance");
    if (max_disparity) validate_positive(*max_disparity, "max_disparity");
    const float half_disparity = max_disparity.value_or(left.width) / 2;
    SearchWindow window{left.keypoints, std::vector(left.size(), Point{half_disparity + tolerance, tolerance})};
    for (Point& center : window.centers) center.x -= half_disparity;
    return window;
}

}  // namespace rfmatch
