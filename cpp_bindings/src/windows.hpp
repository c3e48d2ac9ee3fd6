// Search windows, from the arguments of Matcher::match and Matcher::match_stereo, as in runtime/pipeline/windows.py.
#pragma once

#include "rfmatch/matcher.hpp"

namespace rfmatch {

// The rectangle of image 1 in which each keypoint of image 0 may match. Both are empty for an unrestricted search.
struct SearchWindow {
    std::vector<Point> centers;
    std::vector<Point> half_sizes;
};

// Both throw InputError.
SearchWindow create_guess_window(const Features& features0, const Features& features1, const MatchOptions& options);
SearchWindow create_stereo_window(const Features& left, std::optional<float> max_disparity, float tolerance);

}  // namespace rfmatch
