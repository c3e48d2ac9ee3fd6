// Matcher, the counterpart of Python's runtime.Matcher.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rfmatch/errors.hpp"
#include "rfmatch/features.hpp"

namespace rfmatch {

// Gray, BGR or BGRA pixels that the caller owns. The luma plane of an NV12 or I420 buffer is a gray image.
struct ImageView {
    const std::uint8_t* data = nullptr;  // the first byte of the top row
    int width = 0;
    int height = 0;
    int channels = 1;
    std::ptrdiff_t stride = 0;  // bytes from one row to the next, possibly negative; 0 if there is no padding
    int bit_depth = 8;          // or 16, for uint16_t samples in native byte order
};

// The ONNX Runtime provider that runs the networks. None falls back to another. All other stages run on the CPU core.
enum class Backend { cpu, cuda, tensorrt };

struct Options {
    Backend backend = Backend::cpu;
    std::string precision;  // "int8", "fp16" or "fp32"; empty for the backend's fastest
    int max_keypoints = 1024;
    int max_side = 1280;                 // larger images are downscaled, and their points mapped back; 0 disables that
    int threads = 0;                     // 0 for up to four
    std::filesystem::path engine_cache;  // for TensorRT; empty for the directory that Python uses
    bool upright = false;                // the camera does not roll between images, so no rotation is searched for
    bool spread = false;                 // distribute the keypoints over a grid
    std::optional<float> ratio = {};     // a plain ratio test, with no consensus, guided search or refinement
    bool verify = false;                 // run the model's verifier, if it has one
    // The values of a 16-bit image that map to black and white. By default they are estimated for each image.
    std::optional<std::array<float, 2>> input_range = {};
};

struct MatchOptions {
    // Where each keypoint of image 0 is expected in image 1; by default its own position. A keypoint whose guess is
    // NaN is searched for in the whole image. It requires `radius`.
    std::vector<Point> guess;
    // Search only this many pixels from the guess, along x and along y: one value, or one per keypoint.
    std::vector<float> radius;
    // Align `points1` with image 0, if the model does that and both sides have a frame.
    bool refine = true;
};

class Pipeline;

// Finds the same points in two images. It is thread-safe, and copies share the loaded model.
// Every method throws InputError for an invalid argument.
class Matcher {
public:
    // `bundle` is a model's directory, such as share/rfmatch/models/fast. Throws ModelError if it is missing or
    // corrupt, and BackendError if the backend or the precision cannot run.
    explicit Matcher(const std::filesystem::path& bundle, const Options& options = {});

    // Returns up to `max_keypoints` keypoints of `image`.
    Features extract(ImageView image) const;
    // The same, with keypoints only where `mask`, which has the size of `image`, is nonzero.
    Features extract(ImageView image, ImageView mask) const;

    // Returns the features at exactly `keypoints`, which lie inside `image`. `sizes` and `angles` have one element per
    // keypoint, as in Features, or are empty for the detector's values.
    Features describe(ImageView image, const std::vector<Point>& keypoints, const std::vector<float>& sizes = {},
                      const std::vector<float>& angles = {}) const;

    // Returns the matches, possibly none. Throws ModelError if the two sides come from different models.
    Matches match(const Features& features0, const Features& features1, const MatchOptions& options = {}) const;
    Matches match(ImageView image0, ImageView image1, const MatchOptions& options = {}) const;

    // Matches along the rows of a rectified pair. `max_disparity` is the largest x0 - x1, by default the image's
    // width. `tolerance` is the maximum distance in pixels from the row, and from the range of disparities.
    Matches match_stereo(const Features& left, const Features& right, std::optional<float> max_disparity = {},
                         float tolerance = 2) const;
    Matches match_stereo(ImageView left, ImageView right, std::optional<float> max_disparity = {},
                         float tolerance = 2) const;

    // Builds and allocates now what the first images of this size need.
    void warmup(int width, int height) const;

    // The precision in which the networks run.
    const std::string& precision() const;

private:
    friend class KeyframeIndex;
    friend class Tracker;
    std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace rfmatch
