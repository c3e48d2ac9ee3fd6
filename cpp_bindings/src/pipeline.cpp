#include "pipeline.hpp"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numeric>

#include "validation.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::matching;
using core::dense::POLAR_SECTOR_COUNT;

constexpr int KEYPOINTS_PER_CELL = 4;  // when they are spread

kernels::FeatureSet create_feature_set(const Features& features, bool requires_frame) {
    GrayView frame{};
    if (requires_frame && !features.frame.empty()) frame = as_array(features.frame, features.frame_width);
    return {as_array(features.keypoints),
            as_array(features.descriptors, features.dimensions),
            frame,
            features.width,
            features.height,
            features.is_single_image};
}

Matches swap_images(const Matches& matches) {
    std::vector<std::size_t> order(matches.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](std::size_t left, std::size_t right) {
        return matches.indices[left][1] < matches.indices[right][1];
    });
    Matches swapped;
    for (const std::size_t row : order) {
        swapped.points0.push_back(matches.points1[row]);
        swapped.points1.push_back(matches.points0[row]);
        swapped.indices.push_back({matches.indices[row][1], matches.indices[row][0]});
        swapped.scores.push_back(matches.scores[row]);
    }
    swapped.roll = std::fmod(360 - matches.roll, 360.f);
    return swapped;
}

// Returns the circular mean of the change in the matched keypoints' angles, in degrees, to the nearest sector.
float estimate_pattern_rotation(const Features& features0, const Features& features1, const Matches& matches) {
    std::complex<double> sum;
    for (const auto& [index0, index1] : matches.indices) {
        sum += std::polar(1.0, static_cast<double>(features1.angles[index1]) - features0.angles[index0]);
    }
    return std::rint(std::arg(sum) / (2 * M_PI) * POLAR_SECTOR_COUNT) * 360 / POLAR_SECTOR_COUNT;
}

void resize_matches(Matches& matches, std::size_t count) {
    matches.points0.resize(count);
    matches.points1.resize(count);
    matches.indices.resize(count);
    matches.scores.resize(count);
}

}  // namespace

void resize_features(Features& features, std::size_t count) {
    features.keypoints.resize(count);
    features.scores.resize(count);
    features.descriptors.resize(count * features.dimensions);
    features.sizes.resize(count);
    features.angles.resize(count);
}

Pipeline::Pipeline(const std::filesystem::path& bundle_directory, const Options& matcher_options)
    : options(resolve_options(matcher_options)),
      bundle(bundle_directory),
      pool(options.threads),
      extractor_(bundle, options, pool) {}

Features Pipeline::allocate_features(int width, int height, std::size_t count) const {
    Features features;
    features.dimensions = bundle.descriptor_dim;
    features.width = width;
    features.height = height;
    features.model = bundle.name;
    features.weights = bundle.feature_id;
    resize_features(features, count);
    return features;
}

Features Pipeline::create_features(Frame frame, Extraction extraction) const {
    Features features = allocate_features(frame.image_size.width, frame.image_size.height, 0);
    features.keypoints = std::move(extraction.keypoints.points);
    features.scores = std::move(extraction.keypoints.scores);
    features.descriptors = std::move(extraction.descriptors);
    features.sizes = std::move(extraction.keypoints.scales);
    features.angles = std::move(extraction.keypoints.angles);
    rescale_points(features.keypoints, frame.size, frame.image_size);
    const float downscale_factor = frame.get_downscale_factor();
    for (float& size : features.sizes) size *= downscale_factor;
    if (bundle.requires_frame()) {
        features.frame = std::move(frame.gray);
        features.frame_width = frame.size.width;
        features.frame_height = frame.size.height;
    }
    return features;
}

Features Pipeline::extract(Frame frame, int max_keypoints, bool spread) const {
    const auto [width, height] = frame.size;
    if (std::min(width, height) <= 2 * bundle.selection.border) {
        return create_features(std::move(frame), {Keypoints({}), {}});
    }
    const double cell_area = static_cast<double>(width) * height * KEYPOINTS_PER_CELL / max_keypoints;
    const int cell_size = spread ? std::lrint(std::sqrt(cell_area)) : 0;
    Extraction extraction = extractor_.extract(frame, {max_keypoints, cell_size});
    return create_features(std::move(frame), std::move(extraction));
}

Features Pipeline::describe(Frame frame, const std::vector<Point>& points, const std::vector<float>& sizes,
                            const std::vector<float>& angles) const {
    if (points.empty()) return create_features(std::move(frame), {Keypoints({}), {}});
    auto frame_points = points;
    rescale_points(frame_points, frame.image_size, frame.size);
    auto scales = sizes;
    for (float& scale : scales) {
        scale = std::min(std::max(scale / frame.get_downscale_factor(), 1.f), bundle.pattern.max_scale);
    }
    Extraction extraction = extractor_.describe(frame, std::move(frame_points), std::move(scales), angles);
    Features features = create_features(std::move(frame), std::move(extraction));
    features.keypoints = points;
    return features;
}

Matches Pipeline::match(const Features& features0, const Features& features1, const SearchWindow& window,
                        bool refine) const {
    validate_features(features0);
    validate_features(features1);
    validate_same_model(features0, features1);
    if (features0.size() == 0 || features1.size() == 0) return {};
    if (window.centers.empty() && features0.is_single_image && !features1.is_single_image) {
        // A map can contain one point several times. As candidates, those would fail each other's ratio test.
        return swap_images(run_matching(features1, features0, window, refine));
    }
    Matches matches = run_matching(features0, features1, window, refine);
    if (features0.is_single_image && features1.is_single_image) {
        matches.roll = std::fmod(360 + matches.roll + estimate_pattern_rotation(features0, features1, matches), 360.f);
    }
    return matches;
}

Matches Pipeline::run_matching(const Features& features0, const Features& features1, const SearchWindow& window,
                               bool refine) const {
    kernels::MatchProblem problem{};
    problem.config = bundle.matching;
    problem.features0 = create_feature_set(features0, bundle.requires_frame());
    problem.features1 = create_feature_set(features1, bundle.requires_frame());
    problem.window_centers = as_array(window.centers);
    problem.window_half_sizes = as_array(window.half_sizes);
    problem.sector_count = get_sector_count();
    problem.ratio = options.ratio.value_or(0);
    problem.verify = options.verify && bundle.verifier_pattern;
    problem.refine = refine;
    const std::int64_t byte_count = kernels::get_matching_workspace_size(problem);
    if (byte_count < 0) throw InputError("the shapes of the features and of the search windows disagree");
    const auto workspace = matching_workspaces_.acquire(byte_count);

    std::int64_t stage = kernels::start_matching(pool.get_handle(), problem, workspace->get_view());
    if (stage == kernels::STAGE_TILT) stage = retry_tilted(problem, features0, *workspace);
    const double turns =
        static_cast<double>(kernels::get_sector(problem, workspace->get_view())) / problem.sector_count;
    if (stage == kernels::STAGE_VERIFY) verify_matches(problem, 2 * M_PI * turns, *workspace);

    Matches matches;
    matches.roll = 360 * turns;
    resize_matches(matches, std::min(features0.size(), features1.size()));
    resize_matches(matches, kernels::finish_matching(pool.get_handle(), problem, as_array(matches.points0),
                                                     as_array(matches.points1), as_array(matches.indices),
                                                     as_array(matches.scores), workspace->get_view()));
    return matches;
}

std::int64_t Pipeline::retry_tilted(const kernels::MatchProblem& problem, const Features& features0,
                                    const Buffer& workspace) const {
    Keypoints keypoints(features0.keypoints);
    keypoints.angles = features0.angles;
    kernels::get_tilt_keypoints(problem.features0, as_array(features0.sizes), bundle.pattern.max_scale,
                                as_array(keypoints.points), as_array(keypoints.scales));
    std::vector<core::sampling::Transform> transforms(problem.config.tilt_count);
    kernels::get_tilt_transforms(problem.config, {&transforms[0].xx, {problem.config.tilt_count, 2, 2}});
    const auto variants = extractor_.describe_tilted(problem.features0.frame, keypoints, transforms);
    return kernels::retry_tilted(pool.get_handle(), problem,
                                 as_array(variants, features0.size(), bundle.descriptor_dim), workspace.get_view());
}

void Pipeline::verify_matches(const kernels::MatchProblem& problem, float angle, const Buffer& workspace) const {
    Keypoints keypoints0(std::vector<Point>(problem.features0.keypoints.shape[0]));
    Keypoints keypoints1 = keypoints0;
    const std::int64_t count = kernels::get_verifier_pairs(problem, as_array(keypoints0.points),
                                                           as_array(keypoints1.points), workspace.get_view());
    if (count == 0) return;
    keypoints0.resize(count);
    keypoints1.resize(count);
    keypoints1.angles.assign(count, angle);
    const auto probabilities =
        extractor_.verify(problem.features0.frame, keypoints0, problem.features1.frame, keypoints1);
    kernels::apply_verifier(problem, as_array(probabilities), workspace.get_view());
}

}  // namespace rfmatch
