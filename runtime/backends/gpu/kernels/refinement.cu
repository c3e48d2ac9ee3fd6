// Sub-pixel alignment by inverse compositional Lucas-Kanade. `train/ops/refinement.py` is the reference.

namespace refinement {
constexpr int PARAMETER_COUNT = 8;
constexpr int MAX_SAMPLE_COUNT = MAX_REFINEMENT_PATCH_SIZE * MAX_REFINEMENT_PATCH_SIZE;
constexpr int MAX_PADDED_COUNT = (MAX_REFINEMENT_PATCH_SIZE + 2) * (MAX_REFINEMENT_PATCH_SIZE + 2);

// The shared memory of one warp. A lane reads only its own elements of the arrays after `padded`.
struct Workspace {
    float taps[2][2 * MAX_BLUR_RADIUS_PX + 3];  // per frame, with a zero at each end
    float padded[MAX_PADDED_COUNT];             // the template with a margin of one sample
    float weights[MAX_SAMPLE_COUNT];
    float template_values[MAX_SAMPLE_COUNT];
    float filter_x[MAX_SAMPLE_COUNT];  // the template's gradients, until `compute_shift_filters`
    float filter_y[MAX_SAMPLE_COUNT];
    float patch[MAX_SAMPLE_COUNT];
};

// A frame with its Gaussian filter, which is applied only at the samples.
struct BlurredFrame {
    const uint8* pixels;
    int width;
    int height;
    const float* taps;
    int radius;
};

__device__ inline float clamp_zoom(float zoom) { return zoom == zoom ? clamp_float(zoom, 1 / MAX_ZOOM, MAX_ZOOM) : 1; }

__device__ inline BlurredFrame create_blurred_frame(const View& view, float sigma, float* taps) {
    int radius = min(int(3 * sigma), MAX_BLUR_RADIUS_PX);
    int offset = int(threadIdx.x) - 1 - radius;
    float tap = abs(offset) <= radius ? expf(-offset * offset / (2 * sigma * sigma)) : 0;
    tap /= sum_over_warp(tap);
    if (offset <= radius + 1) taps[threadIdx.x] = tap;
    __syncwarp();
    return {view.frame, view.frame_width, view.frame_height, taps, radius};
}

// The bilinear interpolation and the filter combine into one separable filter of 2 x radius + 2 taps.
__device__ inline float sample_frame(const BlurredFrame& frame, float x, float y) {
    x = clamp_float(x, 0, frame.width - 1);
    y = clamp_float(y, 0, frame.height - 1);
    int left = int(x) - frame.radius;
    int top = int(y) - frame.radius;
    float fraction_x = x - floorf(x);
    float fraction_y = y - floorf(y);
    int tap_count = 2 * frame.radius + 2;
    float sum = 0;
    for (int row = 0; row < tap_count; row += 2) {
        const uint8* upper = frame.pixels + clamp_index(top + row, frame.height) * frame.width;
        const uint8* lower = frame.pixels + clamp_index(top + row + 1, frame.height) * frame.width;
        float upper_sum = 0;
        float lower_sum = 0;
#pragma unroll 4
        for (int column = 0; column < tap_count; ++column) {
            float weight = frame.taps[column + 1] + (frame.taps[column] - frame.taps[column + 1]) * fraction_x;
            upper_sum += weight * upper[clamp_index(left + column, frame.width)];
            lower_sum += weight * lower[clamp_index(left + column, frame.width)];
        }
        sum += upper_sum * (frame.taps[row + 1] + (frame.taps[row] - frame.taps[row + 1]) * fraction_y);
        sum += lower_sum * (frame.taps[row + 2] + (frame.taps[row + 1] - frame.taps[row + 2]) * fraction_y);
    }
    return sum;
}

__device__ inline Point add_scaled(Point sum, float factor, Point term) {
    return {sum.x + factor * term.x, sum.y + factor * term.y};
}

// The offset of a sample from the center of a square patch.
__device__ inline Point get_grid_point(int index, int size) {
    return {index % size - (size - 1) / 2.f, index / size - (size - 1) / 2.f};
}

// The weighted sum of `first`, or of its products with `second`.
__device__ inline float sum_weighted(const Workspace& workspace, int count, const float* first,
                                     const float* second = nullptr) {
    float sum = 0;
    for (int index = threadIdx.x; index < count; index += WARP_SIZE)
        sum += workspace.weights[index] * first[index] * (second ? second[index] : 1);
    return sum_over_warp(sum);
}

// Gives `values` a weighted mean of 0 and variance of 1, and returns their standard deviation.
__device__ inline float standardize_patch(const Workspace& workspace, int count, float* values) {
    float mean = sum_weighted(workspace, count, values);
    for (int index = threadIdx.x; index < count; index += WARP_SIZE) values[index] -= mean;
    float deviation = sqrtf(sum_weighted(workspace, count, values, values) + PATCH_VARIANCE_EPSILON);
    for (int index = threadIdx.x; index < count; index += WARP_SIZE) values[index] *= 1 / deviation;
    return deviation;
}

// Fills the weights, the template around `point` and its gradients.
__device__ inline void prepare_template(const BlurredFrame& frame, Point point, float spacing, int size,
                                        Workspace& workspace) {
    int count = size * size;
    int padded_size = size + 2;
    for (int index = threadIdx.x; index < padded_size * padded_size; index += WARP_SIZE) {
        Point offset = get_grid_point(index, padded_size);
        workspace.padded[index] = sample_frame(frame, point.x + spacing * offset.x, point.y + spacing * offset.y);
    }
    __syncwarp();
    float weight_sum = 0;
    for (int index = threadIdx.x; index < count; index += WARP_SIZE) {
        Point offset = get_grid_point(index, size);
        const float* center = workspace.padded + (index / size + 1) * padded_size + index % size + 1;
        workspace.weights[index] = expf(-(square(offset.x) + square(offset.y)) / (2 * square(size / 3.f)));
        workspace.template_values[index] = *center;
        workspace.filter_x[index] = center[1] - center[-1];
        workspace.filter_y[index] = center[padded_size] - center[-padded_size];
        weight_sum += workspace.weights[index];
    }
    weight_sum = sum_over_warp(weight_sum);
    for (int index = threadIdx.x; index < count; index += WARP_SIZE) workspace.weights[index] *= 1 / weight_sum;
    float deviation = standardize_patch(workspace, count, workspace.template_values);
    for (int index = threadIdx.x; index < count; index += WARP_SIZE) {
        workspace.filter_x[index] *= 0.5f / deviation;
        workspace.filter_y[index] *= 0.5f / deviation;
    }
}

// The derivatives of a template sample by the shift, the error of the affine, the gain and the bias.
struct Jacobian {
    float values[PARAMETER_COUNT];
};

__device__ inline Jacobian get_jacobian(const Workspace& workspace, int index, int size) {
    Point offset = get_grid_point(index, size);
    float dx = workspace.filter_x[index];
    float dy = workspace.filter_y[index];
    return {{dx, dy, dx * offset.x, dx * offset.y, dy * offset.x, dy * offset.y, workspace.template_values[index], 1}};
}

// Replaces the gradients by the filters that map a standardized patch to its shift: the first two rows of the inverse
// Hessian, times the Jacobians.
__device__ inline void compute_shift_filters(const MatchingConfig& config, Workspace& workspace) {
    int size = config.refinement_patch_size;
    float hessian[PARAMETER_COUNT][PARAMETER_COUNT] = {};  // its upper triangle
    for (int index = threadIdx.x; index < size * size; index += WARP_SIZE) {
        Jacobian jacobian = get_jacobian(workspace, index, size);
#pragma unroll
        for (int row = 0; row < PARAMETER_COUNT; ++row)
#pragma unroll
            for (int column = row; column < PARAMETER_COUNT; ++column)
                hessian[row][column] += workspace.weights[index] * jacobian.values[row] * jacobian.values[column];
    }
#pragma unroll
    for (int row = 0; row < PARAMETER_COUNT; ++row) {
#pragma unroll
        for (int column = row; column < PARAMETER_COUNT; ++column)
            hessian[row][column] = sum_over_warp(hessian[row][column]);
        hessian[row][row] +=
            row < 2 ? config.refinement_damping : row < 6 ? config.refinement_affine_damping : GAIN_DAMPING;
    }

    // Gaussian elimination needs no pivoting on a positive definite matrix. Every lane solves the same system.
    Point solution[PARAMETER_COUNT] = {{1, 0}, {0, 1}};
#pragma unroll
    for (int pivot = 0; pivot < PARAMETER_COUNT; ++pivot) {
        hessian[pivot][pivot] = __fdividef(1, hessian[pivot][pivot]);
#pragma unroll
        for (int row = pivot + 1; row < PARAMETER_COUNT; ++row) {
            float factor = hessian[pivot][row] * hessian[pivot][pivot];
#pragma unroll
            for (int column = row; column < PARAMETER_COUNT; ++column)
                hessian[row][column] -= factor * hessian[pivot][column];
            solution[row] = add_scaled(solution[row], -factor, solution[pivot]);
        }
    }
#pragma unroll
    for (int row = PARAMETER_COUNT - 1; row >= 0; --row) {
#pragma unroll
        for (int column = row + 1; column < PARAMETER_COUNT; ++column)
            solution[row] = add_scaled(solution[row], -hessian[row][column], solution[column]);
        solution[row] = add_scaled({}, hessian[row][row], solution[row]);
    }

    for (int index = threadIdx.x; index < size * size; index += WARP_SIZE) {
        Jacobian jacobian = get_jacobian(workspace, index, size);
        Point filter = {};
#pragma unroll
        for (int row = 0; row < PARAMETER_COUNT; ++row)
            filter = add_scaled(filter, jacobian.values[row], solution[row]);
        workspace.filter_x[index] = filter.x;
        workspace.filter_y[index] = filter.y;
    }
}

__device__ inline Point apply_affine(Affine affine, Point point) {
    return {affine.ux * point.x + affine.uy * point.y, affine.vx * point.x + affine.vy * point.y};
}

// Sets `displacement` to the motion of `point` that aligns its patch with the template. Returns whether it is valid.
// `axes` maps offsets on the patch's grid to pixels of `frame`.
__device__ inline bool align_patch(const BlurredFrame& frame, Point point, Affine axes, const MatchingConfig& config,
                                   Workspace& workspace, Point& displacement) {
    int size = config.refinement_patch_size;
    int count = size * size;
    Point shift = {};
    for (int iteration = 0; iteration < config.refinement_iteration_count; ++iteration) {
        for (int index = threadIdx.x; index < count; index += WARP_SIZE) {
            Point grid_point = get_grid_point(index, size);
            Point offset = apply_affine(axes, {grid_point.x + shift.x, grid_point.y + shift.y});
            workspace.patch[index] = sample_frame(frame, point.x + offset.x, point.y + offset.y);
        }
        standardize_patch(workspace, count, workspace.patch);
        shift.x -= sum_weighted(workspace, count, workspace.filter_x, workspace.patch);
        shift.y -= sum_weighted(workspace, count, workspace.filter_y, workspace.patch);
    }
    displacement = apply_affine(axes, shift);
    float x = point.x + displacement.x;
    float y = point.y + displacement.y;
    float correlation = sum_weighted(workspace, count, workspace.patch, workspace.template_values);
    bool is_inside = x > 0 && y > 0 && x < frame.width - 1 && y < frame.height - 1;
    bool is_near = square(shift.x) + square(shift.y) < square(config.refinement_max_shift);
    return correlation > config.refinement_min_correlation && is_inside && is_near;
}
}  // namespace refinement

// One warp per keypoint of image 0. If it has a match, sets its guide's `refined_point`: the aligned point where the
// alignment is valid and inside its window, and otherwise the matched keypoint.
KERNEL refine_matches(const MatchInputs* inputs, MatchingConfig config, const MatchState* state,
                      const Correspondence* best, const uint64* claims, Guide* guides) {
    using namespace refinement;
    __shared__ Workspace workspaces[WARPS_PER_BLOCK];
    int row = get_warp_index();
    if (row >= inputs->view0.count) return;
    int index = best[row].is_inlier ? best[row].index : get_guided_index(config, guides[row], claims, row);
    if (index < 0) return;

    Workspace& workspace = workspaces[threadIdx.y];
    const View& view0 = inputs->view0;
    const View& view1 = inputs->view1;
    float frame_ratio =
        fmaxf(view1.frame_scale_x, view1.frame_scale_y) / fmaxf(view0.frame_scale_x, view0.frame_scale_y);
    float zoom = clamp_zoom(state->zoom * frame_ratio);
    float sigma = config.refinement_blur_sigma_px;
    BlurredFrame frame0 = create_blurred_frame(view0, sigma * fmaxf(1 / zoom, 1.f), workspace.taps[0]);
    BlurredFrame frame1 = create_blurred_frame(view1, sigma * fmaxf(zoom, 1.f), workspace.taps[1]);
    Affine affine = scale_affine(guides[row].affine, frame_ratio);
    float spacing = config.refinement_spacing_px * fmaxf(1 / clamp_zoom(compute_zoom(affine)), 1.f);
    prepare_template(frame0, to_frame(view0, view0.points[row]), spacing, config.refinement_patch_size, workspace);
    compute_shift_filters(config, workspace);

    Point point = view1.points[index];
    Point displacement;
    bool is_valid =
        align_patch(frame1, to_frame(view1, point), scale_affine(affine, spacing), config, workspace, displacement);
    Point refined = {point.x + displacement.x / view1.frame_scale_x, point.y + displacement.y / view1.frame_scale_y};
    if (inputs->windows) is_valid &= is_in_window(refined, inputs->windows[row].center, inputs->windows[row].half_size);
    if (threadIdx.x == 0) guides[row].refined_point = is_valid ? refined : point;
}
