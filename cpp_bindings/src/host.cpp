#include "host.hpp"

#include <sched.h>
#include <sys/auxv.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>

#include "rfmatch/errors.hpp"

namespace rfmatch {
namespace {

std::set<std::string> split_words(const std::string& text) {
    std::istringstream stream(text);
    return {std::istream_iterator<std::string>(stream), {}};
}

std::set<std::string> read_cpu_flags() {
#ifdef __aarch64__
    return split_words(getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "asimddp" : "");
#else
    std::ifstream cpu_info("/proc/cpuinfo");
    for (std::string line; std::getline(cpu_info, line);) {
        if (line.rfind("flags", 0) == 0) return split_words(line);
    }
    return {};
#endif
}

std::size_t select_target() {
    const char* variable = std::getenv("RFMATCH_CPU_TARGET");
    const std::string requested_name = variable ? variable : "";
    const auto flags = read_cpu_flags();
    std::string supported_names;
    for (std::size_t index = 0; index < std::size(core::TARGETS); ++index) {
        const auto& target = core::TARGETS[index];
        const auto required_flags = split_words(target.required_flags);
        if (!std::includes(flags.begin(), flags.end(), required_flags.begin(), required_flags.end())) continue;
        if (requested_name.empty() || requested_name == target.name) return index;
        supported_names += std::string(supported_names.empty() ? "" : ", ") + target.name;
    }
    throw BackendError("RFMATCH_CPU_TARGET must be one of " + supported_names + ", got '" + requested_name + "'");
}

}  // namespace

std::size_t core::get_target_index() {
    static const std::size_t index = select_target();
    return index;
}

core::Array<std::uint8_t, 1> Buffer::resize(std::int64_t byte_count) {
    if (byte_count > capacity_) {
        const std::size_t line_count = (byte_count + core::ALIGNMENT_BYTES - 1) / core::ALIGNMENT_BYTES;
        void* data = std::aligned_alloc(core::ALIGNMENT_BYTES, line_count * core::ALIGNMENT_BYTES);
        if (!data) throw std::bad_alloc();
        data_.reset(static_cast<std::uint8_t*>(data));
        capacity_ = byte_count;
    }
    size_ = byte_count;
    return get_view();
}

std::shared_ptr<Buffer> WorkspacePool::acquire(std::int64_t byte_count) const {
    auto buffer = std::make_unique<Buffer>();
    if (const std::lock_guard lock(mutex_); !idle_buffers_.empty()) {
        buffer = std::move(idle_buffers_.back());
        idle_buffers_.pop_back();
    }
    buffer->resize(byte_count);
    const auto release = [this](Buffer* released) {
        const std::lock_guard lock(mutex_);
        idle_buffers_.emplace_back(released);
    };
    return {buffer.release(), release};
}

ThreadPool::ThreadPool(int thread_count)
    : state_(core::thread_pool::STATE_SIZE),
      handle_{as_array(state_), std::min<std::int64_t>(thread_count, core::thread_pool::MAX_THREAD_COUNT)} {
    core::get_target_index();  // throw here, not in the destructor
}

ThreadPool::~ThreadPool() { core::thread_pool::stop_workers(handle_); }

int get_cpu_count() {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
}

}  // namespace rfmatch
