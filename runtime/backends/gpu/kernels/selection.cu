// From score maps to the best keypoints. A peak is a key whose index is its position in the pyramid of scores.

constexpr int SHORTLIST_MARGIN = 512;  // the radix search stops once at most this many surplus peaks remain

namespace selection {
constexpr int DIGIT_BITS = 12;
constexpr int BIN_COUNT = 1 << DIGIT_BITS;
constexpr int BINS_PER_THREAD = BIN_COUNT / SINGLE_BLOCK_SIZE;

struct PyramidLocation {
    int level_index;
    int x;
    int y;
    int level_width;
};

__device__ inline PyramidLocation decode_index(int index, int width, int height) {
    PyramidLevel level = {width, height, 0};
    int level_index = 0;
    for (; index >= get_next_level(level).offset; ++level_index) level = get_next_level(level);
    return {level_index, (index - level.offset) % level.width, (index - level.offset) / level.width, level.width};
}

__device__ inline int get_cell_index(PyramidLocation location, int cell_size, int width, int height) {
    int row = location.level_index * (height / cell_size + 1) + (location.y << location.level_index) / cell_size;
    return row * (width / cell_size + 1) + (location.x << location.level_index) / cell_size;
}

// The vertex of the parabola through a peak and its two neighbors.
__device__ inline float compute_subpixel_offset(const float* peak, int stride) {
    float drop_before = *peak - peak[-stride];
    float drop_after = *peak - peak[stride];
    return 0.5f * (drop_before - drop_after) / fmaxf(drop_before + drop_after, 1e-30f);
}

// The range of the 3x3 window around (x, y) on level NOISE_LEVEL.
__device__ inline float compute_contrast(const float* pyramid, PyramidLevel level, int x, int y) {
    float minimum = FLOAT_MAX;
    float maximum = -FLOAT_MAX;
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) {
        float value = read_pixel(pyramid + level.offset, x + tap % 3 - 1, y + tap / 3 - 1, level.width, level.height);
        minimum = fminf(minimum, value);
        maximum = fmaxf(maximum, value);
    }
    return maximum - minimum;
}

// That range at the pixel nearest to (x, y) of level 0.
__device__ inline float sample_contrast(const float* pyramid, int x, int y, int width, int height) {
    constexpr int STEP = 1 << NOISE_LEVEL;
    PyramidLevel level = get_pyramid_level(NOISE_LEVEL, width, height);
    return compute_contrast(pyramid, level, min((x + STEP / 2) / STEP, level.width - 1),
                            min((y + STEP / 2) / STEP, level.height - 1));
}
}  // namespace selection

// One block. Writes the contrast that a keypoint must exceed, which is -1 unless sensor noise dominates the frame.
// `train/ops/noise.py` is the reference. It also resets `peak_count`, which saves the graph a memset node.
SINGLE_BLOCK_KERNEL estimate_noise_contrast(const float* __restrict__ pyramid, int width, int height,
                                            float* min_contrast, int* peak_count) {
    PyramidLevel fine = get_pyramid_level(NOISE_LEVEL - 1, width, height);
    PyramidLevel coarse = get_next_level(fine);
    int column_count = (coarse.width + NOISE_SAMPLE_STRIDE - 1) / NOISE_SAMPLE_STRIDE;
    int row_count = (coarse.height + NOISE_SAMPLE_STRIDE - 1) / NOISE_SAMPLE_STRIDE;
    int sample_count = 0;
    float log_contrast_sum = 0;
    float log_detail_sum = 0;
    for (int index = threadIdx.x; index < column_count * row_count; index += SINGLE_BLOCK_SIZE) {
        int x = index % column_count * NOISE_SAMPLE_STRIDE;
        int y = index / column_count * NOISE_SAMPLE_STRIDE;
        float detail = pyramid[fine.offset + 2 * (y * fine.width + x)] - pyramid[coarse.offset + y * coarse.width + x];
        float contrast = selection::compute_contrast(pyramid, coarse, x, y);
        bool is_sample = contrast > NOISE_FLAT_CONTRAST;
        sample_count += is_sample;
        log_contrast_sum += is_sample * logf(contrast + NOISE_LOG_EPSILON);
        log_detail_sum += is_sample * logf(fabsf(detail) + NOISE_LOG_EPSILON);
    }
    sample_count = sum_over_block(sample_count);
    float mean_contrast = expf(sum_over_block(log_contrast_sum) / max(sample_count, 1));
    float mean_detail = expf(sum_over_block(log_detail_sum) / max(sample_count, 1));
    if (threadIdx.x != 0) return;
    float max_contrast = fminf(NOISE_MAX_CONTRAST_RATIO * mean_detail, NOISE_MAX_CONTRAST);
    bool is_noise = sample_count >= NOISE_MIN_SAMPLE_COUNT && mean_contrast < max_contrast;
    *min_contrast = is_noise ? NOISE_CONTRAST_FACTOR * mean_contrast : -1;
    *peak_count = 0;
}

// One thread per pixel of each searched level. Appends the peaks to `peaks`, and with a `cell_size` records the
// highest score of each cell. `peak_count` and `cell_maxima` must be zero.
KERNEL find_local_maxima(const float* __restrict__ scores, int width, int height, float threshold, int radius,
                         int border, const float* level_weights, const bool* mask, const float* pyramid,
                         const float* min_contrast, int cell_size, unsigned* cell_maxima, uint64* peaks,
                         int* peak_count) {
    PyramidTile tile = get_block_tile(width, height);
    PyramidLevel level = tile.level;
    int x = tile.left + threadIdx.x;
    int y = tile.top + threadIdx.y;
    if (x < border || y < border || x >= level.width - border || y >= level.height - border) return;
    int index = level.offset + y * level.width + x;
    float score = scores[index];
    if (!(score > threshold) || !mask[(y * width + x) << tile.level_index]) return;
    bool is_peak = true;
    for (int dy = -radius; dy <= radius && is_peak; ++dy)
#pragma unroll 5
        for (int dx = -radius; dx <= radius; ++dx) {
            int offset = dy * level.width + dx;
            float neighbor = scores[index + offset];
            is_peak &= offset < 0 ? neighbor < score : neighbor <= score;  // a plateau gives its first pixel
        }
    if (!is_peak) return;
    if (*min_contrast >= 0) {
        float contrast =
            selection::sample_contrast(pyramid, x << tile.level_index, y << tile.level_index, width, height);
        if (!(contrast > *min_contrast)) return;
    }
    if (cell_size) {
        int cell_index = selection::get_cell_index({tile.level_index, x, y, level.width}, cell_size, width, height);
        atomicMax(&cell_maxima[cell_index], __float_as_uint(score));
    }
    peaks[atomicAdd(peak_count, 1)] = make_key(score * level_weights[tile.level_index], index);
}

// One thread per peak. Divides its score by a power of the highest one of its cell.
KERNEL normalize_scores_by_cell(uint64* peaks, const int* peak_count, int width, int height, int cell_size,
                                const unsigned* cell_maxima) {
    using namespace selection;
    if (get_thread_x() >= *peak_count) return;
    uint64 key = peaks[get_thread_x()];
    int cell_index = get_cell_index(decode_index(get_key_index(key), width, height), cell_size, width, height);
    float divisor = powf(__uint_as_float(cell_maxima[cell_index]), CELL_NORMALIZATION_EXPONENT);
    peaks[get_thread_x()] = make_key(get_key_value(key) / divisor, get_key_index(key));
}

// One block. Writes the `max_keypoints` highest peaks, and at most SHORTLIST_MARGIN more, in any order.
SINGLE_BLOCK_KERNEL radix_select_top_k(const uint64* __restrict__ peaks, const int* peak_count, int max_keypoints,
                                       uint64* shortlist, int* shortlist_count, int* keypoint_count) {
    using namespace selection;
    __shared__ int histogram[BIN_COUNT];
    __shared__ uint64 threshold_key;  // the leading digits of the lowest key that is required
    __shared__ int remaining_count;   // how many keys with exactly those digits are required
    __shared__ int surplus_count;     // and how many more there are
    __shared__ int written_count;
    int total_count = *peak_count;
    if (threadIdx.x == 0) {
        threshold_key = 0;
        remaining_count = max_keypoints;
        surplus_count = total_count - max_keypoints;
        written_count = 0;
        *keypoint_count = min(total_count, max_keypoints);
    }
    __syncthreads();
    // Keys are distinct, so the loop ends by a shift of 4, where a bin holds at most 16.
    for (int shift = 64 - DIGIT_BITS; surplus_count > SHORTLIST_MARGIN; shift -= DIGIT_BITS) {
        uint64 prefix = threshold_key;
        int required_count = remaining_count;
        for (int bin = threadIdx.x; bin < BIN_COUNT; bin += SINGLE_BLOCK_SIZE) histogram[bin] = 0;
        __syncthreads();
#pragma unroll 4
        for (int index = threadIdx.x; index < total_count; index += SINGLE_BLOCK_SIZE) {
            uint64 digit = (peaks[index] ^ prefix) >> shift;
            if (digit < BIN_COUNT) atomicAdd(&histogram[digit], 1);
        }
        __syncthreads();
        int highest_bin = BIN_COUNT - 1 - threadIdx.x * BINS_PER_THREAD;
        int thread_count = 0;
        for (int bin = highest_bin; bin > highest_bin - BINS_PER_THREAD; --bin) thread_count += histogram[bin];
        int prefix_count;
        int higher_count = scan_over_block(thread_count, prefix_count);
        for (int bin = highest_bin; bin > highest_bin - BINS_PER_THREAD; --bin) {
            if (higher_count < required_count && higher_count + histogram[bin] >= required_count) {
                threshold_key = prefix | uint64(bin) << shift;
                remaining_count = required_count - higher_count;
                surplus_count = higher_count + histogram[bin] - required_count;
            }
            higher_count += histogram[bin];
        }
        __syncthreads();
    }
    uint64 lowest_key = threshold_key;
#pragma unroll 4
    for (int index = threadIdx.x; index < total_count; index += SINGLE_BLOCK_SIZE) {
        uint64 key = peaks[index];
        if (key >= lowest_key) shortlist[atomicAdd(&written_count, 1)] = key;
    }
    if (threadIdx.x == 0) *shortlist_count = max_keypoints + surplus_count;
}

// One warp per shortlisted peak. Writes its keypoint at its rank. `scales` and `angles` are null, or have one level.
KERNEL write_sorted_keypoints(const uint64* shortlist, const int* shortlist_count, int max_keypoints,
                              const float* scores, const float* scales, const float* angles, int width, int height,
                              Keypoint* keypoints) {
    using namespace selection;
    int total_count = *shortlist_count;
    if (get_warp_index() >= total_count) return;
    uint64 key = shortlist[get_warp_index()];
    int rank = 0;
#pragma unroll 8
    for (int other = threadIdx.x; other < total_count; other += WARP_SIZE) rank += shortlist[other] > key;
    rank = sum_over_warp(rank);
    if (threadIdx.x != 0 || rank >= max_keypoints) return;

    int index = get_key_index(key);
    PyramidLocation location = decode_index(index, width, height);
    float level_scale = 1 << location.level_index;
    Keypoint keypoint;
    keypoint.x = (location.x + compute_subpixel_offset(scores + index, 1)) * level_scale;
    keypoint.y = (location.y + compute_subpixel_offset(scores + index, location.level_width)) * level_scale;
    keypoint.score = get_key_value(key);
    keypoint.scale = (scales ? scales[index] : 1) * level_scale;
    keypoint.angle = angles ? angles[index] : 0;
    keypoint.peak_x = location.x * level_scale;
    keypoint.peak_y = location.y * level_scale;
    keypoints[rank] = keypoint;
}

// One thread per keypoint that the caller gave. Reads its score at the nearest pixel, and its scale and angle from
// those maps that are not null.
KERNEL sample_keypoint_attributes(const int* keypoint_count, const float* scores, const float* scales,
                                  const float* angles, int width, int height, Keypoint* keypoints) {
    if (get_thread_x() >= *keypoint_count) return;
    Keypoint& keypoint = keypoints[get_thread_x()];
    int index = clamp_index(int(rintf(keypoint.y)), height) * width + clamp_index(int(rintf(keypoint.x)), width);
    keypoint.score = scores[index];
    if (scales) keypoint.scale = scales[index];
    if (angles) keypoint.angle = angles[index];
}

// One thread per keypoint. `offsets` may be null. A keypoint that would end on a masked pixel stays on its peak.
KERNEL apply_offsets(const int* keypoint_count, const float* offsets, const bool* mask, int width, int height,
                     Keypoint* keypoints) {
    int index = get_thread_x();
    if (index >= *keypoint_count) return;
    Keypoint& keypoint = keypoints[index];
    if (offsets) {
        keypoint.x += offsets[2 * index] * keypoint.scale;
        keypoint.y += offsets[2 * index + 1] * keypoint.scale;
    }
    if (read_pixel(mask, int(rintf(keypoint.x)), int(rintf(keypoint.y)), width, height)) return;
    keypoint.x = keypoint.peak_x;
    keypoint.y = keypoint.peak_y;
}
