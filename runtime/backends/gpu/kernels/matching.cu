// The steps between the stages of a match. Each kernel runs as one block.

struct MatchResult {
    HypothesisSummary best;
    int match_count;
};

// Makes the trial the best hypothesis if it is the first, or if it has more inliers by more than its margin.
SINGLE_BLOCK_KERNEL accept_trial(const MatchInputs* inputs, MatchingConfig config, MatchState* state,
                                 const Correspondence* trial, Correspondence* best) {
    if (state->skips_trial) return;
    int count = inputs->view0.count;
    int required_count = state->has_best ? state->best.inlier_count + state->trial_margin + 1 : 0;
    int putative_count = 0;
    int inlier_count = 0;
    int static_inlier_count = 0;
    int distinctive_count = 0;
    int static_distinctive_count = 0;
    for (int first_row = 0; first_row < count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        Correspondence match = row < count ? trial[row] : Correspondence{};
        bool is_distinctive = match.is_putative && match.ratio < config.distinctive_ratio;
        putative_count += __syncthreads_count(match.is_putative);
        inlier_count += __syncthreads_count(match.is_inlier);
        static_inlier_count += __syncthreads_count(match.is_inlier && match.is_static);
        distinctive_count += __syncthreads_count(is_distinctive);
        static_distinctive_count += __syncthreads_count(is_distinctive && match.is_static);
    }
    if (threadIdx.x == 0) state->seed_count = 0;
    if (inlier_count < required_count) return;
    for (int row = threadIdx.x; row < count; row += SINGLE_BLOCK_SIZE) best[row] = trial[row];
    if (threadIdx.x != 0) return;
    float weight = config.static_match_weight;
    state->has_best = true;
    state->best = {state->trial_sector, putative_count, inlier_count,
                   inlier_count - static_inlier_count + weight * static_inlier_count,
                   distinctive_count - static_distinctive_count + weight * static_distinctive_count};
}

// Starts a trial with a copy of the best hypothesis. Unless `is_mandatory`, it must gain inliers to be accepted.
SINGLE_BLOCK_KERNEL reopen_best_hypothesis(const MatchInputs* inputs, MatchingConfig config, MatchState* state,
                                           bool is_mandatory, const Correspondence* best, Correspondence* trial) {
    for (int row = threadIdx.x; row < inputs->view0.count; row += SINGLE_BLOCK_SIZE) trial[row] = best[row];
    if (threadIdx.x != 0) return;
    state->has_best = !is_mandatory;
    state->skips_trial = false;
    state->trial_sector = state->best.sector;
    state->trial_margin = 0;
    state->seed_count = min(state->best.putative_count, config.max_seed_count);
}

// Writes the two keypoints of each putative match of the trial, for the verifier. Those of image 1 have `angle`.
SINGLE_BLOCK_KERNEL gather_putative_keypoints(const MatchInputs* inputs, const Correspondence* trial, float angle,
                                              Keypoint* keypoints0, Keypoint* keypoints1, int* keypoint_count) {
    int putative_count = 0;
    for (int first_row = 0; first_row < inputs->view0.count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        bool is_putative = row < inputs->view0.count && trial[row].is_putative;
        int output_index = compact_over_block(is_putative, putative_count);
        if (!is_putative) continue;
        Point point0 = to_frame(inputs->view0, inputs->view0.points[row]);
        Point point1 = to_frame(inputs->view1, inputs->view1.points[trial[row].index]);
        keypoints0[output_index] = {point0.x, point0.y, 0, 1, 0, 0, 0};
        keypoints1[output_index] = {point1.x, point1.y, 0, 1, angle, 0, 0};
    }
    if (threadIdx.x == 0) *keypoint_count = putative_count;
}

// Raises the ratios of the trial by the verifier's `probabilities`, of which there is one per putative match.
SINGLE_BLOCK_KERNEL penalize_ratios(const MatchInputs* inputs, MatchingConfig config, const float* probabilities,
                                    Correspondence* trial) {
    int putative_count = 0;
    for (int first_row = 0; first_row < inputs->view0.count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        bool is_putative = row < inputs->view0.count && trial[row].is_putative;
        int input_index = compact_over_block(is_putative, putative_count);
        if (is_putative) trial[row].ratio *= 1 + config.verifier_weight * (1 - probabilities[input_index]);
    }
}

// Writes the inliers and the guided matches, in the order of image 0. `guides` is null if there was no guided stage.
// If `is_refined`, a guided match must end within `inlier_radius_px` of its predicted position.
SINGLE_BLOCK_KERNEL collect_matches(const MatchInputs* inputs, MatchingConfig config, const MatchState* state,
                                    const Correspondence* best, const Guide* guides, const uint64* claims,
                                    bool is_refined, float inlier_radius_px, MatchResult* result, float* points0,
                                    float* points1, int64* indices, float* scores) {
    int match_count = 0;
    for (int first_row = 0; first_row < inputs->view0.count; first_row += SINGLE_BLOCK_SIZE) {
        int row = first_row + threadIdx.x;
        int index = -1;
        if (row < inputs->view0.count && best[row].is_inlier) {
            index = best[row].index;
        } else if (row < inputs->view0.count && guides) {
            index = get_guided_index(config, guides[row], claims, row);
            float radius = inlier_radius_px * inputs->view1.threshold_scale;
            if (is_refined && !is_within_radius(guides[row].refined_point, guides[row].position, radius)) index = -1;
        }
        int output_index = compact_over_block(index >= 0, match_count);
        if (index < 0) continue;
        Point point0 = inputs->view0.points[row];
        Point point1 = is_refined ? guides[row].refined_point : inputs->view1.points[index];
        points0[2 * output_index] = point0.x;
        points0[2 * output_index + 1] = point0.y;
        points1[2 * output_index] = point1.x;
        points1[2 * output_index + 1] = point1.y;
        indices[2 * output_index] = row;
        indices[2 * output_index + 1] = index;
        scores[output_index] = best[row].is_inlier ? best[row].similarity : guides[row].similarity;
    }
    if (threadIdx.x == 0) *result = {state->best, match_count};
}
