// Runs the unchanged kernels on a CPU, with one fiber per thread and one block at a time.
//
// Each warp runs alone up to the next block barrier, and its lanes take turns between warp operations. Odd blocks
// reverse both orders, so that a missing barrier changes the result. It cannot show races between blocks, device
// rounding or speed.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

using std::abs;
using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr int MAX_THREAD_COUNT = 1024;
constexpr int LANE_COUNT = 32;
constexpr int STACK_BYTES = (1 << 15) + 320;  // not a power of two, so that the stacks use different cache sets

enum State { RUNNABLE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

struct Fiber {
    void* context[5];
    Index thread_index;
    State state;
};

static Fiber fibers[MAX_THREAD_COUNT];
alignas(64) static char stacks[MAX_THREAD_COUNT][STACK_BYTES];
static void* scheduler_context[5];
static std::function<void()> kernel_body;
static int current_thread;
static int pending_vote_count, vote_count;   // of __syncthreads_count
static uint64_t lane_values[2][LANE_COUNT];  // alternate rounds of a warp write alternate rows
static int round_parity;
static bool has_divergence;  // only some lanes of a warp reached a warp operation

// The builtins switch stacks without the system call of swapcontext, which would dominate the run time.
__attribute__((noipa, no_sanitize_address)) static void jump_to(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noipa, no_sanitize_address)) static void switch_context(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

static void suspend_fiber(State state) {
    fibers[current_thread].state = state;
    switch_context(fibers[current_thread].context, scheduler_context);
}

static void run_fiber() {
    for (;;) {
        suspend_fiber(FINISHED);
        kernel_body();
    }
}

__attribute__((noipa, no_sanitize_address)) static void start_fiber(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    current_thread = thread;
    if (!__builtin_setjmp(scheduler_context)) setcontext(&context);
}

static void run_warp(int first_thread, bool is_reversed) {
    for (int waiting_count = 1; waiting_count;) {
        waiting_count = 0;
        round_parity ^= 1;
        for (int lane = 0; lane < LANE_COUNT; ++lane) {
            current_thread = first_thread + (is_reversed ? LANE_COUNT - 1 - lane : lane);
            Fiber& fiber = fibers[current_thread];
            if (fiber.state > AT_WARP_BARRIER) continue;
            threadIdx = fiber.thread_index;
            switch_context(scheduler_context, fiber.context);
            waiting_count += fiber.state == AT_WARP_BARRIER;
        }
        has_divergence |= waiting_count % LANE_COUNT != 0;
    }
}

static void run_block(int thread_count, bool is_reversed) {
    for (int thread = 0; thread < thread_count; ++thread) fibers[thread].state = RUNNABLE;
    for (bool is_running = true; is_running;) {
        for (int offset = 0; offset < thread_count; offset += LANE_COUNT)
            run_warp(is_reversed ? thread_count - LANE_COUNT - offset : offset, is_reversed);
        vote_count = std::exchange(pending_vote_count, 0);
        is_running = false;
        for (int thread = 0; thread < thread_count; ++thread)
            if (fibers[thread].state == AT_BLOCK_BARRIER) {
                fibers[thread].state = RUNNABLE;
                is_running = true;
            }
    }
}

// `dimensions` is the grid, then the block. Returns whether every warp operation was reached by a whole warp.
static bool run_grid(const unsigned* dimensions) {
    static int started_count = 0;
    static unsigned block_count = 0;  // over all launches, so that kernels of one block see both orders too
    gridDim = {dimensions[0], dimensions[1], dimensions[2]};
    blockDim = {dimensions[3], dimensions[4], dimensions[5]};
    int thread_count = blockDim.x * blockDim.y * blockDim.z;
    while (started_count < thread_count) start_fiber(started_count++);
    for (unsigned thread = 0; thread < unsigned(thread_count); ++thread)
        fibers[thread].thread_index = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                                       thread / blockDim.x / blockDim.y};
    has_divergence = false;
    for (unsigned block = 0; block < gridDim.x * gridDim.y * gridDim.z; ++block) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        run_block(thread_count, __builtin_parity(block_count++));
    }
    return !has_divergence;
}

template <typename... Parameters, size_t... INDICES>
void call_kernel(void (*kernel)(Parameters...), void** arguments, std::index_sequence<INDICES...>) {
    kernel(*static_cast<Parameters*>(arguments[INDICES])...);
}

template <typename... Parameters>
bool launch_kernel(void (*kernel)(Parameters...), const unsigned* dimensions, void** arguments) {
    kernel_body = [=] { call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    return run_grid(dimensions);
}

// The size of each parameter in bytes, followed by 0.
template <typename... Parameters>
const int* get_parameter_sizes(void (*)(Parameters...)) {
    static const int sizes[] = {sizeof(Parameters)..., 0};
    return sizes;
}

// Publishes `value`, and returns the values of all lanes.
template <typename Value>
const uint64_t* exchange_in_warp(Value value) {
    uint64_t* values = lane_values[round_parity];
    std::memcpy(&values[current_thread % LANE_COUNT], &value, sizeof(Value));
    suspend_fiber(AT_WARP_BARRIER);
    return values;
}
}  // namespace emulator

inline void __syncthreads() { emulator::suspend_fiber(emulator::AT_BLOCK_BARRIER); }
inline void __syncwarp() { emulator::suspend_fiber(emulator::AT_WARP_BARRIER); }

inline int __syncthreads_count(bool predicate) {
    emulator::pending_vote_count += predicate;
    __syncthreads();
    return emulator::vote_count;
}

template <typename Value>
Value __shfl_sync(unsigned, Value value, int lane) {
    std::memcpy(&value, emulator::exchange_in_warp(value) + lane, sizeof(Value));
    return value;
}

template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int distance) {
    return __shfl_sync(mask, value, emulator::current_thread % emulator::LANE_COUNT ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool predicate) {
    const uint64_t* values = emulator::exchange_in_warp(uint64_t(predicate));
    unsigned lanes = 0;
    for (int lane = 0; lane < emulator::LANE_COUNT; ++lane) lanes |= values[lane] << lane;
    return lanes;
}

template <typename Value>
Value atomicAdd(Value* address, Value value) { return std::exchange(*address, *address + value); }
template <typename Value>
Value atomicMax(Value* address, Value value) { return std::exchange(*address, max(*address, value)); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
#define __ffs __builtin_ffs
#define __fdividef(dividend, divisor) (float(dividend) / float(divisor))
#define cospif(half_turns) float(std::cos(M_PI * (half_turns)))
#define sinpif(half_turns) float(std::sin(M_PI * (half_turns)))

#define EXPORT_KERNEL(kernel)                                                         \
    extern "C" bool launch_##kernel(const unsigned* dimensions, void** arguments) {   \
        return emulator::launch_kernel(kernel, dimensions, arguments);                \
    }                                                                                 \
    extern "C" const int* get_parameter_sizes_##kernel() { return emulator::get_parameter_sizes(kernel); }

#include "kernels.h"  // written by emulator.py: the CUDA source, and an EXPORT_KERNEL of each kernel
