// Chains the stages of kernels/extraction.py and the bundle's graphs, as runtime/backends/cpu/backend.py does.
#pragma once

#include "bundle.hpp"
#include "frame.hpp"
#include "host.hpp"
#include "network.hpp"

namespace rfmatch {

using GrayView = core::Array<const std::uint8_t, 2>;

// Keypoints in frame pixels.
struct Keypoints {
    explicit Keypoints(std::vector<Point> positions);  // with a score of 1, a scale of 1 and an angle of 0
    void resize(std::size_t count);
    core::selection::Keypoints get_view();

    std::vector<Point> points;
    std::vector<float> scores;
    std::vector<float> scales;
    std::vector<float> angles;
};

struct Extraction {
    Keypoints keypoints;
    std::vector<float> descriptors;
};

struct KeypointLimits {
    int max_keypoints = 0;
    int cell_size = 0;  // of the grid over which they are spread, in frame pixels; 0 for no spreading
};

// It is thread-safe. `bundle` and `pool` must outlive it.
class Extractor {
public:
    // Throws ModelError or BackendError.
    Extractor(const Bundle& bundle, const Options& options, const ThreadPool& pool);

    Extraction extract(const Frame& frame, KeypointLimits limits) const;

    // `scales` and `angles` have one element per point, or are empty for the detector's values.
    Extraction describe(const Frame& frame, std::vector<Point> points, std::vector<float> scales,
                        std::vector<float> angles) const;

    // Returns the (T, N, D) descriptors of `keypoints` under each of the T `transforms` of the sampling pattern.
    std::vector<float> describe_tilted(GrayView gray, Keypoints& keypoints,
                                       const std::vector<core::sampling::Transform>& transforms) const;

    // Returns the verifier's probability that each pair of keypoints shows one point.
    std::vector<float> verify(GrayView gray0, Keypoints& keypoints0, GrayView gray1, Keypoints& keypoints1) const;

private:
    // The state of one frame in the kernels.
    struct Plan {
        core::extraction::Plan handle;
        std::shared_ptr<Buffer> workspace;
    };
    struct DetectorMaps;

    core::extraction::Model create_model(const SamplingPattern& pattern, core::selection::SelectionConfig selection,
                                         core::descriptor::PolarNetwork network) const;
    core::descriptor::PolarNetwork pack_network();
    Plan create_plan(const core::extraction::Model& model, GrayView gray, KeypointLimits limits) const;
    Plan load_frame(const core::extraction::Model& model, GrayView gray, KeypointLimits limits = {}) const;
    DetectorMaps run_detector(const Plan& plan, int level) const;
    // Returns the descriptors and the offsets of `keypoints`. The offsets are 0 if the network predicts none.
    std::pair<std::vector<float>, std::vector<Point>> run_descriptor(const Plan& plan, Keypoints& keypoints,
                                                                     core::sampling::Transform transform) const;

    struct PatchSource {
        const char* input_name;
        const Plan& plan;
        Keypoints& keypoints;
    };
    // Samples the patches of `sources` in batches, and returns the concatenated outputs of `network` for them.
    std::vector<std::vector<float>> run_on_patches(const Network& network, const std::vector<PatchSource>& sources,
                                                   core::sampling::Transform transform) const;

    const Bundle& bundle_;
    const ThreadPool& pool_;
    const bool uses_gpu_;
    std::vector<std::int64_t> layer_widths_;
    Buffer packed_weights_;
    core::extraction::Model model_{};
    core::extraction::Model verifier_model_{};
    std::unique_ptr<Network> detector_;    // null for a corner head
    std::unique_ptr<Network> descriptor_;  // null if the kernels run it
    std::unique_ptr<Network> verifier_;
    WorkspacePool workspaces_;
};

}  // namespace rfmatch
