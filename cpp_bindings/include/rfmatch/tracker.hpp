// Tracker, the counterpart of Python's runtime.Tracker.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "rfmatch/matcher.hpp"

namespace rfmatch {

// The tracks that are visible in one frame, by ascending id.
struct Tracks {
    Features features;               // each point, with the descriptor of the last keypoint that was detected on it
    std::vector<std::int64_t> ids;   // an id is never used for a second track
    std::vector<std::int64_t> ages;  // the number of earlier frames in which the track was visible
    Matches matches;                 // from the last frame that had tracks; `scores` are correlations of pixels

    const std::vector<Point>& points() const { return features.keypoints; }
    std::size_t size() const { return ids.size(); }
};

struct TrackerOptions {
    // A point moves at most this many pixels a frame along x and along y, from its guess if it has one.
    std::optional<float> radius = {};
    // A track that is not found stays hidden for up to this many consecutive frames, and can return under its id.
    int max_missed_frames = 3;
};

// Follows points through the frames of one camera, at sub-pixel accuracy. Use it from one thread at a time.
class Tracker {
public:
    // The `max_keypoints` of `matcher` bounds the number of visible tracks. Throws InputError for an invalid option.
    explicit Tracker(const Matcher& matcher, const TrackerOptions& options = {});
    Tracker(Tracker&&) noexcept;
    Tracker& operator=(Tracker&&) noexcept;
    ~Tracker();

    // Advances to `image`, and returns the tracks that are visible in it. A track is neither started nor found where
    // `mask` is zero. `guess` is where each point of the last result that had tracks is expected, or NaN for none; it
    // requires a `radius`. Throws InputError for an invalid argument, and then leaves the tracks as they were.
    Tracks update(ImageView image, std::optional<ImageView> mask = {}, const std::vector<Point>& guess = {});

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace rfmatch
