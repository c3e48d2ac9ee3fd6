// driver BUNDLE COMMAND [FILE...] [OPTION=VALUE...]: makes one call, so that Python can compare it with its own.
// Features are read from and written to .npz files. Other results are printed as rows of numbers.
#include <cmath>
#include <cstdio>
#include <map>
#include <opencv2/imgcodecs.hpp>
#include <rfmatch/opencv.hpp>

namespace {

using namespace rfmatch;

struct Arguments {
    std::vector<std::string> files;
    std::map<std::string, float> options;

    std::optional<float> find(const std::string& name) const {
        return options.count(name) ? std::optional(options.at(name)) : std::nullopt;
    }
    cv::Mat read_image(std::size_t index) const { return cv::imread(files.at(index), cv::IMREAD_UNCHANGED); }
};

Options create_options(const Arguments& arguments) {
    Options options;
    options.precision = arguments.find("fp32") ? "fp32" : "";
    options.max_keypoints = arguments.find("max_keypoints").value_or(options.max_keypoints);
    options.max_side = arguments.find("max_side").value_or(options.max_side);
    options.upright = arguments.find("upright").has_value();
    options.spread = arguments.find("spread").has_value();
    options.verify = arguments.find("verify").has_value();
    options.ratio = arguments.find("ratio");
    if (const auto high = arguments.find("white")) options.input_range = {0, *high};
    return options;
}

// Returns `points` moved by the option `guess` along x, with no guess for every tenth. Without it, returns none.
std::vector<Point> create_guess(const Arguments& arguments, std::vector<Point> points) {
    if (!arguments.find("guess")) return {};
    for (std::size_t index = 0; index < points.size(); ++index) {
        points[index].x += index % 10 == 0 ? NAN : *arguments.find("guess");
    }
    return points;
}

void print_matches(const Matches& matches, std::int64_t label = 0) {
    for (std::size_t row = 0; row < matches.size(); ++row) {
        const auto [index0, index1] = matches.indices[row];
        std::printf("%ld %ld %ld %.9g %.9g %.9g %.9g %.9g %g\n", label, index0, index1, matches.points0[row].x,
                    matches.points0[row].y, matches.points1[row].x, matches.points1[row].y, matches.scores[row],
                    matches.roll);
    }
}

void match_features(const Matcher& matcher, const Arguments& arguments) {
    const auto features0 = Features::load(arguments.files.at(0));
    const auto features1 = Features::load(arguments.files.at(1));
    if (arguments.find("max_disparity")) {
        return print_matches(matcher.match_stereo(features0, features1, arguments.find("max_disparity")));
    }
    MatchOptions options;
    options.guess = create_guess(arguments, features0.keypoints);
    if (const auto radius = arguments.find("radius")) options.radius = {*radius};
    options.refine = arguments.find("refine").value_or(1);
    print_matches(matcher.match(features0, features1, options));
}

void track_frames(const Matcher& matcher, const Arguments& arguments) {
    Tracker tracker(matcher, {arguments.find("radius")});
    std::vector<Point> guess;
    for (std::size_t frame = 0; frame < arguments.files.size(); ++frame) {
        const Tracks tracks = tracker.update(view(arguments.read_image(frame)), {}, guess);
        if (tracks.size() > 0) guess = create_guess(arguments, tracks.points());
        std::vector<std::int64_t> previous_rows(tracks.size(), -1);
        for (const auto [previous_row, row] : tracks.matches.indices) previous_rows[row] = previous_row;
        for (std::size_t row = 0; row < tracks.size(); ++row) {
            std::printf("%zu %ld %ld %ld %.9g %.9g\n", frame, tracks.ids[row], tracks.ages[row], previous_rows[row],
                        tracks.points()[row].x, tracks.points()[row].y);
        }
    }
}

// The files are an index, a keyframe to add as 99, a query and the output. The keyframe "obsolete" is removed.
void update_index(const Matcher& matcher, const Arguments& arguments) {
    auto index = KeyframeIndex::load(arguments.files.at(0), matcher);
    index.add(99, Features::load(arguments.files.at(1)));
    index.remove("obsolete");
    const auto best = index.query(Features::load(arguments.files.at(2)), 2).at(0);
    print_matches(best.matches, std::get<std::int64_t>(best.key));
    index.save(arguments.files.at(3));
}

void run_command(const Matcher& matcher, const std::string& command, const Arguments& arguments) {
    const auto& files = arguments.files;
    if (command == "extract") {
        const auto image = arguments.read_image(0);
        const auto features = files.size() > 2 ? matcher.extract(view(image), view(arguments.read_image(1)))
                                               : matcher.extract(view(image));
        features.save(files.back(), arguments.find("include_frame").has_value());
        const char* telemetry = std::getenv("ORT_DISABLE_TELEMETRY");
        std::printf("%s", telemetry ? telemetry : "");
    } else if (command == "describe") {
        auto source = Features::load(files.at(1));
        if (!arguments.find("with_shape")) source.sizes = source.angles = {};
        matcher.describe(view(arguments.read_image(0)), source.keypoints, source.sizes, source.angles)
            .save(files.at(2));
    } else if (command == "concatenate") {
        Features::concatenate({Features::load(files.at(0)).take({2, 0}), Features::load(files.at(1))})
            .save(files.at(2));
    } else if (command == "match") {
        match_features(matcher, arguments);
    } else if (command == "match_images") {
        print_matches(matcher.match(view(arguments.read_image(0)), view(arguments.read_image(1))));
    } else if (command == "track") {
        track_frames(matcher, arguments);
    } else if (command == "update_index") {
        update_index(matcher, arguments);
    } else {
        throw InputError("unknown command " + command);
    }
}

}  // namespace

int main(int argc, char** argv) try {
    Arguments arguments;
    for (const std::string& word : std::vector<std::string>(argv + 3, argv + argc)) {
        if (const auto position = word.find('='); position != word.npos) {
            arguments.options[word.substr(0, position)] = std::stof(word.substr(position + 1));
        } else {
            arguments.files.push_back(word);
        }
    }
    run_command(Matcher(argv[1], create_options(arguments)), argv[2], arguments);
} catch (const Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
