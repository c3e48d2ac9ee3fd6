// api_test MODELS PHOTO OUTPUT_DIRECTORY: edge cases and invalid arguments. It exits with 1 if any check fails.
#include <cmath>
#include <fstream>
#include <future>
#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <rfmatch/opencv.hpp>

#include "../src/network.hpp"

namespace {

using namespace rfmatch;
namespace fs = std::filesystem;

int failure_count = 0;

void report_failure(int line, const std::string& message) {
    std::cerr << "line " << line << ": " << message << "\n";
    ++failure_count;
}

#define EXPECT_TRUE(...) ((__VA_ARGS__) ? void() : report_failure(__LINE__, #__VA_ARGS__))
#define EXPECT_THROW(ErrorType, expected_text, ...)                                            \
    try {                                                                                      \
        __VA_ARGS__;                                                                           \
        report_failure(__LINE__, "no exception");                                              \
    } catch (const ErrorType& error) {                                                         \
        if (!std::strstr(error.what(), expected_text)) report_failure(__LINE__, error.what()); \
    }

bool are_equal(const Features& actual, const Features& expected) {
    return actual.size() > 0 && actual.descriptors == expected.descriptors && actual.scores == expected.scores;
}

void test_blank_and_tiny_frames(const Matcher& matcher, const cv::Mat& photo) {
    const Features features = matcher.extract(view(photo));
    for (const int gray : {0, 255}) {
        const Features blank = matcher.extract(view(cv::Mat(photo.size(), CV_8U, cv::Scalar(gray))));
        EXPECT_TRUE(blank.size() == 0);
        EXPECT_TRUE(matcher.match(blank, features).size() == 0 && matcher.match(features, blank).size() == 0);
    }
    for (const cv::Size size : {cv::Size(1, 1), cv::Size(31, 31), cv::Size(4000, 1)}) {
        EXPECT_TRUE(matcher.extract(view(cv::Mat::zeros(size, CV_8U))).size() == 0);
    }
    EXPECT_TRUE(matcher.match(features.take({0}), features).size() <= 1);
    EXPECT_TRUE(matcher.match(features, features).size() > features.size() * 0.9);
}

void test_layouts_give_equal_features(const Matcher& matcher, const cv::Mat& photo) {
    const Features expected = matcher.extract(view(photo));
    cv::Mat color;
    cv::merge(std::vector(3, photo), color);
    EXPECT_TRUE(are_equal(matcher.extract(view(color)), expected));
    cv::merge(std::vector{photo, photo, photo, cv::Mat(photo.size(), CV_8U, cv::Scalar(255))}, color);
    EXPECT_TRUE(are_equal(matcher.extract(view(color)), expected));
    const cv::Mat region = photo(cv::Rect(5, 3, 150, 100));
    EXPECT_TRUE(are_equal(matcher.extract(view(region)), matcher.extract(view(region.clone()))));
    cv::Mat flipped;
    cv::flip(photo, flipped, 0);
    EXPECT_TRUE(
        are_equal(matcher.extract({flipped.ptr(photo.rows - 1), photo.cols, photo.rows, 1, -photo.cols}), expected));
    EXPECT_TRUE(matcher.extract(view(photo), view(cv::Mat::zeros(photo.size(), CV_8U))).size() == 0);
    const cv::Mat opaque_black(photo.size(), CV_8UC4, cv::Scalar(0, 0, 0, 255));
    EXPECT_TRUE(matcher.extract(view(photo), view(opaque_black)).size() == 0);
}

void test_concurrent_callers(const Matcher& matcher, const cv::Mat& photo) {
    const Features expected = matcher.extract(view(photo));
    const auto expected_indices = matcher.match(expected, expected).indices;
    const auto is_consistent = [&] {
        const Features features = matcher.extract(view(photo));
        return are_equal(features, expected) && matcher.match(features, expected).indices == expected_indices;
    };
    std::vector<std::future<bool>> results;
    for (int index = 0; index < 8; ++index) results.push_back(std::async(std::launch::async, is_consistent));
    for (auto& result : results) EXPECT_TRUE(result.get());
}

void test_opencv_conversions(const Matcher& matcher, const cv::Mat& photo) {
    const Features features = matcher.extract(view(photo));
    const auto keypoint = to_keypoints(features).at(3);
    EXPECT_TRUE(keypoint.pt.y == features.keypoints[3].y && keypoint.size == 31 * features.sizes[3]);
    EXPECT_TRUE(to_descriptors(features).at<float>(3, 1) == features.descriptors[3 * features.dimensions + 1]);
    Matches matches;
    matches.indices = {{4, 7}};
    matches.scores = {0.5};
    const auto match = to_dmatches(matches).at(0);
    EXPECT_TRUE(match.queryIdx == 4 && match.trainIdx == 7 && match.distance == 1);
}

void test_invalid_images(const Matcher& matcher, const cv::Mat& photo) {
    EXPECT_THROW(InputError, "empty", matcher.extract({}));
    EXPECT_THROW(InputError, "cv::imread", view(cv::Mat()));
    EXPECT_THROW(InputError, "CV_16U", view(cv::Mat::zeros(9, 9, CV_32F)));
    EXPECT_THROW(InputError, "2 channels", matcher.extract(view(cv::Mat::zeros(9, 9, CV_8UC2))));
    EXPECT_THROW(InputError, "stride of 10", matcher.extract({photo.data, 20, 20, 1, 10}));
    EXPECT_THROW(InputError, "multiples of 2", matcher.extract({photo.data + 1, 20, 20, 1, 0, 16}));
    EXPECT_THROW(InputError, "100 megapixels", matcher.extract({photo.data, 20000, 20000}));
    EXPECT_THROW(InputError, "the mask is 9x9", matcher.extract(view(photo), view(cv::Mat::ones(9, 9, CV_8U))));
    EXPECT_THROW(InputError, "outside", matcher.describe(view(photo), {{NAN, 1}}));
    EXPECT_THROW(InputError, "sizes has 2 values", matcher.describe(view(photo), {{1, 1}}, {1, 2}));
}

void test_invalid_features(const Matcher& matcher, const cv::Mat& photo) {
    const Features features = matcher.extract(view(photo));
    EXPECT_THROW(InputError, "requires radius", matcher.match(features, features, {features.keypoints, {}}));
    EXPECT_THROW(InputError, "guess has 1 points", matcher.match(features, features, {{{1, 1}}, {5}}));
    EXPECT_THROW(InputError, "radius must be", matcher.match(features, features, {{}, {-1}}));
    EXPECT_THROW(InputError, "tolerance", matcher.match_stereo(features, features, {}, NAN));
    EXPECT_THROW(InputError, "out of range", features.take({features.size()}));
    Features changed = features;
    changed.weights = "another";
    EXPECT_THROW(ModelError, "another", matcher.match(features, changed));
    changed = features;
    changed.frame.pop_back();
    EXPECT_THROW(InputError, "frame", matcher.match(features, changed));
    changed.frame.clear();
    EXPECT_TRUE(matcher.match(features, changed).size() > features.size() * 0.9);
    changed.keypoints.pop_back();
    EXPECT_THROW(InputError, "one descriptor", matcher.match(features, changed));
}

void test_invalid_options(const fs::path& models) {
    EXPECT_THROW(ModelError, "manifest.json", Matcher(models / "absent"));
    Options options;
    options.precision = "fp8";
    EXPECT_THROW(BackendError, "fp8", Matcher(models / "fast", options));
    options.precision = "";
    options.backend = Backend::cuda;
    EXPECT_THROW(BackendError, "CUDAExecutionProvider", Matcher(models / "fast", options));
    options.backend = Backend::tensorrt;
    EXPECT_THROW(BackendError, "TensorrtExecutionProvider", Matcher(models / "fast", options));
    options.max_keypoints = 40000;
    EXPECT_THROW(InputError, "from 1 to 32000", Matcher(models / "fast", options));
}

void test_tracker_and_index_arguments(const Matcher& matcher, const cv::Mat& photo) {
    EXPECT_THROW(InputError, "max_missed_frames", Tracker(matcher, {{}, -1}));
    EXPECT_THROW(InputError, "radius", Tracker(matcher).update(view(photo), {}, {{1, 1}}));
    Tracker tracker(matcher, {8});
    const Tracks tracks = tracker.update(view(photo));
    EXPECT_THROW(InputError, "guess has 1 points", tracker.update(view(photo), {}, {{1, 1}}));
    EXPECT_TRUE(tracker.update(view(photo)).matches.size() > tracks.size() * 0.9);

    KeyframeIndex index(matcher);
    EXPECT_TRUE(index.query(tracks.features).empty());
    index.add("first", tracks.features);
    EXPECT_TRUE(index.contains("first") && index.size() == 1 && index.get_features("first").size() == tracks.size());
    EXPECT_TRUE(index.find_candidates(tracks.features) == std::vector<Key>{"first"});
    EXPECT_THROW(InputError, "'first' is already", index.add("first", tracks.features));
    EXPECT_THROW(InputError, "7 is not", index.remove(7));
    EXPECT_THROW(InputError, "count", index.query(tracks.features, 0));
    EXPECT_THROW(InputError, "one image", index.add(1, Features::concatenate({tracks.features, tracks.features})));
}

// Changing any one byte of a file must give an InputError or valid features, and never an access out of bounds.
void test_corrupt_feature_files(const Matcher& matcher, const cv::Mat& photo, const fs::path& directory) {
    const Features features = matcher.extract(view(photo)).take({0});
    const auto path = directory / "features.npz";
    EXPECT_THROW(InputError, "cannot write", features.save(directory / "absent" / "features.npz"));
    EXPECT_THROW(InputError, "cannot read", Features::load(path));
    features.save(path);
    std::ifstream file(path, std::ios::binary);
    const std::string content(std::istreambuf_iterator<char>(file), {});
    for (std::size_t offset = 0; offset < content.size(); offset += 3) {
        auto corrupt = content;
        corrupt[offset] ^= 0xFF;
        std::ofstream(path, std::ios::binary) << corrupt;
        try {
            EXPECT_TRUE(are_equal(Features::load(path), features));
        } catch (const InputError&) {
        }
    }
    fs::resize_file(path, content.size() / 2);
    EXPECT_THROW(InputError, "corrupt", Features::load(path));
}

// A GPU provider gets batches of one fixed size. The CPU provider runs the same code.
void test_padded_batch_equals_unpadded(const fs::path& models) {
    Options options;
    options.threads = 1;
    const auto network = create_network(models / "spectral" / "verifier.fp32.onnx", options);
    std::vector<float> patches(3 * 4096);
    cv::randu(patches, 0, 1);
    const std::vector<NetworkInput> inputs{{"first", patches.data(), {2, 4096}}, {"second", &patches[4096], {2, 4096}}};
    const Tensor padded = network->run_padded(inputs, 5).at(0);
    EXPECT_TRUE(padded.shape == Shape{2} && cv::norm(padded.values, network->run(inputs).at(0).values) < 1e-4);
    EXPECT_TRUE(format_profile_shapes(inputs) == "first:2x4096,second:2x4096");
}

}  // namespace

int main(int, char** argv) {
    const fs::path models = argv[1];
    const cv::Mat photo = cv::imread(argv[2], cv::IMREAD_GRAYSCALE);
    Options options;
    options.max_keypoints = 64;
    options.threads = 2;
    for (const auto& bundle : fs::directory_iterator(models))
        test_blank_and_tiny_frames(Matcher(bundle, options), photo);

    const Matcher matcher(models / "fast", options);
    matcher.warmup(64, 48);
    test_layouts_give_equal_features(matcher, photo);
    test_concurrent_callers(matcher, photo);
    test_opencv_conversions(matcher, photo);
    test_invalid_images(matcher, photo);
    test_invalid_features(matcher, photo);
    test_invalid_options(models);
    test_tracker_and_index_arguments(matcher, photo);
    test_corrupt_feature_files(matcher, photo, argv[3]);
    test_padded_batch_equals_unpadded(models);
    return failure_count > 0;
}
