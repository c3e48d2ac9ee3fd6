#include "extractor.hpp"

#include <algorithm>

#include "polar_weights.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

namespace kernels = core::extraction;

constexpr core::sampling::Transform IDENTITY{1, 0, 0, 1};
constexpr std::int64_t CPU_SAMPLES_PER_BATCH = 1 << 17;  // of the patches in one run of a graph
constexpr std::int64_t GPU_SAMPLES_PER_BATCH = 1 << 19;

std::filesystem::path get_default_cache_directory() {
    const auto read_path = [](const char* name) {
        const char* value = std::getenv(name);
        return std::filesystem::path(value ? value : "");
    };
    if (!read_path("RFMATCH_CACHE").empty()) return read_path("RFMATCH_CACHE");
    const auto user_cache = read_path("XDG_CACHE_HOME");
    return (user_cache.empty() ? read_path("HOME") / ".cache" : user_cache) / "rfmatch";
}

std::unique_ptr<Network> load_network(const Bundle& bundle, const std::string& graph_name, Options options) {
    const auto path = bundle.get_graph_path(graph_name, options.precision);
    if (options.engine_cache.empty()) options.engine_cache = get_default_cache_directory();
    options.engine_cache /= graph_name + "-" + bundle.compute_graph_id(graph_name, options.precision);
    return create_network(path, options);
}

void check_outputs(bool is_valid, const char* graph_name) {
    if (!is_valid) throw ModelError(join_text("the outputs of the ", graph_name, " graph do not fit the manifest"));
}

}  // namespace

Keypoints::Keypoints(std::vector<Point> positions) : points(std::move(positions)) { resize(points.size()); }

void Keypoints::resize(std::size_t count) {
    points.resize(count);
    scores.resize(count, 1);
    scales.resize(count, 1);
    angles.resize(count, 0);
}

core::selection::Keypoints Keypoints::get_view() {
    return {as_array(points), as_array(scores), as_array(scales), as_array(angles)};
}

struct Extractor::DetectorMaps {
    std::int64_t width;
    std::vector<float> score;
    std::vector<float> scale;  // these two are empty if the detector predicts none
    std::vector<float> angle;

    core::selection::ScoreMaps get_view() {
        return {as_array(score, width), as_array(scale, width), as_array(angle, width)};
    }
};

Extractor::Extractor(const Bundle& bundle, const Options& options, const ThreadPool& pool)
    : bundle_(bundle), pool_(pool), uses_gpu_(options.backend != Backend::cpu) {
    const auto& [threshold, nms_window_size, border, level_weights] = bundle.selection;
    const auto network = options.precision == "int8" ? pack_network() : core::descriptor::PolarNetwork{};
    model_ = create_model(bundle.pattern, {threshold, nms_window_size, border, as_array(level_weights)}, network);
    if (!network.packed.data) descriptor_ = load_network(bundle, "descriptor", options);
    if (bundle.head.kind != HeadConfig::Kind::corners) detector_ = load_network(bundle, "detector", options);
    if (bundle.verifier_pattern) {
        verifier_model_ = create_model(*bundle.verifier_pattern, {threshold, nms_window_size, border, {}}, {});
        if (options.verify) verifier_ = load_network(bundle, "verifier", options);
    }
}

core::descriptor::PolarNetwork Extractor::pack_network() {
    const auto weights = load_polar_weights(bundle_);
    if (!weights) return {};
    layer_widths_ = weights->widths;
    const core::descriptor::PolarShape shape{bundle_.pattern.size(), as_array(layer_widths_), bundle_.descriptor_dim,
                                             weights->has_offsets};
    const std::int64_t byte_count = core::descriptor::get_packed_size(shape);
    if (byte_count == 0) return {};
    const core::descriptor::PolarNetwork network{shape, packed_weights_.resize(byte_count)};
    core::descriptor::pack_network(network, as_array(weights->parameters));
    return network;
}

kernels::Model Extractor::create_model(const SamplingPattern& pattern, core::selection::SelectionConfig selection,
                                       core::descriptor::PolarNetwork network) const {
    const core::sampling::SamplingPattern sampling{as_array(pattern.samples, 3), pattern.max_scale,
                                                   pattern.log_offset.value_or(0),
                                                   pattern.variance_epsilon.value_or(-1)};
    const kernels::Model model{sampling, selection, network};
    if (!kernels::is_model_supported(model)) {
        throw ModelError("the CPU core does not support the selection or a pattern of " + bundle_.directory.string());
    }
    return model;
}

Extractor::Plan Extractor::create_plan(const kernels::Model& model, GrayView gray, KeypointLimits limits) const {
    const auto [height, width] = gray.shape;
    const auto [max_keypoints, cell_size] = limits;
    const auto& pool = pool_.get_handle();
    const std::int64_t byte_count = kernels::get_workspace_size(model, pool, height, width, max_keypoints, cell_size);
    if (byte_count < 0) throw InputError(join_text("a frame of ", width, "x", height, " is too large"));
    const auto workspace = workspaces_.acquire(byte_count);
    return {{model, pool, height, width, max_keypoints, cell_size, workspace->get_view()}, workspace};
}

Extractor::Plan Extractor::load_frame(const kernels::Model& model, GrayView gray, KeypointLimits limits) const {
    Plan plan = create_plan(model, gray, limits);
    kernels::load_frame(plan.handle, gray);
    return plan;
}

Extraction Extractor::extract(const Frame& frame, KeypointLimits limits) const {
    Keypoints keypoints(std::vector<Point>(limits.max_keypoints));
    if (!detector_ && !descriptor_) {
        const Plan plan = create_plan(model_, frame.get_gray(), limits);
        std::vector<float> descriptors(keypoints.points.size() * bundle_.descriptor_dim);
        keypoints.resize(kernels::extract_features(plan.handle, frame.get_gray(), frame.get_mask(),
                                                   keypoints.get_view(),
                                                   as_array(descriptors, bundle_.descriptor_dim)));
        descriptors.resize(keypoints.points.size() * bundle_.descriptor_dim);
        return {std::move(keypoints), std::move(descriptors)};
    }

    const Plan plan = load_frame(model_, frame.get_gray(), limits);
    if (detector_) {
        for (std::size_t level = 0; level < bundle_.selection.level_weights.size(); ++level) {
            kernels::add_map_peaks(plan.handle, level, run_detector(plan, level).get_view(), frame.get_mask());
        }
    } else {
        kernels::add_corner_peaks(plan.handle, frame.get_mask());
    }
    keypoints.resize(kernels::select_keypoints(plan.handle, keypoints.get_view()));
    auto [descriptors, offsets] = run_descriptor(plan, keypoints, IDENTITY);
    kernels::apply_offsets(plan.handle, as_array(offsets), frame.get_mask(), keypoints.get_view());
    return {std::move(keypoints), std::move(descriptors)};
}

Extraction Extractor::describe(const Frame& frame, std::vector<Point> points, std::vector<float> scales,
                               std::vector<float> angles) const {
    const Plan plan = load_frame(model_, frame.get_gray());
    Keypoints keypoints(std::move(points));
    if (detector_) {
        kernels::read_map_values(plan.handle, run_detector(plan, 0).get_view(), keypoints.get_view());
    } else {
        kernels::read_corner_scores(plan.handle, keypoints.get_view());
    }
    if (!scales.empty()) keypoints.scales = std::move(scales);
    if (!angles.empty()) keypoints.angles = std::move(angles);
    auto descriptors = run_descriptor(plan, keypoints, IDENTITY).first;
    return {std::move(keypoints), std::move(descriptors)};
}

std::vector<float> Extractor::describe_tilted(GrayView gray, Keypoints& keypoints,
                                              const std::vector<core::sampling::Transform>& transforms) const {
    const Plan plan = load_frame(model_, gray);
    std::vector<float> variants;
    for (const auto& transform : transforms) {
        const auto descriptors = run_descriptor(plan, keypoints, transform).first;
        variants.insert(variants.end(), descriptors.begin(), descriptors.end());
    }
    return variants;
}

std::vector<float> Extractor::verify(GrayView gray0, Keypoints& keypoints0, GrayView gray1,
                                     Keypoints& keypoints1) const {
    const Plan plan0 = load_frame(verifier_model_, gray0);
    const Plan plan1 = load_frame(verifier_model_, gray1);
    auto outputs = run_on_patches(*verifier_, {{"first", plan0, keypoints0}, {"second", plan1, keypoints1}}, IDENTITY);
    check_outputs(outputs.size() == 1 && outputs[0].size() == keypoints0.points.size(), "verifier");
    return std::move(outputs[0]);
}

Extractor::DetectorMaps Extractor::run_detector(const Plan& plan, int level) const {
    const std::int64_t height = ((plan.handle.height - 1) >> level) + 1;
    const std::int64_t width = ((plan.handle.width - 1) >> level) + 1;
    std::vector<float> scratch(height * width);
    kernels::copy_level(plan.handle, level, as_array(scratch, width));
    const auto outputs = detector_->run({{"frame", scratch.data(), {1, 1, height, width}}});
    check_outputs(outputs.size() == 1 && outputs[0].shape.size() == 4 && outputs[0].shape[0] == 1, "detector");
    const Shape& shape = outputs[0].shape;
    const core::Array<const float, 3> channels{outputs[0].values.data(), {shape[1], shape[2], shape[3]}};

    const HeadConfig& head = bundle_.head;
    DetectorMaps maps{width, std::vector<float>(scratch.size()), {}, {}};
    if (head.kind == HeadConfig::Kind::votes) {
        check_outputs(shape[1] == 3, "detector");
        core::heads::accumulate_votes(head.stride, head.origin, channels, as_array(scratch, width),
                                      as_array(maps.score, width));
        return maps;
    }
    check_outputs(shape[2] == height && shape[3] == width, "detector");
    maps.scale.resize(scratch.size());
    maps.angle.resize(scratch.size());
    const core::heads::SoftmaxNmsHead parameters{as_array(head.scales), head.window_size, head.inverse_temperature,
                                                 head.layer_inverse_temperature};
    const bool is_valid = core::heads::apply_softmax_nms(pool_.get_handle(), parameters, channels,
                                                         as_array(scratch, width), maps.get_view());
    check_outputs(is_valid, "detector");
    return maps;
}

std::pair<std::vector<float>, std::vector<Point>> Extractor::run_descriptor(const Plan& plan, Keypoints& keypoints,
                                                                            core::sampling::Transform transform) const {
    const std::size_t count = keypoints.points.size();
    std::vector<Point> offsets(count);
    if (!descriptor_ || count == 0) {
        std::vector<float> descriptors(count * bundle_.descriptor_dim);
        kernels::describe_keypoints(plan.handle, keypoints.get_view(), transform,
                                    as_array(descriptors, bundle_.descriptor_dim), as_array(offsets));
        return {std::move(descriptors), std::move(offsets)};
    }
    auto outputs = run_on_patches(*descriptor_, {{"patches", plan, keypoints}}, transform);
    check_outputs(!outputs.empty() && outputs[0].size() == count * bundle_.descriptor_dim, "descriptor");
    if (outputs.size() > 1) {
        check_outputs(outputs[1].size() == 2 * count, "descriptor");
        std::copy(outputs[1].begin(), outputs[1].end(), as_array(offsets).data);
    }
    return {std::move(outputs[0]), std::move(offsets)};
}

std::vector<std::vector<float>> Extractor::run_on_patches(const Network& network,
                                                          const std::vector<PatchSource>& sources,
                                                          core::sampling::Transform transform) const {
    const auto count = static_cast<std::int64_t>(sources[0].keypoints.points.size());
    const std::int64_t sample_count = sources[0].plan.handle.model.pattern.samples.shape[0];
    const std::int64_t batch_size =
        std::max<std::int64_t>((uses_gpu_ ? GPU_SAMPLES_PER_BATCH : CPU_SAMPLES_PER_BATCH) / sample_count, 1);
    std::vector<std::vector<float>> patches(sources.size());
    std::vector<std::vector<float>> outputs;
    for (std::int64_t start = 0; start < count; start += batch_size) {
        const std::int64_t row_count = std::min(batch_size, count - start);
        std::vector<NetworkInput> inputs;
        for (const auto& [input_name, plan, keypoints] : sources) {
            auto& rows = patches[inputs.size()];
            rows.resize(row_count * sample_count);
            kernels::sample_patches(plan.handle, keypoints.get_view(), start, transform, as_array(rows, sample_count));
            inputs.push_back({input_name, rows.data(), {row_count, sample_count}});
        }
        const auto results = network.run_padded(inputs, uses_gpu_ ? batch_size : row_count);
        outputs.resize(results.size());
        for (std::size_t index = 0; index < results.size(); ++index) {
            outputs[index].insert(outputs[index].end(), results[index].values.begin(), results[index].values.end());
        }
    }
    return outputs;
}

}  // namespace rfmatch
