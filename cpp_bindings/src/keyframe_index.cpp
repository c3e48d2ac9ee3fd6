// The host side of kernels/retrieval/ and kernels/compression.py, as in runtime/keyframe_index.py.
#include "rfmatch/keyframe_index.hpp"

#include <algorithm>

#include "index_file.hpp"
#include "pipeline.hpp"
#include "text.hpp"
#include "validation.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::retrieval;

constexpr const char* VOCABULARY_FILE = "vocabulary.npz";

std::string format_key(const Key& key) {
    const auto* text = std::get_if<std::string>(&key);
    return text ? "'" + *text + "'" : std::to_string(std::get<std::int64_t>(key));
}

Vocabulary load_vocabulary(const Bundle& bundle) try {
    const int dimension = bundle.descriptor_dim;
    if (bundle.has_file(VOCABULARY_FILE)) {
        return read_vocabulary(NpzReader(bundle.read_verified_file(VOCABULARY_FILE)), dimension);
    }
    Vocabulary vocabulary;
    vocabulary.centroids.resize(kernels::CENTROID_COUNT * dimension);
    vocabulary.projection.resize(kernels::RESIDUAL_BIT_COUNT * dimension);
    vocabulary.centroid_scale = kernels::generate_vocabulary(as_array(vocabulary.centroids, dimension),
                                                             as_array(vocabulary.projection, dimension));
    return vocabulary;
} catch (const FormatError& error) {
    throw ModelError((bundle.directory / VOCABULARY_FILE).string() + " is corrupt: " + error.what());
}

}  // namespace

struct KeyframeIndex::State {
    std::shared_ptr<const Pipeline> pipeline;
    IndexContent content;
    std::map<Key, std::size_t> rows;
    WorkspacePool workspaces;
    mutable std::mutex mutex;  // guards `rows`, `content.keyframes` and `content.global_descriptors`

    void validate_model(const std::string& subject, const std::string& name, const std::string& feature_id) const {
        if (feature_id == content.feature_id) return;
        throw ModelError(join_text(subject, " the model ", name, " (", feature_id, "), but the matcher runs ",
                                   content.model, " (", content.feature_id, ")"));
    }

    void validate_keyframe(const Features& features) const {
        validate_model("features come from", features.model, features.weights);
        validate_features(features);
        validate_image_size(features.width, features.height, "the image of the features");
        if (!features.is_single_image) {
            throw InputError("features must be those of one image, got the result of Features::concatenate");
        }
        if (features.dimensions != content.dimension) {
            throw InputError(
                join_text("descriptors have ", features.dimensions, " dimensions, expected ", content.dimension));
        }
    }

    std::size_t get_row(const Key& key) const {
        const auto found = rows.find(key);
        if (found == rows.end()) throw InputError("the key " + format_key(key) + " is not in the index");
        return found->second;
    }

    kernels::Vocabulary get_vocabulary() const {
        const auto& [centroids, centroid_scale, projection] = content.vocabulary;
        return {as_array(centroids, content.dimension), centroid_scale, as_array(projection, content.dimension)};
    }

    std::shared_ptr<Buffer> acquire_workspace(std::int64_t keyframe_count) const {
        const auto thread_count = pipeline->pool.get_handle().thread_count;
        return workspaces.acquire(kernels::get_workspace_size(thread_count, content.dimension, keyframe_count));
    }

    std::vector<std::shared_ptr<const Keyframe>> search(const Features& features, int count) const {
        validate_keyframe(features);
        if (count < 1) throw InputError(join_text("count must be at least 1, got ", count));
        const std::lock_guard lock(mutex);
        const auto keyframe_count = static_cast<std::int64_t>(content.keyframes.size());
        std::vector<std::int64_t> found_rows(
            std::max(std::min<std::int64_t>(count, keyframe_count), kernels::SHORTLIST_SIZE));
        std::vector<float> scores(found_rows.size());
        const auto workspace = acquire_workspace(keyframe_count);
        const auto found_count = kernels::search_keyframes(
            pipeline->pool.get_handle(), get_vocabulary(),
            as_array(content.global_descriptors, kernels::GLOBAL_DESCRIPTOR_SIZE), as_array(features.keypoints),
            as_array(features.descriptors, content.dimension), features.width, features.height,
            pipeline->get_sector_count(), as_array(found_rows), as_array(scores), workspace->get_view());
        found_rows.resize(std::min<std::int64_t>(count, found_count));
        std::vector<std::shared_ptr<const Keyframe>> keyframes;
        for (const auto row : found_rows) keyframes.push_back(content.keyframes[row]);
        return keyframes;
    }

    Features decompress(const Keyframe& keyframe) const {
        const auto records = as_array(keyframe.records, core::compression::get_record_size(content.dimension));
        Features features = pipeline->allocate_features(keyframe.width, keyframe.height, records.shape[0]);
        core::compression::decompress_features(records, as_array(features.keypoints), as_array(features.scores),
                                               as_array(features.descriptors, content.dimension),
                                               as_array(features.sizes), as_array(features.angles));
        return features;
    }
};

KeyframeIndex::KeyframeIndex(const Matcher& matcher) : state_(std::make_unique<State>()) {
    const Bundle& bundle = matcher.pipeline_->bundle;
    state_->pipeline = matcher.pipeline_;
    state_->content = {bundle.name, bundle.feature_id, bundle.descriptor_dim, load_vocabulary(bundle), {}, {}};
}

KeyframeIndex::KeyframeIndex(KeyframeIndex&&) noexcept = default;
KeyframeIndex& KeyframeIndex::operator=(KeyframeIndex&&) noexcept = default;
KeyframeIndex::~KeyframeIndex() = default;

std::size_t KeyframeIndex::size() const {
    const std::lock_guard lock(state_->mutex);
    return state_->rows.size();
}

bool KeyframeIndex::contains(const Key& key) const {
    const std::lock_guard lock(state_->mutex);
    return state_->rows.count(key) > 0;
}

void KeyframeIndex::add(const Key& key, const Features& features) {
    state_->validate_keyframe(features);
    auto& content = state_->content;
    const auto keypoints = as_array(features.keypoints);
    const auto descriptors = as_array(features.descriptors, content.dimension);
    const std::int64_t record_size = core::compression::get_record_size(content.dimension);
    Keyframe keyframe{key, features.width, features.height, std::vector<std::uint8_t>(features.size() * record_size)};
    core::compression::compress_features(keypoints, as_array(features.scores), descriptors, as_array(features.sizes),
                                         as_array(features.angles), as_array(keyframe.records, record_size));
    std::vector<std::uint8_t> global_descriptor(kernels::GLOBAL_DESCRIPTOR_SIZE);
    kernels::encode_keyframe(state_->pipeline->pool.get_handle(), state_->get_vocabulary(), keypoints, descriptors,
                             features.width, features.height, as_array(global_descriptor),
                             state_->acquire_workspace(0)->get_view());

    const std::lock_guard lock(state_->mutex);
    if (!state_->rows.emplace(key, content.keyframes.size()).second) {
        throw InputError("the key " + format_key(key) + " is already in the index; remove it first");
    }
    content.keyframes.push_back(std::make_shared<Keyframe>(std::move(keyframe)));
    content.global_descriptors.insert(content.global_descriptors.end(), global_descriptor.begin(),
                                      global_descriptor.end());
}

void KeyframeIndex::remove(const Key& key) {
    const std::lock_guard lock(state_->mutex);
    auto& keyframes = state_->content.keyframes;
    auto& global_descriptors = state_->content.global_descriptors;
    const std::size_t row = state_->get_row(key);
    const auto last_descriptor = global_descriptors.end() - kernels::GLOBAL_DESCRIPTOR_SIZE;
    if (row + 1 < keyframes.size()) {
        std::copy(last_descriptor, global_descriptors.end(),
                  global_descriptors.begin() + row * kernels::GLOBAL_DESCRIPTOR_SIZE);
        keyframes[row] = keyframes.back();
        state_->rows[keyframes[row]->key] = row;
    }
    global_descriptors.erase(last_descriptor, global_descriptors.end());
    keyframes.pop_back();
    state_->rows.erase(key);
}

Features KeyframeIndex::get_features(const Key& key) const {
    const std::lock_guard lock(state_->mutex);
    return state_->decompress(*state_->content.keyframes[state_->get_row(key)]);
}

std::vector<Key> KeyframeIndex::find_candidates(const Features& features, int count) const {
    std::vector<Key> keys;
    for (const auto& keyframe : state_->search(features, count)) keys.push_back(keyframe->key);
    return keys;
}

std::vector<Candidate> KeyframeIndex::query(const Features& features, int count) const {
    std::vector<Candidate> candidates;
    for (const auto& keyframe : state_->search(features, count)) {
        candidates.push_back(
            {keyframe->key, state_->pipeline->match(features, state_->decompress(*keyframe), {}, true)});
    }
    const auto has_more_matches = [](const Candidate& left, const Candidate& right) {
        return left.matches.size() > right.matches.size();
    };
    std::stable_sort(candidates.begin(), candidates.end(), has_more_matches);
    return candidates;
}

void KeyframeIndex::save(const std::filesystem::path& path) const {
    const std::lock_guard lock(state_->mutex);
    write_index(path, state_->content);
}

KeyframeIndex KeyframeIndex::load(const std::filesystem::path& path, const Matcher& matcher) {
    KeyframeIndex index(matcher);
    State& state = *index.state_;
    IndexContent content = read_index(path);
    state.validate_model(path.string() + " is an index of", content.model, content.feature_id);
    if (content.dimension != state.content.dimension) {
        throw InputError(join_text(path.string(), " is corrupt: its descriptors have ", content.dimension,
                                   " dimensions, expected ", state.content.dimension));
    }
    state.content = std::move(content);
    for (const auto& keyframe : state.content.keyframes) state.rows.emplace(keyframe->key, state.rows.size());
    return index;
}

}  // namespace rfmatch
