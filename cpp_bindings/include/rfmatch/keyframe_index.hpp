// KeyframeIndex, the counterpart of Python's runtime.KeyframeIndex.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "rfmatch/matcher.hpp"

namespace rfmatch {

using Key = std::variant<std::int64_t, std::string>;

// A keyframe that may show the same place as the query. No geometric model has verified it.
struct Candidate {
    Key key;
    Matches matches;  // image 0 is the query, and image 1 is the keyframe with its keypoints as they were added
};

// Finds the keyframes that resemble a query, at any roll. It keeps their keypoints with 4-bit descriptors, and no
// image. It is thread-safe. A method that takes features throws ModelError if they come from another model, and
// InputError if they are not those of one image.
class KeyframeIndex {
public:
    // Every keyframe and query comes from the model of `matcher`, which also matches the candidates.
    explicit KeyframeIndex(const Matcher& matcher);
    KeyframeIndex(KeyframeIndex&&) noexcept;
    KeyframeIndex& operator=(KeyframeIndex&&) noexcept;
    ~KeyframeIndex();

    std::size_t size() const;
    bool contains(const Key& key) const;

    // Throws InputError if `key` is already in the index.
    void add(const Key& key, const Features& features);
    // Throws InputError if `key` is not in the index.
    void remove(const Key& key);
    // Returns the features of the keyframe `key` as stored. Throws InputError if it is not in the index.
    Features get_features(const Key& key) const;

    // Returns the keys of the `count` most similar keyframes, best first, however dissimilar.
    std::vector<Key> find_candidates(const Features& features, int count = 5) const;
    // Returns those keyframes with their matches, by descending number of matches. A place that no keyframe shows
    // gives candidates too: accept one only if its matches support a geometric model.
    std::vector<Candidate> query(const Features& features, int count = 5) const;

    // Atomically writes a file that either language loads. Throws InputError if `path` cannot be written.
    void save(const std::filesystem::path& path) const;
    // Throws InputError if the file is unreadable, corrupt or of a later format, and ModelError if it was built with
    // another model than that of `matcher`.
    static KeyframeIndex load(const std::filesystem::path& path, const Matcher& matcher);

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace rfmatch
