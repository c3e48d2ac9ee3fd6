#include "validation.hpp"

#include <algorithm>
#include <cmath>

#include "host.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

constexpr std::int64_t MAX_PIXELS = 100'000'000;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_DEFAULT_THREADS = 4;
constexpr int MIN_MAX_SIDE = 16;

}  // namespace

void validate_range(int value, int minimum, int maximum, const std::string& argument_name) {
    if (value < minimum || value > maximum) {
        throw InputError(join_text(argument_name, " must be from ", minimum, " to ", maximum, ", got ", value));
    }
}

Options resolve_options(Options options) {
    validate_range(options.max_keypoints, 1, MAX_KEYPOINTS, "max_keypoints");
    validate_range(options.threads, 0, MAX_THREADS, "threads");
    if (options.max_side != 0 && options.max_side < MIN_MAX_SIDE) {
        throw InputError(join_text("max_side must be 0 or at least ", MIN_MAX_SIDE, ", got ", options.max_side));
    }
    if (options.ratio) validate_positive(*options.ratio, "ratio");
    if (options.input_range) {
        const auto [low, high] = *options.input_range;
        if (!(low < high && std::isfinite(high - low))) {
            throw InputError(join_text("input_range must be finite with low < high, got (", low, ", ", high, ")"));
        }
    }
    if (options.threads == 0) options.threads = std::min(get_cpu_count(), MAX_DEFAULT_THREADS);

    const bool is_cpu = options.backend == Backend::cpu;
    if (options.precision.empty()) options.precision = is_cpu ? "int8" : "fp16";
    if (options.precision != "fp16" && options.precision != "fp32" && !(is_cpu && options.precision == "int8")) {
        throw BackendError(join_text("precision must be ", is_cpu ? "int8, " : "",
                                     "fp16 or fp32 on this backend, got '", options.precision, "'"));
    }
    return options;
}

void validate_image_size(int width, int height, const std::string& argument_name) {
    if (width < 1 || height < 1) throw InputError(join_text(argument_name, " is empty: ", width, "x", height));
    if (std::int64_t{width} * height > MAX_PIXELS) {
        throw InputError(join_text(argument_name, " is ", width, "x", height, ", above the limit of ",
                                   MAX_PIXELS / 1'000'000, " megapixels"));
    }
}

void validate_image(ImageView image, const std::string& argument_name) {
    validate_image_size(image.width, image.height, argument_name);
    if (!image.data) throw InputError(argument_name + " is empty: its data is null");
    if (image.channels != 1 && image.channels != 3 && image.channels != 4) {
        throw InputError(join_text(argument_name, " has ", image.channels, " channels, expected 1, 3 or 4"));
    }
    if (image.bit_depth != 8 && image.bit_depth != 16) {
        throw InputError(join_text(argument_name, " has a bit_depth of ", image.bit_depth, ", expected 8 or 16"));
    }
    const int sample_bytes = image.bit_depth / 8;
    const std::int64_t row_bytes = std::int64_t{image.width} * image.channels * sample_bytes;
    if (image.stride != 0 && std::abs(image.stride) < row_bytes) {
        throw InputError(
            join_text(argument_name, " has a stride of ", image.stride, ", but a row has ", row_bytes, " bytes"));
    }
    if (image.stride % sample_bytes != 0 || reinterpret_cast<std::uintptr_t>(image.data) % sample_bytes != 0) {
        throw InputError(argument_name + " has 16 bits, so its data and stride must be multiples of 2 bytes");
    }
}

void validate_positive(float value, const std::string& argument_name) {
    if (!(value > 0 && std::isfinite(value))) {
        throw InputError(join_text(argument_name, " must be finite and positive, got ", value));
    }
}

void validate_features(const Features& features) {
    const std::size_t count = features.size();
    const bool has_descriptors = features.dimensions > 0 && features.descriptors.size() == count * features.dimensions;
    if (!has_descriptors && (count > 0 || !features.descriptors.empty())) {
        throw InputError(join_text("features must have one descriptor per keypoint, got ", features.descriptors.size(),
                                   " values for ", count, " keypoints of ", features.dimensions, " dimensions"));
    }
    if (features.scores.size() != count || features.sizes.size() != count || features.angles.size() != count) {
        throw InputError(
            join_text("features must have one score, size and angle for each of their ", count, " keypoints"));
    }
    if (count > 0) validate_image_size(features.width, features.height, "the image of the features");
    if (features.frame.empty()) return;
    validate_image_size(features.frame_width, features.frame_height, "the frame of the features");
    if (features.frame.size() != static_cast<std::size_t>(features.frame_width) * features.frame_height) {
        throw InputError(join_text("the frame of the features has ", features.frame.size(), " pixels, expected ",
                                   features.frame_width, "x", features.frame_height));
    }
}

void validate_same_model(const Features& features0, const Features& features1) {
    if (features0.weights != features1.weights) {
        throw ModelError(join_text("features of the model ", features0.model, " (", features0.weights,
                                   ") cannot be compared with features of the model ", features1.model, " (",
                                   features1.weights, "); extract both with one model"));
    }
    if (features0.dimensions != features1.dimensions) {
        throw InputError(join_text("descriptors must have the same number of dimensions, got ", features0.dimensions,
                                   " and ", features1.dimensions));
    }
}

}  // namespace rfmatch
