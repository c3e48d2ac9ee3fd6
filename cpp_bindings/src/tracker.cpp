// The host side of kernels/tracking/, as in runtime/tracker.py.
#include "rfmatch/tracker.hpp"

#include <algorithm>
#include <cmath>

#include "pipeline.hpp"
#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::tracking;

constexpr int MAX_MISSED_FRAMES_LIMIT = 1'000'000;

kernels::KeypointArrays get_keypoint_arrays(Features& features) {
    return {as_array(features.keypoints), as_array(features.scores),
            as_array(features.descriptors, features.dimensions), as_array(features.sizes), as_array(features.angles)};
}

}  // namespace

struct Tracker::State {
    std::shared_ptr<const Pipeline> pipeline;
    TrackerOptions options;
    Buffer tracks;
    Buffer workspace;
    kernels::Tracker handle;
    std::vector<Point> last_points;  // of the last result that had any track
    Size last_image_size;

    void validate_guess(const std::vector<Point>& guess) const {
        if (guess.empty()) return;
        if (!options.radius) throw InputError("guess requires a Tracker with a radius, but it has none");
        if (!last_points.empty() && guess.size() != last_points.size()) {
            throw InputError(join_text("guess has ", guess.size(), " points, expected one for each of the ",
                                       last_points.size(), " tracks"));
        }
        for (const auto [x, y] : guess) {
            if (std::isinf(x) || std::isinf(y)) throw InputError("guess must be finite or NaN, got infinity");
        }
    }

    // Matches some of the live tracks with the keypoints of the next frame.
    Matches match_tracks(const Features& features, const std::vector<Point>& guess) {
        Features queries =
            pipeline->allocate_features(last_image_size.width, last_image_size.height, kernels::MAX_QUERY_COUNT);
        MatchOptions window{std::vector<Point>(queries.size()), std::vector<float>(queries.size()), false};
        const auto count =
            kernels::select_queries(handle, as_array(guess), options.radius.value_or(0), get_keypoint_arrays(queries),
                                    as_array(window.guess), as_array(window.radius));
        resize_features(queries, count);
        window.guess.resize(options.radius ? count : 0);
        window.radius.resize(window.guess.size());
        return pipeline->match(queries, features, create_guess_window(queries, features, window), false);
    }
};

Tracker::Tracker(const Matcher& matcher, const TrackerOptions& options) : state_(std::make_unique<State>()) {
    if (options.radius) validate_positive(*options.radius, "radius");
    validate_range(options.max_missed_frames, 0, MAX_MISSED_FRAMES_LIMIT, "max_missed_frames");
    state_->pipeline = matcher.pipeline_;
    state_->options = options;
    const int max_track_count = matcher.pipeline_->options.max_keypoints;
    const int dimension = matcher.pipeline_->bundle.descriptor_dim;
    const auto bytes = state_->tracks.resize(kernels::get_state_size(max_track_count, dimension));
    std::fill_n(bytes.data, bytes.shape[0], 0);
    state_->handle = {bytes, max_track_count, dimension, options.max_missed_frames};
}

Tracker::Tracker(Tracker&&) noexcept = default;
Tracker& Tracker::operator=(Tracker&&) noexcept = default;
Tracker::~Tracker() = default;

Tracks Tracker::update(ImageView image, std::optional<ImageView> mask, const std::vector<Point>& guess) {
    state_->validate_guess(guess);
    const Pipeline& pipeline = *state_->pipeline;
    const int capacity = pipeline.options.max_keypoints;
    const Frame frame = preprocess_image(pipeline.pool.get_handle(), image, mask, pipeline.options);
    Features features = pipeline.extract(frame, capacity, pipeline.options.spread);
    Matches keypoint_matches = state_->match_tracks(features, guess);

    Tracks tracks;
    tracks.features = pipeline.allocate_features(image.width, image.height, capacity);
    tracks.ids.resize(capacity);
    tracks.ages.resize(capacity);
    std::vector<std::int64_t> previous_rows(capacity);
    std::vector<float> correlations(capacity);
    const kernels::TrackedFrame input{frame.get_gray(), frame.get_mask(), image.width, image.height,
                                      get_keypoint_arrays(features)};
    const kernels::TrackArrays output{get_keypoint_arrays(tracks.features), as_array(tracks.ids), as_array(tracks.ages),
                                      as_array(previous_rows), as_array(correlations)};
    const auto workspace =
        state_->workspace.resize(kernels::get_workspace_size(capacity, frame.size.height, frame.size.width));
    const auto count = kernels::update_tracks(pipeline.pool.get_handle(), pipeline.bundle.matching, state_->handle,
                                              input, as_array(keypoint_matches.indices), output, workspace);

    resize_features(tracks.features, count);
    tracks.features.frame = std::move(features.frame);
    tracks.features.frame_width = features.frame_width;
    tracks.features.frame_height = features.frame_height;
    tracks.ids.resize(count);
    tracks.ages.resize(count);
    tracks.matches.roll = keypoint_matches.roll;
    for (std::int64_t row = 0; row < count; ++row) {
        if (previous_rows[row] < 0) continue;
        tracks.matches.points0.push_back(state_->last_points.at(previous_rows[row]));
        tracks.matches.points1.push_back(tracks.points()[row]);
        tracks.matches.indices.push_back({previous_rows[row], row});
        tracks.matches.scores.push_back(correlations[row]);
    }
    if (count > 0) {
        state_->last_points = tracks.points();
        state_->last_image_size = frame.image_size;
    }
    return tracks;
}

}  // namespace rfmatch
