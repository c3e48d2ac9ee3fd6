// The state of one match. `train/reference_matching.py` is the reference.
//
// A CUDA graph cannot branch, so it contains every stage that a pair may need, with grids that cover the capacity of
// the buffers. The kernels read the counts from `MatchInputs`, and return at once if `MatchState` skips their stage.
//
// A hypothesis is an array with one `Correspondence` per keypoint of image 0. A stage fills the trial hypothesis,
// which then replaces the best one if it has more inliers.

// `runtime.core.config.MatchingConfig` documents the fields.
struct MatchingConfig {
    float distinctive_ratio;
    float min_second_similarity;
    int window_probe_count;
    float static_radius_px;
    float static_match_weight;
    int max_rotation_margin;
    float skip_rotation_min_fraction;
    int rotation_query_count;
    int rotation_candidate_count;
    float rotation_inverse_temperature;
    float verifier_weight;
    int max_seed_count;
    float seed_radius_px;
    float min_seed_weight;
    float inlier_tolerance_px;
    float local_residual_weight;
    float tolerance_growth_rate;
    float tolerance_growth_ratio;
    float always_accept_ratio;
    float unsupported_max_ratio;
    int max_guide_match_count;
    float max_local_residual_px;
    float guided_min_similarity;
    int refinement_patch_size;
    float refinement_spacing_px;
    float refinement_blur_sigma_px;
    int refinement_iteration_count;
    float refinement_damping;
    float refinement_affine_damping;
    float refinement_max_shift;
    float refinement_min_correlation;
};

// One side of the match.
struct View {
    const float* descriptors;  // of unit length
    const Point* points;       // in image pixels
    const uint8* frame;        // null unless a stage reads it
    int count;
    int frame_width;
    int frame_height;
    float frame_scale_x;  // frame pixels per image pixel
    float frame_scale_y;
    float threshold_scale;  // multiplies the thresholds in pixels
};

struct Window {
    Point center;
    Point half_size;
};

struct MatchInputs {
    View view0;
    View view1;
    const Window* windows;  // one per keypoint of image 0, or null
    float max_ratio;        // of the plain ratio test
};

struct Correspondence {
    int index;  // of the nearest keypoint of image 1, or -1
    float similarity;
    float second_similarity;
    float ratio;
    bool is_putative;  // it has kept its neighbor in the one-to-one assignment
    bool is_static;    // its neighbor is at its own position
    bool is_inlier;
};

// A static match counts `static_match_weight` in the weighted counts.
struct HypothesisSummary {
    int sector;
    int putative_count;
    int inlier_count;
    float weighted_inlier_count;
    float weighted_distinctive_count;
};

// A match starts with all of it zero.
struct MatchState {
    HypothesisSummary best;
    bool has_best;
    bool skips_trial;
    int trial_sector;
    int trial_margin;  // the trial must have more than this many more inliers than the best hypothesis
    int seed_count;
    int vote_query_count;
    int vote_candidate_count;
    float zoom;  // of image 1 against image 0
};

// A match to which local affine motions are fitted, in pixels divided by the threshold scale.
struct Seed {
    Point point0;
    Point point1;
    float prior;
};

// A 2x2 matrix: the derivatives of (u, v) in image 1 by (x, y) in image 0.
struct Affine {
    float ux;
    float uy;
    float vx;
    float vy;
};

// What the guided stage adds for a keypoint of image 0, in image pixels.
struct Guide {
    Point position;  // predicted, in image 1
    Affine affine;
    bool is_supported;
    int index;  // the nearest unmatched keypoint around `position`, or -1
    float similarity;
    Point refined_point;
};

__device__ inline bool is_in_window(Point point, Point center, Point half_size) {
    return fabsf(point.x - center.x) <= half_size.x && fabsf(point.y - center.y) <= half_size.y;
}

__device__ inline bool is_within_radius(Point point, Point center, float radius) {
    return is_in_window(point, center, {radius, radius});
}

__device__ inline Point to_frame(const View& view, Point point) {
    return {point.x * view.frame_scale_x + (view.frame_scale_x - 1) / 2,
            point.y * view.frame_scale_y + (view.frame_scale_y - 1) / 2};
}

__device__ inline float compute_zoom(Affine affine) {
    return sqrtf(fabsf(affine.ux * affine.vy - affine.uy * affine.vx));
}

__device__ inline Affine scale_affine(Affine affine, float factor) {
    return {affine.ux * factor, affine.uy * factor, affine.vx * factor, affine.vy * factor};
}

// Returns the keypoint of image 1 that the guided search matches with `row`, or -1.
__device__ inline int get_guided_index(const MatchingConfig& config, const Guide& guide, const uint64* claims,
                                       int row) {
    bool is_similar = guide.index >= 0 && guide.similarity > config.guided_min_similarity;
    return is_similar && get_key_index(claims[guide.index]) == row ? guide.index : -1;
}
