// rfmatch-bench: times the library on two 8-bit PGM frames, and optionally XFeat's graph in the same run.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <functional>
#include <map>

#include "network.hpp"
#include "rfmatch/rfmatch.hpp"
#include "validation.hpp"

namespace {

constexpr int MAX_REPEAT_COUNT = 200;
constexpr std::chrono::seconds TIME_LIMIT(2);
constexpr int XFEAT_STRIDE_PX = 32;

struct GrayImage {
    int width = 0;
    int height = 0;
    std::vector<std::uint8_t> pixels;

    rfmatch::ImageView get_view() const { return {pixels.data(), width, height}; }
};

GrayImage read_pgm(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    GrayImage image;
    std::string magic;
    int max_value = 0;
    file >> magic >> image.width >> image.height >> max_value;
    if (file && magic == "P5" && max_value == 255) {
        rfmatch::validate_image_size(image.width, image.height, path);
        image.pixels.resize(image.width * image.height);
        if (file.ignore().read(reinterpret_cast<char*>(image.pixels.data()), image.pixels.size())) return image;
    }
    throw rfmatch::InputError("cannot read " + path + " as a binary 8-bit PGM file with no comments");
}

// The jobs are interleaved, so that other load on the machine affects them equally.
void print_timings(const std::map<std::string, std::function<void()>>& jobs) {
    using Clock = std::chrono::steady_clock;
    std::map<std::string, std::vector<double>> timings_ms;
    const auto deadline = Clock::now() + TIME_LIMIT;
    for (int repeat = 0; repeat < MAX_REPEAT_COUNT && Clock::now() < deadline; ++repeat) {
        for (const auto& [name, job] : jobs) {
            const auto start = Clock::now();
            job();
            timings_ms[name].push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
        }
    }
    for (auto& [name, samples] : timings_ms) {
        std::sort(samples.begin(), samples.end());
        std::printf("%-14s median %7.2f ms   p95 %7.2f ms\n", name.c_str(), samples[samples.size() / 2],
                    samples[samples.size() * 95 / 100]);
    }
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc < 4 || argc > 7) {
        throw rfmatch::InputError("usage: rfmatch-bench BUNDLE A.pgm B.pgm [THREADS [MAX_KEYPOINTS [XFEAT.onnx]]]");
    }
    rfmatch::Options options;
    if (argc > 4) options.threads = std::stoi(argv[4]);
    if (argc > 5) options.max_keypoints = std::stoi(argv[5]);
    const rfmatch::Matcher matcher(argv[1], options);
    const GrayImage image0 = read_pgm(argv[2]);
    const GrayImage image1 = read_pgm(argv[3]);
    const auto features0 = matcher.extract(image0.get_view());
    const auto features1 = matcher.extract(image1.get_view());
    std::printf("%dx%d, %s, %zu keypoints, %zu matches\n", image1.width, image1.height, matcher.precision().c_str(),
                features1.size(), matcher.match(features0, features1).size());

    std::map<std::string, std::function<void()>> jobs;
    jobs["extract"] = [&] { matcher.extract(image1.get_view()); };
    jobs["match"] = [&] { matcher.match(features0, features1); };
    std::unique_ptr<rfmatch::Network> xfeat;
    const std::int64_t max_keypoints = options.max_keypoints;
    if (argc > 6) {
        if (image1.width % XFEAT_STRIDE_PX != 0 || image1.height % XFEAT_STRIDE_PX != 0) {
            throw rfmatch::InputError("XFeat needs a width and a height that are multiples of 32");
        }
        xfeat = rfmatch::create_network(argv[6], rfmatch::resolve_options(options));
        jobs["xfeat extract"] = [&] {
            xfeat->run({{"frame", image1.pixels.data(), {image1.height, image1.width}}, {"limit", &max_keypoints, {}}});
        };
    }
    print_timings(jobs);
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
