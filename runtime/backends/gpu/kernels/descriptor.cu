// The polar descriptor network in FP32, with all its layers in one kernel.

constexpr int MAX_POLAR_WIDTH = 192;  // channels per sector, in any layer
constexpr int POLAR_WARPS_PER_BLOCK = 2;

// A circular convolution over the sectors: sector s reads the sectors s to s + span - 1.
struct PolarLayer {
    int input_size;
    int output_size;    // a multiple of WARP_SIZE
    int span;           // 1, 2 or POLAR_SECTOR_COUNT
    int weight_offset;  // of its (input_size, span, output_size) weights in `parameters`
    int bias_offset;
};

namespace descriptor {
enum Activation { ABSOLUTE_VALUE, RELU, IDENTITY };

struct alignas(16) Channel {
    float sectors[POLAR_SECTOR_COUNT];
};

// Computes the COLUMN_COUNT x WARP_SIZE output channels from `first_output` on. Each lane has COLUMN_COUNT of them.
template <int SPAN, int COLUMN_COUNT>
__device__ inline void compute_channels(const PolarLayer& layer, const float* __restrict__ parameters,
                                        Activation activation, const Channel* inputs, int first_output,
                                        Channel* outputs) {
    constexpr int UNROLL_FACTOR = SPAN * COLUMN_COUNT > 4 ? 4 : 8;
    int output_index = first_output + threadIdx.x;
    Channel sums[COLUMN_COUNT];
#pragma unroll
    for (int column = 0; column < COLUMN_COUNT; ++column)
#pragma unroll
        for (int sector = 0; sector < POLAR_SECTOR_COUNT; ++sector)
            sums[column].sectors[sector] = parameters[layer.bias_offset + output_index + column * WARP_SIZE];
    const float* weights = parameters + layer.weight_offset + output_index;
#pragma unroll UNROLL_FACTOR
    for (int input_index = 0; input_index < layer.input_size; ++input_index) {
        Channel input = inputs[input_index];
#pragma unroll
        for (int tap = 0; tap < SPAN; ++tap) {
#pragma unroll
            for (int column = 0; column < COLUMN_COUNT; ++column) {
                float weight = weights[column * WARP_SIZE];
#pragma unroll
                for (int sector = 0; sector < POLAR_SECTOR_COUNT; ++sector)
                    sums[column].sectors[sector] += weight * input.sectors[(sector + tap) % POLAR_SECTOR_COUNT];
            }
            weights += layer.output_size;
        }
    }
#pragma unroll
    for (int column = 0; column < COLUMN_COUNT; ++column) {
#pragma unroll
        for (int sector = 0; sector < POLAR_SECTOR_COUNT; ++sector) {
            float& value = sums[column].sectors[sector];
            value = activation == ABSOLUTE_VALUE ? fabsf(value) : activation == RELU ? fmaxf(value, 0.f) : value;
        }
        outputs[output_index + column * WARP_SIZE] = sums[column];
    }
}

template <int SPAN>
__device__ inline void run_hidden_layer(const PolarLayer& layer, const float* __restrict__ parameters,
                                        Activation activation, const Channel* inputs, Channel* outputs) {
    int first_output = 0;
    for (; first_output + 5 * WARP_SIZE <= layer.output_size; first_output += 5 * WARP_SIZE)
        compute_channels<SPAN, 5>(layer, parameters, activation, inputs, first_output, outputs);
    for (; first_output + 2 * WARP_SIZE <= layer.output_size; first_output += 2 * WARP_SIZE)
        compute_channels<SPAN, 2>(layer, parameters, activation, inputs, first_output, outputs);
    if (first_output < layer.output_size)
        compute_channels<SPAN, 1>(layer, parameters, activation, inputs, first_output, outputs);
}
}  // namespace descriptor

// One warp per patch. The last of `layers` is the head: per sector, the descriptor's channels and then the radial and
// the tangential component of the offset. `offsets` may be null.
KERNEL run_polar_network(const float* __restrict__ patches, int patch_count, const PolarLayer* __restrict__ layers,
                         int layer_count, const float* __restrict__ parameters, int descriptor_dim,
                         float* __restrict__ descriptors, float* __restrict__ offsets) {
    using namespace descriptor;
    __shared__ Channel activations[POLAR_WARPS_PER_BLOCK][2][MAX_POLAR_WIDTH];
    int row = get_warp_index();
    int lane = threadIdx.x;
    if (row >= patch_count) return;
    auto& buffers = activations[threadIdx.y];
    int input_size = layers[0].input_size;
    const float* patch = patches + int64(row) * input_size * POLAR_SECTOR_COUNT;
    for (int channel = lane; channel < input_size; channel += WARP_SIZE)
#pragma unroll
        for (int sector = 0; sector < POLAR_SECTOR_COUNT; ++sector)
            buffers[0][channel].sectors[sector] = patch[sector * input_size + channel];
    __syncwarp();
    for (int index = 0; index < layer_count; ++index) {
        PolarLayer layer = layers[index];
        const Channel* inputs = buffers[index % 2];
        Channel* outputs = buffers[1 - index % 2];
        Activation activation = index == 0 ? ABSOLUTE_VALUE : RELU;
        if (layer.span == 1) run_hidden_layer<1>(layer, parameters, activation, inputs, outputs);
        else if (layer.span == 2) run_hidden_layer<2>(layer, parameters, activation, inputs, outputs);
        else
            for (int first_output = 0; first_output < layer.output_size; first_output += WARP_SIZE)
                compute_channels<POLAR_SECTOR_COUNT, 1>(layer, parameters, IDENTITY, inputs, first_output, outputs);
        __syncwarp();
    }

    const Channel* head = buffers[layer_count % 2];
    int channel_count = descriptor_dim / POLAR_SECTOR_COUNT;
    float square_sum = 0;
    for (int index = lane; index < descriptor_dim; index += WARP_SIZE)
        square_sum += square(head[index % channel_count].sectors[index / channel_count]);
    float inverse_norm = 1 / sqrtf(sum_over_warp(square_sum) + 1e-12f);
    for (int index = lane; index < descriptor_dim; index += WARP_SIZE)
        descriptors[int64(row) * descriptor_dim + index] =
            head[index % channel_count].sectors[index / channel_count] * inverse_norm;
    if (!offsets) return;

    float radial = lane < POLAR_SECTOR_COUNT ? head[channel_count].sectors[lane] : 0;
    float tangential = lane < POLAR_SECTOR_COUNT ? head[channel_count + 1].sectors[lane] : 0;
    float cosine = cospif(2.f * lane / POLAR_SECTOR_COUNT);
    float sine = sinpif(2.f * lane / POLAR_SECTOR_COUNT);
    float dx = sum_over_warp(radial * cosine - tangential * sine) / POLAR_SECTOR_COUNT;
    float dy = sum_over_warp(radial * sine + tangential * cosine) / POLAR_SECTOR_COUNT;
    if (lane < 2) offsets[2 * row + lane] = clamp_float(lane == 0 ? dx : dy, -POLAR_MAX_OFFSET, POLAR_MAX_OFFSET);
}
