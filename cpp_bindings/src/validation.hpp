// Checks of the caller's arguments. The kernels check no bounds, so each public method starts with these.
#pragma once

#include <string>

#include "rfmatch/matcher.hpp"

namespace rfmatch {

inline constexpr int MAX_KEYPOINTS = 32'000;
inline constexpr int MAX_FRAME_SIDE = 16'000;  // after downscaling

// Returns `options` with the defaults of `precision` and `threads` filled in. Throws InputError or BackendError.
Options resolve_options(Options options);

// Throws InputError, naming `argument_name`, if the size or the layout of `image` is invalid.
void validate_image(ImageView image, const std::string& argument_name);
void validate_image_size(int width, int height, const std::string& argument_name);

// Throws InputError unless `minimum` <= `value` <= `maximum`.
void validate_range(int value, int minimum, int maximum, const std::string& argument_name);

// Throws InputError unless `value` is finite and positive.
void validate_positive(float value, const std::string& argument_name);

// Throws InputError unless the arrays of `features` agree in size.
void validate_features(const Features& features);

// Throws ModelError unless the two have the same identifier.
void validate_same_model(const Features& features0, const Features& features1);

}  // namespace rfmatch
