// A loaded model, and the steps around the kernels that runtime/pipeline/ performs in Python.
#pragma once

#include "extractor.hpp"
#include "windows.hpp"

namespace rfmatch {

// Sets the number of keypoints of `features` to `count`.
void resize_features(Features& features, std::size_t count);

// Matcher, Tracker and KeyframeIndex share it. It is thread-safe.
class Pipeline {
public:
    Pipeline(const std::filesystem::path& bundle_directory, const Options& matcher_options);

    // Returns the features of `frame`, which keep its pixels if the model's matching reads them.
    Features extract(Frame frame, int max_keypoints, bool spread) const;
    Features describe(Frame frame, const std::vector<Point>& points, const std::vector<float>& sizes,
                      const std::vector<float>& angles) const;
    // Throws InputError or ModelError if the two feature sets are invalid or incompatible.
    Matches match(const Features& features0, const Features& features1, const SearchWindow& window, bool refine) const;

    // Returns this model's features of an image of `width` x `height`, with `count` keypoints of zeros.
    Features allocate_features(int width, int height, std::size_t count) const;
    // Returns the number of rotations to search.
    int get_sector_count() const { return options.upright ? 1 : bundle.sector_count; }

    const Options options;
    const Bundle bundle;
    const ThreadPool pool;

private:
    Features create_features(Frame frame, Extraction extraction) const;
    Matches run_matching(const Features& features0, const Features& features1, const SearchWindow& window,
                         bool refine) const;
    std::int64_t retry_tilted(const core::matching::MatchProblem& problem, const Features& features0,
                              const Buffer& workspace) const;
    void verify_matches(const core::matching::MatchProblem& problem, float angle, const Buffer& workspace) const;

    const Extractor extractor_;
    WorkspacePool matching_workspaces_;
};

}  // namespace rfmatch
