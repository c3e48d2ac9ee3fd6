// Matches two image files, and converts the result to OpenCV's types.
#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <rfmatch/opencv.hpp>

int main(int argc, char** argv) try {
    if (argc != 3) throw rfmatch::InputError("usage: match_pair IMAGE0 IMAGE1");
    const rfmatch::Matcher matcher(MODELS "/fast");
    const cv::Mat image0 = cv::imread(argv[1]);
    const cv::Mat image1 = cv::imread(argv[2]);
    const rfmatch::Features features0 = matcher.extract(rfmatch::view(image0));
    const rfmatch::Features features1 = matcher.extract(rfmatch::view(image1));

    const std::vector<cv::KeyPoint> keypoints = rfmatch::to_keypoints(features0);
    const std::vector<cv::DMatch> matches = rfmatch::to_dmatches(matcher.match(features0, features1));
    std::cout << matches.size() << " matches of " << keypoints.size() << " keypoints\n";
} catch (const rfmatch::Error& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 2;
}
