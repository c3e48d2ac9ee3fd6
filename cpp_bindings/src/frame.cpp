#include "frame.hpp"

#include <algorithm>

#include "host.hpp"
#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::conversion;

kernels::ImageView wrap_image(ImageView image) {
    const int sample_bytes = image.bit_depth / 8;
    const std::int64_t row_bytes = std::int64_t{image.width} * image.channels * sample_bytes;
    const std::int64_t stride = image.stride != 0 ? image.stride : row_bytes;
    const std::int64_t span = (image.height - 1) * std::abs(stride);  // between the starts of the outermost rows
    const std::int64_t offset = stride < 0 ? span : 0;
    return {{image.data - offset, {span + row_bytes}},
            offset,
            stride,
            image.height,
            image.width,
            image.channels,
            sample_bytes};
}

}  // namespace

float Frame::get_downscale_factor() const {
    return static_cast<double>(std::max(image_size.width, image_size.height)) / std::max(size.width, size.height);
}

Frame preprocess_image(const core::thread_pool::ThreadPool& pool, ImageView image, std::optional<ImageView> mask,
                       const Options& options) {
    validate_image(image, "the image");
    Frame frame;
    frame.image_size = {image.width, image.height};
    frame.size = compute_downscaled_size(frame.image_size, options.max_side);
    if (std::max(frame.size.width, frame.size.height) > MAX_FRAME_SIDE) {
        throw InputError(
            join_text("a ", image.width, "x", image.height, " image requires a max_side of at most ", MAX_FRAME_SIDE));
    }
    if (mask) {
        validate_image(*mask, "the mask");
        if (mask->width != image.width || mask->height != image.height) {
            throw InputError(join_text("the mask is ", mask->width, "x", mask->height, ", but the image is ",
                                       image.width, "x", image.height));
        }
    }
    const auto [low, high] = options.input_range.value_or(std::array<float, 2>{});
    const kernels::Conversion conversion{
        wrap_image(image), false,           mask ? wrap_image(*mask) : kernels::ImageView{}, low, high,
        frame.size.height, frame.size.width};
    const std::int64_t byte_count = kernels::get_conversion_workspace_size(pool, conversion);
    if (byte_count < 0) throw InputError("the stride of the image or of the mask is too large");
    Buffer workspace;
    frame.gray.resize(static_cast<std::size_t>(frame.size.width) * frame.size.height);
    frame.mask.resize(kernels::needs_mask(conversion) ? frame.gray.size() : 0);
    const core::Array<bool, 2> output_mask{reinterpret_cast<bool*>(frame.mask.data()),
                                           {frame.get_mask().shape[0], frame.size.width}};
    kernels::convert_image(pool, conversion, workspace.resize(byte_count), as_array(frame.gray, frame.size.width),
                           output_mask);
    return frame;
}

Size compute_downscaled_size(Size size, int max_side) {
    const std::int64_t long_side = std::max(size.width, size.height);
    if (max_side == 0 || long_side <= max_side) return size;
    const auto downscale = [&](std::int64_t side) {
        return std::max<int>((2 * side * max_side + long_side) / (2 * long_side), 1);
    };
    return {downscale(size.width), downscale(size.height)};
}

void rescale_points(std::vector<Point>& points, Size source_size, Size target_size) {
    if (source_size.width == target_size.width && source_size.height == target_size.height) return;
    const double scale_x = static_cast<double>(target_size.width) / source_size.width;
    const double scale_y = static_cast<double>(target_size.height) / source_size.height;
    for (Point& point : points) {
        point.x = (point.x + 0.5f) * scale_x - 0.5;
        point.y = (point.y + 0.5f) * scale_y - 0.5;
    }
}

}  // namespace rfmatch
