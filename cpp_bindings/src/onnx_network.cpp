// Network on ONNX Runtime. The library is loaded with dlopen, so a program that uses no graph never loads it.
#include <dlfcn.h>

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>

#include "network.hpp"
#include "text.hpp"

namespace rfmatch {
namespace {

constexpr std::size_t MAX_CACHED_SESSIONS = 4;
constexpr const char* TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY";

Ort::Env* load_onnxruntime() {
    // ONNX Runtime reads the variable when it is loaded. A value that the user has set is kept.
    const bool is_user_choice = std::getenv(TELEMETRY_VARIABLE) != nullptr;
    if (!is_user_choice) setenv(TELEMETRY_VARIABLE, "1", 0);

    Dl_info own_library{};
    dladdr(reinterpret_cast<void*>(&load_onnxruntime), &own_library);
    const auto path = std::filesystem::path(own_library.dli_fname).parent_path() / RFMATCH_ONNXRUNTIME_PATH;
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw BackendError(join_text("cannot load ONNX Runtime: ", dlerror()));
    const auto get_api_base = reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(library, "OrtGetApiBase"));
    const OrtApi* api = get_api_base ? get_api_base()->GetApi(ORT_API_VERSION) : nullptr;
    if (!api) throw BackendError(join_text(path.string(), " is not ONNX Runtime 1.", ORT_API_VERSION, " or later"));
    Ort::InitApi(api);

    auto* environment = new Ort::Env(ORT_LOGGING_LEVEL_ERROR, "rfmatch");
    if (!is_user_choice) environment->DisableTelemetryEvents();
    return environment;
}

Ort::Env& get_environment() {
    static Ort::Env* environment = load_onnxruntime();  // never destroyed: a global Matcher may outlive this static
    return *environment;
}

void require_provider(const std::string& provider) {
    const auto available = Ort::GetAvailableProviders();
    if (std::find(available.begin(), available.end(), provider) == available.end()) {
        throw BackendError("this ONNX Runtime has no " + provider + "; build rfmatch against one that has");
    }
}

// `profile_shapes` are the only shapes of the inputs on a GPU.
Ort::SessionOptions create_session_options(const Options& options, const std::string& profile_shapes) {
    Ort::SessionOptions session_options;
    session_options.SetIntraOpNumThreads(options.threads);
    session_options.AddConfigEntry("session.force_spinning_stop", "1");  // workers block between runs
    session_options.DisableMemPattern();                                 // it would keep a plan for every input shape
    if (options.backend == Backend::tensorrt) {
        // Without a profile, the provider rebuilds its engine inside a call whenever a shape is new. It also never
        // clears TensorRT's TF32 flag, which is safe only because no graph holds image coordinates.
        auto shapes_name = profile_shapes;
        std::replace_if(shapes_name.begin(), shapes_name.end(), [](char c) { return c == ':' || c == ','; }, '-');
        const auto cache_directory = options.engine_cache / shapes_name;
        std::filesystem::create_directories(cache_directory);
        Ort::TensorRTProviderOptions tensorrt;
        tensorrt.Update({{"trt_profile_min_shapes", profile_shapes},
                         {"trt_profile_opt_shapes", profile_shapes},
                         {"trt_profile_max_shapes", profile_shapes},
                         {"trt_engine_cache_enable", "1"},
                         {"trt_engine_cache_path", cache_directory.string()},
                         {"trt_timing_cache_enable", "1"}});
        session_options.AppendExecutionProvider_TensorRT_V2(*tensorrt);
    }
    if (options.backend != Backend::cpu) {  // under TensorRT, it runs the operators that TensorRT lacks
        Ort::CUDAProviderOptions cuda;
        cuda.Update({{"use_tf32", "0"}, {"cudnn_conv_algo_search", "HEURISTIC"}});
        session_options.AppendExecutionProvider_CUDA_V2(*cuda);
    }
    return session_options;
}

Ort::Value wrap_input(const NetworkInput& input, const Ort::MemoryInfo& memory) {
    std::size_t element_count = 1;
    for (const auto size : input.shape) element_count *= size;
    const auto wrap = [&](auto* data) {
        auto* values = const_cast<std::decay_t<decltype(*data)>*>(data);
        return Ort::Value::CreateTensor(memory, values, element_count, input.shape.data(), input.shape.size());
    };
    return std::visit(wrap, input.data);
}

class OnnxNetwork : public Network {
public:
    OnnxNetwork(const std::filesystem::path& graph_path, const Options& options)
        : graph_path_(std::filesystem::absolute(graph_path)), options_(options) {
        get_environment();
        if (options.backend == Backend::tensorrt) require_provider("TensorrtExecutionProvider");
        if (options.backend != Backend::cpu) require_provider("CUDAExecutionProvider");
        if (options.backend == Backend::cpu) get_session({});
    }

    std::vector<Tensor> run(const std::vector<NetworkInput>& inputs) const override try {
        const auto session = get_session(inputs);
        const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
        Ort::IoBinding binding(*session);
        for (const auto& input : inputs) binding.BindInput(input.name.c_str(), wrap_input(input, memory));
        for (const auto& name : session->GetOutputNames()) binding.BindOutput(name.c_str(), memory);
        binding.SynchronizeInputs();
        session->Run(Ort::RunOptions{}, binding);
        binding.SynchronizeOutputs();

        std::vector<Tensor> outputs;
        for (const auto& value : binding.GetOutputValues()) {
            const auto info = value.GetTensorTypeAndShapeInfo();
            if (info.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
                throw ModelError("every output of " + graph_path_.string() + " must be float32");
            }
            const float* values = value.GetTensorData<float>();
            outputs.push_back({info.GetShape(), {values, values + info.GetElementCount()}});
        }
        return outputs;
    } catch (const Ort::Exception& error) {
        throw BackendError("ONNX Runtime cannot run " + graph_path_.string() + ": " + error.what());
    }

private:
    std::shared_ptr<Ort::Session> get_session(const std::vector<NetworkInput>& inputs) const try {
        const auto shapes = options_.backend == Backend::cpu ? "" : format_profile_shapes(inputs);
        const std::lock_guard lock(mutex_);
        const auto has_shapes = [&](const auto& entry) { return entry.first == shapes; };
        if (const auto found = std::find_if(sessions_.begin(), sessions_.end(), has_shapes); found != sessions_.end()) {
            sessions_.splice(sessions_.begin(), sessions_, found);
        } else {
            const auto session_options = create_session_options(options_, shapes);
            sessions_.emplace_front(
                shapes, std::make_shared<Ort::Session>(get_environment(), graph_path_.c_str(), session_options));
            if (sessions_.size() > MAX_CACHED_SESSIONS) sessions_.pop_back();
        }
        return sessions_.front().second;
    } catch (const Ort::Exception& error) {
        throw BackendError("ONNX Runtime cannot load " + graph_path_.string() + ": " + error.what());
    } catch (const std::filesystem::filesystem_error& error) {
        throw BackendError(join_text("cannot create the engine cache: ", error.what()));
    }

    std::filesystem::path graph_path_;
    Options options_;
    mutable std::mutex mutex_;
    mutable std::list<std::pair<std::string, std::shared_ptr<Ort::Session>>> sessions_;  // most recently used first
};

}  // namespace

std::unique_ptr<Network> create_network(const std::filesystem::path& graph_path, const Options& options) {
    return std::make_unique<OnnxNetwork>(graph_path, options);
}

}  // namespace rfmatch
