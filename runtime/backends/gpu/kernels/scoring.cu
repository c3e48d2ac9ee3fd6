// Score maps: the corner response, RF-Det's softmax-NMS and VGG-Det's voting.

constexpr int SOFTMAX_TILE_SIZE = 32;
constexpr int MAX_SOFTMAX_RADIUS = 7;

namespace scoring {
constexpr int WINDOW_RADIUS = 2;
constexpr float FIXED_POINT_SCALE = 1 << 20;  // votes are summed as integers, so that their order does not matter

// `center` points into an image tile. Differences come first, so that a constant image gives exactly 0.
__device__ inline float compute_gradient(const float* center, int stride, int cross_stride) {
    float gradient = 0;
#pragma unroll
    for (int side = 0; side < 3; ++side) {
        const float* line = center + (side - 1) * cross_stride;
        float inner_difference = line[stride] - line[-stride];
        float outer_difference = line[2 * stride] - line[-2 * stride];
        gradient +=
            SMOOTHING_KERNEL[side] * (SMOOTHING_KERNEL[1] * inner_difference + SMOOTHING_KERNEL[0] * outer_difference);
    }
    return gradient * DIFFERENCE_KERNEL[2];
}

__device__ inline float apply_window(const float* first, int stride) {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap <= 2 * WINDOW_RADIUS; ++tap) sum += WINDOW_KERNEL[tap] * first[tap * stride];
    return sum;
}

__device__ inline float clamped_exp(float logit) { return expf(clamp_float(logit, -MAX_LOGIT, MAX_LOGIT)); }
}  // namespace scoring

// The smaller eigenvalue of the structure tensor. One thread per pixel of each level that the grid covers.
KERNEL compute_corner_response(const float* pyramid, int width, int height, float* scores) {
    using namespace scoring;
    constexpr int HALO = CORNER_FILTER_RADIUS_PX;
    constexpr int INPUT_WIDTH = BLOCK_WIDTH + 2 * HALO;
    constexpr int INPUT_HEIGHT = BLOCK_HEIGHT + 2 * HALO;
    constexpr int PRODUCT_WIDTH = BLOCK_WIDTH + 2 * WINDOW_RADIUS;
    constexpr int PRODUCT_HEIGHT = BLOCK_HEIGHT + 2 * WINDOW_RADIUS;
    constexpr int THREAD_COUNT = BLOCK_WIDTH * BLOCK_HEIGHT;
    __shared__ float pixels[INPUT_HEIGHT * INPUT_WIDTH];
    __shared__ float products[3][PRODUCT_HEIGHT * PRODUCT_WIDTH];
    __shared__ float row_sums[3][PRODUCT_HEIGHT * BLOCK_WIDTH];
    PyramidTile tile = get_block_tile(width, height);
    PyramidLevel level = tile.level;
    int thread = threadIdx.y * BLOCK_WIDTH + threadIdx.x;
    for (int index = thread; index < INPUT_HEIGHT * INPUT_WIDTH; index += THREAD_COUNT)
        pixels[index] = read_pixel(pyramid + level.offset, tile.left + index % INPUT_WIDTH - HALO,
                                   tile.top + index / INPUT_WIDTH - HALO, level.width, level.height);
    __syncthreads();
    for (int index = thread; index < PRODUCT_HEIGHT * PRODUCT_WIDTH; index += THREAD_COUNT) {
        int row = index / PRODUCT_WIDTH + HALO - WINDOW_RADIUS;
        int column = index % PRODUCT_WIDTH + HALO - WINDOW_RADIUS;
        float dx = compute_gradient(pixels + row * INPUT_WIDTH + column, 1, INPUT_WIDTH);
        float dy = compute_gradient(pixels + row * INPUT_WIDTH + column, INPUT_WIDTH, 1);
        products[0][index] = dx * dx;
        products[1][index] = dy * dy;
        products[2][index] = dx * dy;
    }
    __syncthreads();
    for (int row = threadIdx.y; row < PRODUCT_HEIGHT; row += BLOCK_HEIGHT)
        for (int product = 0; product < 3; ++product)
            row_sums[product][row * BLOCK_WIDTH + threadIdx.x] =
                apply_window(products[product] + row * PRODUCT_WIDTH + threadIdx.x, 1);
    __syncthreads();
    int x = tile.left + threadIdx.x;
    int y = tile.top + threadIdx.y;
    if (x >= level.width || y >= level.height) return;
    float xx = apply_window(row_sums[0] + thread, BLOCK_WIDTH);
    float yy = apply_window(row_sums[1] + thread, BLOCK_WIDTH);
    float xy = apply_window(row_sums[2] + thread, BLOCK_WIDTH);
    scores[level.offset + y * level.width + x] = (xx + yy) / 2 - sqrtf(square((xx - yy) / 2) + xy * xy);
}

// The spatial softmax and the softmax over layers, fused: no intermediate map leaves shared memory.
// One block of (SOFTMAX_TILE_SIZE, BLOCK_HEIGHT) threads per square tile. `maps` holds `layer_count` responses, as many
// cosines, as many sines, and a weight.
KERNEL softmax_nms(const float* maps, int layer_count, int width, int height, const float* layer_scales, int radius,
                   float inverse_temperature, float layer_inverse_temperature, float* scores, float* scales,
                   float* angles) {
    using namespace scoring;
    constexpr int MAX_SPAN = SOFTMAX_TILE_SIZE + 2 * MAX_SOFTMAX_RADIUS;
    __shared__ float exponentials[MAX_SPAN][MAX_SPAN];
    __shared__ float row_sums[MAX_SPAN][SOFTMAX_TILE_SIZE];
    int left = blockIdx.x * SOFTMAX_TILE_SIZE;
    int top = blockIdx.y * SOFTMAX_TILE_SIZE;
    int column = threadIdx.x;
    int span = SOFTMAX_TILE_SIZE + 2 * radius;
    int64 plane_size = int64(width) * height;
    for (int index = threadIdx.y * blockDim.x + column; index < span * span; index += blockDim.x * blockDim.y) {
        int x = left + index % span - radius;
        int y = top + index / span - radius;
        float sum = 0;
        if (x >= 0 && y >= 0 && x < width && y < height)
            for (int layer = 0; layer < layer_count; ++layer)
                sum += clamped_exp(inverse_temperature * maps[layer * plane_size + y * width + x]);
        exponentials[index / span][index % span] = sum;
    }
    __syncthreads();
    for (int row = threadIdx.y; row < span; row += blockDim.y) {
        float sum = 0;
        for (int tap = 0; tap <= 2 * radius; ++tap) sum += exponentials[row][column + tap];
        row_sums[row][column] = sum;
    }
    __syncthreads();

    if (left + column >= width) return;
    for (int row = threadIdx.y; row < SOFTMAX_TILE_SIZE && top + row < height; row += blockDim.y) {
        int index = (top + row) * width + left + column;
        const float* responses = maps + index;
        float window_sum = 0;
        for (int tap = 0; tap <= 2 * radius; ++tap) window_sum += row_sums[row + tap][column];
        float max_logit = -FLOAT_MAX;
        for (int layer = 0; layer < layer_count; ++layer)
            max_logit = fmaxf(max_logit, inverse_temperature * responses[layer * plane_size]);
        float max_probability = clamped_exp(max_logit) / window_sum;
        float weight_sum = 0;
        float score = 0;
        float scale = 0;
        float cosine = 0;
        float sine = 0;
        for (int layer = 0; layer < layer_count; ++layer) {
            float probability = clamped_exp(inverse_temperature * responses[layer * plane_size]) / window_sum;
            float weight = expf(layer_inverse_temperature * (probability - max_probability));
            weight_sum += weight;
            score += weight * probability;
            scale += weight * layer_scales[layer];
            cosine += weight * responses[(layer_count + layer) * plane_size];
            sine += weight * responses[(2 * layer_count + layer) * plane_size];
        }
        scores[index] = score / weight_sum * responses[3 * layer_count * plane_size];
        scales[index] = scale / weight_sum;
        angles[index] = atan2f(sine, cosine);
    }
}

// One thread per window. `maps` holds dx, dy and a weight. `votes` must be zero.
KERNEL accumulate_votes(const float* maps, int column_count, int row_count, int stride, float origin, int width,
                        int height, unsigned* votes) {
    int column = get_thread_x();
    int row = get_thread_y();
    if (column >= column_count || row >= row_count) return;
    int index = row * column_count + column;
    int plane_size = row_count * column_count;
    float x = column * stride + origin + maps[index];
    float y = row * stride + origin + maps[plane_size + index];
    for (int corner = 0; corner < 4; ++corner) {
        float corner_x = floorf(x) + corner % 2;
        float corner_y = floorf(y) + corner / 2;
        float weight = maps[2 * plane_size + index] * (1 - fabsf(corner_x - x)) * (1 - fabsf(corner_y - y));
        if (corner_x >= 0 && corner_y >= 0 && corner_x < width && corner_y < height)
            atomicAdd(&votes[int(corner_y) * width + int(corner_x)],
                      unsigned(weight * scoring::FIXED_POINT_SCALE + 0.5f));
    }
}

// One thread per pixel.
KERNEL blur_votes(const unsigned* votes, int width, int height, float* scores) {
    int x = get_thread_x();
    int y = get_thread_y();
    if (x >= width || y >= height) return;
    scores[y * width + x] = filter_5x5(votes, VOTE_BLUR_KERNEL, x, y, width, height) / scoring::FIXED_POINT_SCALE;
}
