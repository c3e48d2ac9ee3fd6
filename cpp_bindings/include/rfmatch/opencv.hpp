// Conversions between OpenCV's types and rfmatch's. Only this header needs OpenCV, and only its core module.
#pragma once

#include <algorithm>
#include <cmath>
#include <opencv2/core.hpp>

#include "rfmatch/rfmatch.hpp"

namespace rfmatch {

// Returns a view that is valid as long as `image` is. Throws InputError unless its depth is CV_8U or CV_16U.
inline ImageView view(const cv::Mat& image) {
    if (image.empty()) throw InputError("the image is empty, which cv::imread returns for a file that it cannot read");
    if ((image.depth() != CV_8U && image.depth() != CV_16U) || image.dims != 2) {
        throw InputError("the image must be a 2D matrix of depth CV_8U or CV_16U; see cv::Mat::convertTo");
    }
    const auto stride = static_cast<std::ptrdiff_t>(image.step[0]);
    return {image.data, image.cols, image.rows, image.channels(), stride, image.depth() == CV_8U ? 8 : 16};
}

// Returns the keypoints with `size` = 31 x `features.sizes`, as in ORB, and `angle` in degrees.
inline std::vector<cv::KeyPoint> to_keypoints(const Features& features) {
    constexpr float diameter_px = 31;
    std::vector<cv::KeyPoint> keypoints;
    for (std::size_t index = 0; index < features.size(); ++index) {
        const double degrees = features.angles[index] * 180 / CV_PI;
        const auto angle = static_cast<float>(degrees - 360 * std::floor(degrees / 360));
        const auto [x, y] = features.keypoints[index];
        keypoints.emplace_back(x, y, diameter_px * features.sizes[index], angle, features.scores[index]);
    }
    return keypoints;
}

// Returns a CV_32F copy of the descriptors, one per row.
inline cv::Mat to_descriptors(const Features& features) {
    if (features.size() == 0) return {};
    return cv::Mat(features.descriptors, true).reshape(1, static_cast<int>(features.size()));
}

// Returns the matches with `queryIdx` in image 0, `trainIdx` in image 1, and the L2 distance of their descriptors.
inline std::vector<cv::DMatch> to_dmatches(const Matches& matches) {
    std::vector<cv::DMatch> dmatches;
    for (std::size_t index = 0; index < matches.size(); ++index) {
        const auto [query_index, train_index] = matches.indices[index];
        const float distance = std::sqrt(std::max(2 - 2 * matches.scores[index], 0.f));
        dmatches.emplace_back(static_cast<int>(query_index), static_cast<int>(train_index), 0, distance);
    }
    return dmatches;
}

}  // namespace rfmatch
