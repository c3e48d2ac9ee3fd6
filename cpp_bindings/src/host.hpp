// What the kernels need from their host: array views, workspaces and a thread pool.
#pragma once

#include <cstdlib>
#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "core.hpp"
#include "rfmatch/features.hpp"

namespace rfmatch {

// Returns `values` as an array whose axes after the first have `trailing_sizes`, which are positive.
template <typename Vector, typename... Sizes>
auto as_array(Vector& values, Sizes... trailing_sizes) {
    const std::int64_t row_size = (std::int64_t{1} * ... * trailing_sizes);
    const std::int64_t row_count = static_cast<std::int64_t>(values.size()) / row_size;
    using Element = std::remove_pointer_t<decltype(values.data())>;
    return core::Array<Element, 1 + sizeof...(Sizes)>{values.data(),
                                                      {row_count, static_cast<std::int64_t>(trailing_sizes)...}};
}

// Return `points` as an (N, 2) array.
inline core::Array<float, 2> as_array(std::vector<Point>& points) {
    return {reinterpret_cast<float*>(points.data()), {static_cast<std::int64_t>(points.size()), 2}};
}
inline core::Array<const float, 2> as_array(const std::vector<Point>& points) {
    return {reinterpret_cast<const float*>(points.data()), {static_cast<std::int64_t>(points.size()), 2}};
}

// Returns `Matches::indices` as an (N, 2) array.
inline core::Array<std::int64_t, 2> as_array(std::vector<std::array<std::int64_t, 2>>& pairs) {
    return {reinterpret_cast<std::int64_t*>(pairs.data()), {static_cast<std::int64_t>(pairs.size()), 2}};
}

// Uninitialized bytes that start at a cache line.
class Buffer {
public:
    // Returns a view of `byte_count` bytes. If they exceed the capacity, the content is discarded.
    core::Array<std::uint8_t, 1> resize(std::int64_t byte_count);
    core::Array<std::uint8_t, 1> get_view() const { return {data_.get(), {size_}}; }

private:
    std::unique_ptr<std::uint8_t, decltype(&std::free)> data_{nullptr, &std::free};
    std::int64_t size_ = 0;
    std::int64_t capacity_ = 0;
};

// Reusable buffers: each concurrent call gets its own, and a sequence of calls allocates once.
class WorkspacePool {
public:
    // Returns a buffer of `byte_count` bytes, which goes back to the pool when the pointer is destroyed.
    std::shared_ptr<Buffer> acquire(std::int64_t byte_count) const;

private:
    mutable std::mutex mutex_;
    mutable std::vector<std::unique_ptr<Buffer>> idle_buffers_;
};

// Owns the worker threads of kernels/thread_pool.py, which start on first use and block while idle.
class ThreadPool {
public:
    explicit ThreadPool(int thread_count);
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;
    ~ThreadPool();

    const core::thread_pool::ThreadPool& get_handle() const { return handle_; }

private:
    std::vector<std::int64_t> state_;
    core::thread_pool::ThreadPool handle_;
};

// Returns the number of cores on which this process may run.
int get_cpu_count();

}  // namespace rfmatch
