// Local affine motion: the consensus, and the prediction of positions. `train/ops/consensus.py` is the reference.

// The weights of the seeds in one iteration of IRLS.
struct SeedWeights {
    const Seed* seeds;
    const float* residuals;  // of the previous iteration, in pixels; null in the first
    float scale_px;          // of the previous iteration
    float lenient_scale_px;  // of the weights in the mean residual
};

namespace consensus {
// A match (x, y) -> (u, v). Inside a fit it is centered on the mean of the seeds, and measured in seed radii.
struct Match {
    float x, y, u, v;
};

// The weighted sums of a least-squares fit.
struct Moments {
    float weight, x, y, u, v, xx, xy, yy, ux, uy, vx, vy;

    __device__ void add(Match match, float match_weight) {
        float weighted_x = match_weight * match.x;
        float weighted_y = match_weight * match.y;
        weight += match_weight;
        x += weighted_x;
        y += weighted_y;
        u += match_weight * match.u;
        v += match_weight * match.v;
        xx += weighted_x * match.x;
        xy += weighted_x * match.y;
        yy += weighted_y * match.y;
        ux += weighted_x * match.u;
        uy += weighted_y * match.u;
        vx += weighted_x * match.v;
        vy += weighted_y * match.v;
    }

    // Returns the weighted means over all lanes. `weight` stays a sum.
    __device__ Moments average_over_warp() const {
        float total = sum_over_warp(weight);
        float factor = 1 / fmaxf(total, MIN_TOTAL_WEIGHT);
        auto average = [factor](float sum) { return sum_over_warp(sum) * factor; };
        return {total,       average(x),  average(y),  average(u),  average(v),  average(xx),
                average(xy), average(yy), average(ux), average(uy), average(vx), average(vy)};
    }
};

struct LocalMotion {
    Point position;
    Affine affine;
    Affine global_affine;
    float total_weight;
    float mean_residual;
};

// The damping pulls the result toward `prior`.
__device__ inline Affine solve_affine(const Moments& mean, Affine prior) {
    float xx = mean.xx - mean.x * mean.x + AFFINE_DAMPING;
    float xy = mean.xy - mean.x * mean.y;
    float yy = mean.yy - mean.y * mean.y + AFFINE_DAMPING;
    float ux = mean.ux - mean.u * mean.x + AFFINE_DAMPING * prior.ux;
    float uy = mean.uy - mean.u * mean.y + AFFINE_DAMPING * prior.uy;
    float vx = mean.vx - mean.v * mean.x + AFFINE_DAMPING * prior.vx;
    float vy = mean.vy - mean.v * mean.y + AFFINE_DAMPING * prior.vy;
    Affine product = {ux * yy - uy * xy, uy * xx - ux * xy, vx * yy - vy * xy, vy * xx - vx * xy};
    return scale_affine(product, 1 / fmaxf(xx * yy - xy * xy, MIN_DETERMINANT));
}

// The Geman-McClure weight.
__device__ inline float compute_robust_weight(float residual, float scale) {
    return __fdividef(1, square(1 + square(__fdividef(residual, scale))));
}

// One warp fits the seeds around the match (`point0`, `point1`). For a prediction, distances are measured in image 0
// alone, and the prior is the affine that fits all seeds.
template <bool IS_PREDICTION>
__device__ inline LocalMotion fit_local_affine(Point point0, Point point1, const SeedWeights& weights, int seed_count,
                                               float seed_radius) {
    Match center = {};
#pragma unroll 4
    for (int index = threadIdx.x; index < seed_count; index += WARP_SIZE) {
        const Seed& seed = weights.seeds[index];
        center = {center.x + seed.point0.x, center.y + seed.point0.y, center.u + seed.point1.x,
                  center.v + seed.point1.y};
    }
    center = {sum_over_warp(center.x) / seed_count, sum_over_warp(center.y) / seed_count,
              sum_over_warp(center.u) / seed_count, sum_over_warp(center.v) / seed_count};
    float factor = 1 / seed_radius;
    auto normalize = [&](Point source, Point target) {
        return Match{(source.x - center.x) * factor, (source.y - center.y) * factor, (target.x - center.u) * factor,
                     (target.y - center.v) * factor};
    };

    Match target = normalize(point0, point1);
    Moments local = {};
    Moments global = {};
    float lenient_weight_sum = 0;
    float residual_sum = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < seed_count; index += WARP_SIZE) {
        Seed seed = weights.seeds[index];
        float residual = weights.residuals ? weights.residuals[index] : 0;
        // Differences are taken before the scaling, so that a seed's weight for its own match is exactly 0.
        float squared_distance = square(seed.point0.x - point0.x) + square(seed.point0.y - point0.y);
        if (!IS_PREDICTION) squared_distance += square(seed.point1.x - point1.x) + square(seed.point1.y - point1.y);
        squared_distance *= factor * factor;
        float spatial_weight = squared_distance * square(square(__fdividef(1, 1 + squared_distance)));
        float weight = seed.prior * compute_robust_weight(residual, weights.scale_px);
        float lenient_weight = spatial_weight * seed.prior * compute_robust_weight(residual, weights.lenient_scale_px);
        Match match = normalize(seed.point0, seed.point1);
        local.add(match, spatial_weight * weight);
        if (IS_PREDICTION) global.add(match, weight);
        lenient_weight_sum += lenient_weight;
        residual_sum += lenient_weight * residual;
    }

    LocalMotion motion = {};
    if (IS_PREDICTION) motion.global_affine = solve_affine(global.average_over_warp(), {});
    Moments mean = local.average_over_warp();
    motion.affine = solve_affine(mean, motion.global_affine);
    float dx = target.x - mean.x;
    float dy = target.y - mean.y;
    motion.position = {(mean.u + motion.affine.ux * dx + motion.affine.uy * dy) * seed_radius + center.u,
                       (mean.v + motion.affine.vx * dx + motion.affine.vy * dy) * seed_radius + center.v};
    motion.total_weight = mean.weight;
    motion.mean_residual = sum_over_warp(residual_sum) / (sum_over_warp(lenient_weight_sum) + 1e-12f);
    return motion;
}

__device__ inline float compute_distance(Point first, Point second) {
    return sqrtf(square(first.x - second.x) + square(first.y - second.y));
}

__device__ inline Point read_scaled_point(const View& view, int index) {
    return {view.points[index].x / view.threshold_scale, view.points[index].y / view.threshold_scale};
}
}  // namespace consensus

// One warp per keypoint of image 0. The putative matches of lowest ratio become the seeds, in that order.
KERNEL select_consensus_seeds(const MatchInputs* inputs, MatchingConfig config, const MatchState* state,
                              const Correspondence* trial, Seed* seeds) {
    using namespace consensus;
    int row = get_warp_index();
    int count = inputs->view0.count;
    if (state->skips_trial || row >= count || !trial[row].is_putative) return;
    Correspondence match = trial[row];
    uint64 key = make_key(-match.ratio, row);
    int rank = 0;
#pragma unroll 8
    for (int other = threadIdx.x; other < count; other += WARP_SIZE)
        rank += trial[other].is_putative & (make_key(-trial[other].ratio, other) > key);
    rank = sum_over_warp(rank);
    if (threadIdx.x != 0 || rank >= config.max_seed_count) return;
    float prior = clamp_float((1 - match.ratio) / (1 - config.always_accept_ratio), 0, 1);
    seeds[rank] = {read_scaled_point(inputs->view0, row), read_scaled_point(inputs->view1, match.index), prior};
}

// One block. Evenly spaced inliers of the best hypothesis become the seeds; under a rotation, no static ones. It also
// prepares the guided search.
SINGLE_BLOCK_KERNEL select_guide_seeds(const MatchInputs* inputs, MatchingConfig config, MatchState* state,
                                       const Correspondence* best, bool* is_matched, uint64* claims, Seed* seeds) {
    using namespace consensus;
    for (int index = threadIdx.x; index < inputs->view1.count; index += SINGLE_BLOCK_SIZE) {
        is_matched[index] = false;
        claims[index] = 0;
    }
    auto is_eligible = [&](int row) {
        return row < inputs->view0.count && best[row].is_inlier && !(state->best.sector && best[row].is_static);
    };
    int eligible_count = 0;
    for (int first_row = 0; first_row < inputs->view0.count; first_row += SINGLE_BLOCK_SIZE)
        compact_over_block(is_eligible(first_row + threadIdx.x), eligible_count);
    int seed_count = min(eligible_count, config.max_guide_match_count);

    int ranked_count = 0;
    for (int first_row = 0; first_row < inputs->view0.count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        uint64 scaled_rank = uint64(compact_over_block(is_eligible(row), ranked_count)) * seed_count;
        if (row >= inputs->view0.count || !best[row].is_inlier) continue;
        int index = best[row].index;
        is_matched[index] = true;
        if (!is_eligible(row) || int(scaled_rank % eligible_count) >= seed_count) continue;
        seeds[scaled_rank / eligible_count] = {read_scaled_point(inputs->view0, row),
                                               read_scaled_point(inputs->view1, index), 1};
    }
    if (threadIdx.x == 0) state->seed_count = seed_count;
}

// One iteration of IRLS, with one warp per seed.
KERNEL compute_seed_residuals(MatchingConfig config, const MatchState* state, SeedWeights weights, bool is_prediction,
                              float* residuals) {
    using namespace consensus;
    int seed_count = state->seed_count;
    if (get_warp_index() >= seed_count) return;
    Seed seed = weights.seeds[get_warp_index()];
    float radius = config.seed_radius_px;
    Point position = is_prediction
                         ? fit_local_affine<true>(seed.point0, seed.point1, weights, seed_count, radius).position
                         : fit_local_affine<false>(seed.point0, seed.point1, weights, seed_count, radius).position;
    if (threadIdx.x == 0) residuals[get_warp_index()] = compute_distance(position, seed.point1);
}

// One warp per keypoint of image 0. Sets the inliers of the trial.
KERNEL filter_by_local_affine(const MatchInputs* inputs, MatchingConfig config, const MatchState* state,
                              SeedWeights weights, Correspondence* trial) {
    using namespace consensus;
    int row = get_warp_index();
    if (state->skips_trial || row >= inputs->view0.count) return;
    float ratio = trial[row].ratio;
    bool is_inlier = trial[row].is_putative;
    if (is_inlier && !(ratio < config.always_accept_ratio)) {
        Point point1 = read_scaled_point(inputs->view1, trial[row].index);
        LocalMotion motion = fit_local_affine<false>(read_scaled_point(inputs->view0, row), point1, weights,
                                                     state->seed_count, config.seed_radius_px);
        float growth = expf(config.tolerance_growth_rate * fmaxf(config.tolerance_growth_ratio - ratio, 0.f));
        float tolerance = (config.inlier_tolerance_px + config.local_residual_weight * motion.mean_residual) * growth;
        bool is_consistent = compute_distance(motion.position, point1) < tolerance && ratio < 1;
        is_inlier = motion.total_weight > config.min_seed_weight ? is_consistent : ratio < config.unsupported_max_ratio;
    }
    if (threadIdx.x == 0) trial[row].is_inlier = is_inlier;
}

// One thread per keypoint of image 0. Sets the inliers of the trial by the plain ratio test.
KERNEL filter_by_ratio(const MatchInputs* inputs, const MatchState* state, Correspondence* trial) {
    int row = get_thread_x();
    if (state->skips_trial || row >= inputs->view0.count) return;
    trial[row].is_inlier = trial[row].is_putative && trial[row].ratio < inputs->max_ratio;
}

// One warp per keypoint of image 0. Initializes its guide with the motion of the seeds around it.
KERNEL predict_positions(const MatchInputs* inputs, MatchingConfig config, MatchState* state, SeedWeights weights,
                         Guide* guides) {
    using namespace consensus;
    int row = get_warp_index();
    if (row >= inputs->view0.count) return;
    Guide guide = {};
    guide.index = -1;
    if (int seed_count = state->seed_count) {
        Point point = read_scaled_point(inputs->view0, row);
        LocalMotion motion = fit_local_affine<true>(point, point, weights, seed_count, config.seed_radius_px);
        float scale1 = inputs->view1.threshold_scale;
        float scale_ratio = scale1 / inputs->view0.threshold_scale;
        guide.position = {motion.position.x * scale1, motion.position.y * scale1};
        guide.affine = scale_affine(motion.affine, scale_ratio);
        guide.is_supported =
            motion.total_weight > config.min_seed_weight && motion.mean_residual < config.max_local_residual_px;
        if (row == 0 && threadIdx.x == 0) state->zoom = compute_zoom(motion.global_affine) * scale_ratio;
    }
    if (threadIdx.x == 0) guides[row] = guide;
}
