// From a caller's pixels to the uint8 gray frame and its mask. `runtime.images.conversion` is the reference.

constexpr int ELEMENT_UINT8 = 0;
constexpr int ELEMENT_UINT16 = 1;
constexpr int ELEMENT_UINT32 = 2;
constexpr int ELEMENT_UINT64 = 3;
constexpr int ELEMENT_INT8 = 4;
constexpr int ELEMENT_INT16 = 5;
constexpr int ELEMENT_INT32 = 6;
constexpr int ELEMENT_INT64 = 7;
constexpr int ELEMENT_FLOAT16 = 8;
constexpr int ELEMENT_FLOAT32 = 9;
constexpr int ELEMENT_FLOAT64 = 10;
constexpr int ELEMENT_BOOL = 11;

// Strides are in bytes.
struct StridedArray {
    const uint8* data;
    int64 row_stride;
    int64 column_stride;
    int64 channel_stride;
    int channel_count;
    int element_type;
};

struct SourceImage {
    StridedArray pixels;
    StridedArray mask;  // its data is null if there is no mask
    int width;
    int height;
    int red_index;  // the red channel; for a Bayer mosaic, the red pixel of the top-left 2x2 cell in row-major order
    bool is_bayer;
    float opaque_alpha;
};

// The values from `low` to `low + extent` map to the gray levels 0 to 255.
struct IntensityRange {
    float low;
    float extent;
};

// The kernel only ever sets these.
struct ConversionFlags {
    bool has_non_finite_pixel;
    bool has_visible_pixel;
};

namespace preprocessing {
constexpr int SAMPLE_COUNT = SAMPLE_GRID_SIDE * SAMPLE_GRID_SIDE;

// OpenCV's luma coefficients, with 15 fractional bits.
constexpr int RED_WEIGHT = 9798;
constexpr int GREEN_WEIGHT = 19235;
constexpr int BLUE_WEIGHT = 3735;

__device__ inline float decode_float16(unsigned bits) {
    unsigned magnitude = (bits & 0x7fffu) << 13;
    float value = (bits & 0x7c00u) == 0x7c00u ? __uint_as_float(magnitude | 0x7f800000u)
                                              : __uint_as_float(magnitude) * 0x1p112f;
    return bits & 0x8000u ? -value : value;
}

// Finite values stay finite.
__device__ inline float narrow_float64(double value) {
    return value - value == 0 ? clamp_float(float(value), -FLOAT_MAX, FLOAT_MAX) : float(value);
}

__device__ inline float read_element(const StridedArray& array, int x, int y, int channel) {
    const uint8* address = array.data + y * array.row_stride + x * array.column_stride + channel * array.channel_stride;
    if (array.element_type == ELEMENT_UINT8 || array.element_type == ELEMENT_BOOL) return *address;
    switch (array.element_type) {
        case ELEMENT_UINT16: return *reinterpret_cast<const unsigned short*>(address);
        case ELEMENT_UINT32: return *reinterpret_cast<const unsigned*>(address);
        case ELEMENT_UINT64: return *reinterpret_cast<const uint64*>(address);
        case ELEMENT_INT8: return *reinterpret_cast<const signed char*>(address);
        case ELEMENT_INT16: return *reinterpret_cast<const short*>(address);
        case ELEMENT_INT32: return *reinterpret_cast<const int*>(address);
        case ELEMENT_INT64: return *reinterpret_cast<const int64*>(address);
        case ELEMENT_FLOAT16: return decode_float16(*reinterpret_cast<const unsigned short*>(address));
        case ELEMENT_FLOAT64: return narrow_float64(*reinterpret_cast<const double*>(address));
        case ELEMENT_FLOAT32:
        default: return *reinterpret_cast<const float*>(address);
    }
}

__device__ inline float read_opacity(const SourceImage& image, int x, int y) {
    if (image.pixels.channel_count != 4) return 1;
    return clamp_float(read_element(image.pixels, x, y, 3) / image.opaque_alpha, 0, 1);
}

__device__ inline bool is_unmasked(const SourceImage& image, int x, int y) {
    bool is_nonzero = !image.mask.data;
#pragma unroll 1
    for (int channel = 0; channel < image.mask.channel_count; ++channel)
        is_nonzero |= read_element(image.mask, x, y, channel) != 0;
    return is_nonzero;
}

__device__ inline float read_luma(const SourceImage& image, int x, int y) {
    if (image.pixels.channel_count == 1) return read_element(image.pixels, x, y, 0);
    float red = read_element(image.pixels, x, y, image.red_index);
    float green = read_element(image.pixels, x, y, 1);
    float blue = read_element(image.pixels, x, y, 2 - image.red_index);
    if (image.pixels.element_type > ELEMENT_UINT16) return 0.299f * red + 0.587f * green + 0.114f * blue;
    return (RED_WEIGHT * unsigned(red) + GREEN_WEIGHT * unsigned(green) + BLUE_WEIGHT * unsigned(blue) + 16384) >> 15;
}

__device__ inline float scale_to_gray(const SourceImage& image, IntensityRange range, float luma) {
    if (image.pixels.element_type == ELEMENT_UINT8) return luma;
    if (!is_finite(luma)) return 0;
    return rintf(clamp_float(luma - range.low, 0, range.extent) * fminf(255 / range.extent, FLOAT_MAX));
}

// The luma of a bilinear demosaicing. An edge pixel has that of its inner neighbor.
__device__ inline float demosaic_to_gray(const SourceImage& image, IntensityRange range, int x, int y) {
    x = 1 + clamp_index(x - 1, image.width - 2);
    y = 1 + clamp_index(y - 1, image.height - 2);
    bool is_green = ((x ^ y ^ image.red_index ^ image.red_index >> 1) & 1) != 0;
    int sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < 9; ++tap) {
        int dx = tap % 3 - 1;
        int dy = tap / 3 - 1;
        if (is_green && dx && dy) continue;
        int phase = ((y + dy) % 2 * 2 + (x + dx) % 2) ^ image.red_index;
        int color_weight = phase == 0 ? RED_WEIGHT : phase == 3 ? BLUE_WEIGHT : GREEN_WEIGHT;
        int quarter_count = !dx && !dy ? 4 : is_green ? 2 : 1;
        float gray = scale_to_gray(image, range, read_element(image.pixels, x + dx, y + dy, 0));
        sum += quarter_count * color_weight * int(gray);
    }
    return (sum + (1 << 16)) >> 17;
}

// Returns the gray level of an image pixel, and clears `is_allowed` if no keypoint may lie on it.
__device__ inline float convert_pixel(const SourceImage& image, IntensityRange range, int x, int y, bool& is_allowed,
                                      ConversionFlags* flags) {
    float opacity = read_opacity(image, x, y);
    float luma = read_luma(image, x, y);
    if (!(opacity > 0 && is_unmasked(image, x, y))) is_allowed = false;
    else if (!is_finite(luma)) flags->has_non_finite_pixel = true;
    if (image.pixels.channel_count == 4 && opacity > 0 && !flags->has_visible_pixel) flags->has_visible_pixel = true;
    float gray = image.is_bayer ? demosaic_to_gray(image, range, x, y) : scale_to_gray(image, range, luma);
    return rintf(opacity * gray + (1 - opacity) * BACKGROUND_GRAY);
}

// A bitonic sort of SAMPLE_COUNT values in shared memory, ascending.
__device__ inline void sort_samples(float* values) {
    for (int run_length = 2; run_length <= SAMPLE_COUNT; run_length *= 2)
        for (int distance = run_length / 2; distance > 0; distance /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < SAMPLE_COUNT / 2; pair += SINGLE_BLOCK_SIZE) {
                int index = 2 * pair - (pair & (distance - 1));
                float lower = fminf(values[index], values[index + distance]);
                float upper = fmaxf(values[index], values[index + distance]);
                bool is_ascending = !(index & run_length);
                values[index] = is_ascending ? lower : upper;
                values[index + distance] = is_ascending ? upper : lower;
            }
        }
    __syncthreads();
}

// Returns how many of the `count` sorted values are below `bound`, or with `is_inclusive` not above it.
__device__ inline int search_sorted(const float* values, int count, double bound, bool is_inclusive) {
    int low = 0;
    int high = count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (values[middle] < bound || (is_inclusive && values[middle] == bound)) low = middle + 1;
        else high = middle;
    }
    return low;
}

__device__ inline IntensityRange make_range(double low, double high) {
    return {float(low), fminf(float(high - low), FLOAT_MAX)};
}
}  // namespace preprocessing

// One block. `runtime.images.intensity` is the reference.
SINGLE_BLOCK_KERNEL estimate_intensity_range(SourceImage image, IntensityRange* range) {
    using namespace preprocessing;
    __shared__ float sorted[SAMPLE_COUNT];
    __shared__ float values[SAMPLE_COUNT];  // infinite for an excluded sample
    float infinity = __uint_as_float(0x7f800000u);
    int count = 0;
#pragma unroll 1
    for (int index = threadIdx.x; index < SAMPLE_COUNT; index += SINGLE_BLOCK_SIZE) {
        int x = int64(index % SAMPLE_GRID_SIDE * 2 + 1) * image.width / (2 * SAMPLE_GRID_SIDE);
        int y = int64(index / SAMPLE_GRID_SIDE * 2 + 1) * image.height / (2 * SAMPLE_GRID_SIDE);
        float luma = read_luma(image, x, y);
        bool is_included = is_finite(luma) && read_opacity(image, x, y) > 0 && is_unmasked(image, x, y);
        values[index] = is_included ? luma : infinity;
        sorted[index] = values[index];
        count += __syncthreads_count(is_included);
    }
    sort_samples(sorted);

    float minimum = sorted[0];
    float maximum = sorted[max(count - 1, 0)];
    double full_scale = !count || maximum <= 1 ? 1 : maximum <= 255 ? 255 : 65535;
    int core_start = search_sorted(sorted, count, minimum, true);
    int core_count = search_sorted(sorted, count, maximum, false) - core_start;
    if (core_count <= 0) {
        if (threadIdx.x == 0) *range = minimum == maximum ? make_range(0, full_scale) : make_range(minimum, maximum);
        return;
    }
    int tail_count = core_count / TAIL_DIVISOR;
    double lower_decile = sorted[core_start + tail_count];
    double upper_decile = sorted[core_start + core_count - 1 - tail_count];
    double spread = upper_decile - lower_decile;

    double difference_sum = 0;
#pragma unroll 1
    for (int index = threadIdx.x; index < SAMPLE_COUNT; index += SINGLE_BLOCK_SIZE) {
        if (!(values[index] > minimum && values[index] < maximum)) continue;
        int x = int64(index % SAMPLE_GRID_SIDE * 2 + 1) * image.width / (2 * SAMPLE_GRID_SIDE);
        int y = int64(index / SAMPLE_GRID_SIDE * 2 + 1) * image.height / (2 * SAMPLE_GRID_SIDE);
        difference_sum += fmin(fabs(double(read_luma(image, min(x + 1, image.width - 1), y)) - values[index]), spread);
    }
    double noise = sum_over_block(difference_sum) / core_count;
    if (threadIdx.x != 0) return;

    if (spread <= NOISE_SPREAD_RATIO * noise) {
        *range = make_range(minimum, fmax(double(maximum), minimum + fmin(NOISE_RANGE_RATIO * noise, full_scale)));
        return;
    }
    int first_index = search_sorted(sorted, count, lower_decile - FENCE_SPREADS * spread, false);
    int end_index = search_sorted(sorted, count, upper_decile + FENCE_SPREADS * spread, true);
    *range = make_range(sorted[first_index], sorted[end_index - 1]);
}

// One thread per frame pixel, which is the mean of the image area that it covers, and is allowed if all of that is.
// `estimated_range` is null unless it replaces `range`.
KERNEL convert_to_gray(SourceImage image, IntensityRange range, const IntensityRange* estimated_range, int width,
                       int height, uint8* gray, bool* mask, ConversionFlags* flags) {
    using namespace preprocessing;
    int x = get_thread_x();
    int y = get_thread_y();
    if (x >= width || y >= height) return;
    if (estimated_range) range = *estimated_range;
    // In these units a frame pixel is image.width wide, and an image pixel is `width` wide.
    int64 left = int64(x) * image.width;
    int64 right = left + image.width;
    int64 top = int64(y) * image.height;
    int64 bottom = top + image.height;
    int first_column = left / width;
    bool is_allowed = true;
    float sum = 0;
    for (int64 row = top / height; row * height < bottom; ++row) {
        float row_sum = 0;
        for (int64 column = first_column; column * width < right; ++column) {
            int overlap_width = min(right, (column + 1) * width) - max(left, column * width);
            row_sum += overlap_width * convert_pixel(image, range, column, row, is_allowed, flags);
        }
        int overlap_height = min(bottom, (row + 1) * height) - max(top, row * height);
        sum += overlap_height * row_sum;
    }
    gray[y * width + x] = uint8(sum / image.width / image.height + 0.5f);
    mask[y * width + x] = is_allowed;
}
