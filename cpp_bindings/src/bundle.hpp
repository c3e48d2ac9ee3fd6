// A model's directory: manifest.json, whose keys runtime/core/manifest.py defines, and the files that it lists.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core.hpp"

namespace rfmatch {

// The following three mirror the classes of runtime/core/config.py.
struct HeadConfig {
    enum class Kind { corners, softmax_nms, votes };
    Kind kind = Kind::corners;
    std::vector<float> scales;  // these four are for softmax_nms
    int window_size = 0;
    float inverse_temperature = 0;
    float layer_inverse_temperature = 0;
    int stride = 0;  // these two are for votes
    float origin = 0;
};

struct SelectionConfig {
    float threshold;
    int nms_window_size;
    int border;
    std::vector<float> level_weights;
};

struct SamplingPattern {
    std::vector<float> samples;  // (P, 3)
    float max_scale;
    std::optional<float> log_offset;
    std::optional<float> variance_epsilon;

    std::int64_t size() const { return samples.size() / 3; }
};

// Every method throws ModelError if the manifest or a file is missing or corrupt.
class Bundle {
public:
    explicit Bundle(const std::filesystem::path& directory);
    Bundle(const Bundle&) = delete;  // `matching` points into this object
    Bundle& operator=(const Bundle&) = delete;

    bool has_graph(const std::string& graph_name) const { return graphs_.count(graph_name) > 0; }
    bool has_file(const std::string& file_name) const { return file_hashes_.count(file_name) > 0; }

    // Returns the path of an ONNX graph, after verifying it and its external data.
    std::filesystem::path get_graph_path(const std::string& graph_name, const std::string& precision) const;
    // Returns a hash of the files of a graph that `get_graph_path` has accepted.
    std::string compute_graph_id(const std::string& graph_name, const std::string& precision) const;
    std::string read_verified_file(const std::string& file_name) const;

    // Whether matching reads the pixels of the two frames, if the features have them.
    bool requires_frame() const { return verifier_pattern || matching.use_guided_matching || matching.tilt_count > 0; }

    std::filesystem::path directory;
    std::string name;
    std::string feature_id;
    HeadConfig head;
    SelectionConfig selection;
    SamplingPattern pattern;
    std::optional<SamplingPattern> verifier_pattern;
    int descriptor_dim;
    int sector_count;
    core::matching_config::MatchingConfig matching;

private:
    std::map<std::string, std::map<std::string, std::vector<std::string>>> graphs_;
    std::map<std::string, std::string> file_hashes_;
    std::map<std::string, std::vector<float>> matching_arrays_;
};

}  // namespace rfmatch
