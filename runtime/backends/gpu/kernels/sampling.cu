// Patch sampling from the pyramid.

// A sample of the pattern at scale 1, in frame pixels.
struct PatternSample {
    float dx;
    float dy;
    int level_index;
};

namespace sampling {
__device__ inline float sample_bilinear(const float* image, float x, float y, int width, int height) {
    x = clamp_float(x, 0, width - 1);
    y = clamp_float(y, 0, height - 1);
    int left = int(x);
    int top = int(y);
    float top_left = read_pixel(image, left, top, width, height);
    float top_right = read_pixel(image, left + 1, top, width, height);
    float bottom_left = read_pixel(image, left, top + 1, width, height);
    float bottom_right = read_pixel(image, left + 1, top + 1, width, height);
    float upper = top_left + (top_right - top_left) * (x - left);
    float lower = bottom_left + (bottom_right - bottom_left) * (x - left);
    return upper + (lower - upper) * (y - top);
}
}  // namespace sampling

// One warp per row of `patches`, which is the patch of keypoint `first_keypoint` + row, or zero if there is none.
// A negative `variance_epsilon` disables the normalization.
KERNEL sample_patches(const float* __restrict__ pyramid, int width, int height,
                      const PatternSample* __restrict__ samples, int sample_count, int octave_count,
                      float variance_epsilon, const Keypoint* keypoints, const int* keypoint_count, int first_keypoint,
                      int row_count, float* __restrict__ patches) {
    int row = get_warp_index();
    int lane = threadIdx.x;
    if (row >= row_count) return;
    float* patch = patches + int64(row) * sample_count;
    if (first_keypoint + row >= *keypoint_count) {
        for (int index = lane; index < sample_count; index += WARP_SIZE) patch[index] = 0;
        return;
    }
    Keypoint keypoint = keypoints[first_keypoint + row];
    float cosine = keypoint.scale * cospif(keypoint.angle / PI);
    float sine = keypoint.scale * sinpif(keypoint.angle / PI);
    int octave = 0;
    while (octave + 1 < octave_count && keypoint.scale >= 2 << octave) ++octave;
    float sum = 0;
#pragma unroll 3
    for (int index = lane; index < sample_count; index += WARP_SIZE) {
        PatternSample sample = samples[index];
        int level_index = max(sample.level_index + octave, 0);
        PyramidLevel level = get_pyramid_level(level_index, width, height);
        float level_factor = 1.f / (1 << level_index);
        float x = (keypoint.x + cosine * sample.dx - sine * sample.dy) * level_factor;
        float y = (keypoint.y + sine * sample.dx + cosine * sample.dy) * level_factor;
        float value = sampling::sample_bilinear(pyramid + level.offset, x, y, level.width, level.height);
        patch[index] = value;
        sum += value;
    }
    if (variance_epsilon < 0) return;

    float mean = sum_over_warp(sum) / sample_count;
    float square_sum = 0;
    for (int index = lane; index < sample_count; index += WARP_SIZE) square_sum += square(patch[index] - mean);
    float gain = 1 / sqrtf(sum_over_warp(square_sum) / sample_count + variance_epsilon);
    for (int index = lane; index < sample_count; index += WARP_SIZE) patch[index] = (patch[index] - mean) * gain;
}
