// Matcher validates its arguments, then calls the pipeline.
#include "rfmatch/matcher.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "pipeline.hpp"
#include "templates.hpp"
#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {
namespace {

Features extract_image(const Pipeline& pipeline, ImageView image, std::optional<ImageView> mask,
                       const Options& options) {
    return pipeline.extract(preprocess_image(pipeline.pool.get_handle(), image, mask, options), options.max_keypoints,
                            options.spread);
}

void validate_per_keypoint(const std::vector<float>& values, std::size_t count, const std::string& argument_name) {
    if (!values.empty() && values.size() != count) {
        throw InputError(join_text(argument_name, " has ", values.size(), " values, expected one for each of the ",
                                   count, " keypoints"));
    }
    for (const float value : values) {
        if (!std::isfinite(value)) throw InputError(join_text(argument_name, " must be finite, got ", value));
    }
}

}  // namespace

Matcher::Matcher(const std::filesystem::path& bundle, const Options& options)
    : pipeline_(std::make_shared<Pipeline>(bundle, options)) {}

Features Matcher::extract(ImageView image) const {
    return extract_image(*pipeline_, image, std::nullopt, pipeline_->options);
}

Features Matcher::extract(ImageView image, ImageView mask) const {
    return extract_image(*pipeline_, image, mask, pipeline_->options);
}

Features Matcher::describe(ImageView image, const std::vector<Point>& keypoints, const std::vector<float>& sizes,
                           const std::vector<float>& angles) const {
    Frame frame = preprocess_image(pipeline_->pool.get_handle(), image, std::nullopt, pipeline_->options);
    if (keypoints.size() > MAX_KEYPOINTS) {
        throw InputError(
            join_text("the number of keypoints must be at most ", MAX_KEYPOINTS, ", got ", keypoints.size()));
    }
    for (const auto [x, y] : keypoints) {
        if (!(x >= -0.5 && x <= image.width - 0.5 && y >= -0.5 && y <= image.height - 0.5)) {
            throw InputError(
                join_text("the keypoint (", x, ", ", y, ") is outside the ", image.width, "x", image.height, " image"));
        }
    }
    validate_per_keypoint(sizes, keypoints.size(), "sizes");
    validate_per_keypoint(angles, keypoints.size(), "angles");
    return pipeline_->describe(std::move(frame), keypoints, sizes, angles);
}

Matches Matcher::match(const Features& features0, const Features& features1, const MatchOptions& options) const {
    return pipeline_->match(features0, features1, create_guess_window(features0, features1, options), options.refine);
}

Matches Matcher::match(ImageView image0, ImageView image1, const MatchOptions& options) const {
    Features features0 = extract(image0);
    Features features1 = extract(image1);
    Matches matches = match(features0, features1, options);
    if (!options.radius.empty()) return matches;
    if (const auto search_options = get_search_options(*pipeline_, features0, features1, matches.size())) {
        features1 = extract_image(*pipeline_, image1, std::nullopt, *search_options);
    } else if (const auto reverse_options = get_search_options(*pipeline_, features1, features0, matches.size())) {
        features0 = extract_image(*pipeline_, image0, std::nullopt, *reverse_options);
    } else {
        return matches;
    }
    Matches retried = match(features0, features1, options);
    return retried.size() > matches.size() ? retried : matches;
}

Matches Matcher::match_stereo(const Features& left, const Features& right, std::optional<float> max_disparity,
                              float tolerance) const {
    return pipeline_->match(left, right, create_stereo_window(left, max_disparity, tolerance), true);
}

Matches Matcher::match_stereo(ImageView left, ImageView right, std::optional<float> max_disparity,
                              float tolerance) const {
    return match_stereo(extract(left), extract(right), max_disparity, tolerance);
}

void Matcher::warmup(int width, int height) const {
    validate_image_size(width, height, "the size to warm up");
    std::vector<std::uint8_t> noise(static_cast<std::size_t>(width) * height);
    std::generate(noise.begin(), noise.end(), std::minstd_rand());
    const Features features = extract({noise.data(), width, height});
    std::generate(noise.begin(), noise.end(), std::minstd_rand(2));
    match(features, extract({noise.data(), width, height}));  // unrelated images run every optional stage
}

const std::string& Matcher::precision() const { return pipeline_->options.precision; }

}  // namespace rfmatch
