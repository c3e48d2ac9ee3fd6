// Types and functions that all kernels share. `train/ops` is the reference for the kernels.
//
// `cuda/compiler.py` joins the headers and the .cu files into one translation unit, after the constants of
// `runtime/core/constants.py` that they use. `cuda/launch.py` parses the kernels' signatures and the structs in them:
// declare one parameter or field at a time.

#define KERNEL extern "C" __global__ void
#define SINGLE_BLOCK_KERNEL KERNEL __launch_bounds__(SINGLE_BLOCK_SIZE, 1)

typedef unsigned char uint8;
typedef long long int64;
typedef unsigned long long uint64;

constexpr int WARP_SIZE = 32;
constexpr int WARPS_PER_BLOCK = 4;       // of the kernels that run one warp per item
constexpr int SINGLE_BLOCK_SIZE = 1024;  // threads of the kernels that run as one block
constexpr int BLOCK_WIDTH = 32;          // of the kernels that run one thread per pixel
constexpr int BLOCK_HEIGHT = 8;
constexpr unsigned FULL_WARP = 0xffffffffu;
constexpr float FLOAT_MAX = 3.402823466e38f;
constexpr float PI = 3.14159265359f;

struct Point {
    float x;
    float y;
};

// In frame pixels.
struct Keypoint {
    float x;
    float y;
    float score;
    float scale;
    float angle;
    float peak_x;  // the pixel of its local maximum
    float peak_y;
};

// A pyramid is one array, in which each level follows the previous one.
struct PyramidLevel {
    int width;
    int height;
    int offset;
};

__device__ inline PyramidLevel get_next_level(PyramidLevel level) {
    return {(level.width + 1) / 2, (level.height + 1) / 2, level.offset + level.width * level.height};
}

__device__ inline PyramidLevel get_pyramid_level(int level_index, int width, int height) {
    PyramidLevel level = {width, height, 0};
    for (; level_index > 0; --level_index) level = get_next_level(level);
    return level;
}

// A kernel that covers several levels has a 1D grid, with the tiles of each level after those of the previous one.
struct PyramidTile {
    PyramidLevel level;
    int level_index;
    int left;
    int top;
};

__device__ inline PyramidTile get_block_tile(int width, int height) {
    PyramidLevel level = {width, height, 0};
    int tile_index = blockIdx.x;
    for (int level_index = 0;; ++level_index) {
        int column_count = (level.width + BLOCK_WIDTH - 1) / BLOCK_WIDTH;
        int tile_count = column_count * ((level.height + BLOCK_HEIGHT - 1) / BLOCK_HEIGHT);
        if (tile_index < tile_count)
            return {level, level_index, tile_index % column_count * BLOCK_WIDTH,
                    tile_index / column_count * BLOCK_HEIGHT};
        tile_index -= tile_count;
        level = get_next_level(level);
    }
}

__device__ inline int get_thread_x() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int get_thread_y() { return blockIdx.y * blockDim.y + threadIdx.y; }

// For blocks of (WARP_SIZE, n) threads, in which threadIdx.x is the lane.
__device__ inline int get_warp_index() { return blockIdx.x * blockDim.y + threadIdx.y; }

__device__ inline int clamp_index(int index, int size) { return min(max(index, 0), size - 1); }

// NaN becomes `low`.
__device__ inline float clamp_float(float value, float low, float high) { return fminf(fmaxf(value, low), high); }

__device__ inline bool is_finite(float value) { return fabsf(value) <= FLOAT_MAX; }

__device__ inline float square(float value) { return value * value; }

// Beyond its edge, the image repeats its last pixel.
template <typename Pixel>
__device__ inline float read_pixel(const Pixel* image, int x, int y, int width, int height) {
    return image[clamp_index(y, height) * width + clamp_index(x, width)];
}

// Applies the five `taps` along both axes.
template <typename Pixel>
__device__ inline float filter_5x5(const Pixel* image, const float* taps, int x, int y, int width, int height) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < 5; ++row) {
        float row_sum = 0;
#pragma unroll
        for (int column = 0; column < 5; ++column)
            row_sum += taps[column] * read_pixel(image, x + column - 2, y + row - 2, width, height);
        sum += taps[row] * row_sum;
    }
    return sum;
}

// Keys order by `value`, and equal values by descending `index`. No key is 0.
__device__ inline uint64 make_key(float value, unsigned index) {
    unsigned bits = __float_as_uint(value);
    return uint64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}

__device__ inline float get_key_value(uint64 key) {
    unsigned bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

__device__ inline int get_key_index(uint64 key) { return ~unsigned(key); }

// Every lane receives the sum.
template <typename Value>
__device__ inline Value sum_over_warp(Value value) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(FULL_WARP, value, distance);
    return value;
}

// Every thread of a block of SINGLE_BLOCK_SIZE receives the sum.
template <typename Value>
__device__ inline Value sum_over_block(Value value) {
    __shared__ Value warp_sums[WARP_SIZE];
    value = sum_over_warp(value);
    if (threadIdx.x % WARP_SIZE == 0) warp_sums[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = warp_sums[threadIdx.x % WARP_SIZE];
    __syncthreads();
    return sum_over_warp(value);
}

// Returns the sum of `value` over the lower threads of a block of SINGLE_BLOCK_SIZE, and sets `total` to that over all.
__device__ inline int scan_over_block(int value, int& total) {
    __shared__ int warp_sums[WARP_SIZE];
    int lane = threadIdx.x % WARP_SIZE;
    int warp = threadIdx.x / WARP_SIZE;
    int warp_sum = value;
    int prefix = 0;
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        int other = __shfl_xor_sync(FULL_WARP, warp_sum, distance);
        if (lane & distance) prefix += other;
        warp_sum += other;
    }
    if (lane == 0) warp_sums[warp] = warp_sum;
    __syncthreads();
    int lane_warp_sum = warp_sums[lane];
    __syncthreads();
    total = sum_over_warp(lane_warp_sum);
    return prefix + sum_over_warp(lane < warp ? lane_warp_sum : 0);
}

// Stream compaction by a block of SINGLE_BLOCK_SIZE: returns the output index of a selected thread's item, and adds
// the number of selected items to `count`.
__device__ inline int compact_over_block(bool is_selected, int& count) {
    int selected_count;
    int index = count + scan_over_block(int(is_selected), selected_count);
    count += selected_count;
    return index;
}
