// Runs a grid one block at a time, and fails where a GPU would hang or fault.
#include <ucontext.h>

#include <mutex>
#include <vector>

#include "cuda/runtime.h"

namespace rlfuse::cuda_host {

dim3 threadIdx, blockIdx, blockDim, gridDim;
Counters counters;

namespace {

constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = 32 << 10;

enum class State { at_shuffle, at_barrier, done };

struct Fiber {
  ucontext_t context;
  State state;
  double offered, received;
  unsigned from_lane;
};

Fiber fibers[kMostThreads];
ucontext_t scheduler;
const std::function<void()>* body;
bool misaligned;

void wait(State state) {
  fibers[threadIdx.x].state = state;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

void start() {
  (*body)();
  wait(State::done);
}

// Runs a warp as far as it can go, so that a missing barrier shows. Returns where it stopped.
State run_warp(unsigned warp) {
  Fiber* lanes = fibers + 32 * warp;
  for (;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = 32 * warp + lane;
      swapcontext(&scheduler, &lanes[lane].context);
      if (lanes[lane].state != lanes[0].state) throw std::runtime_error("a warp diverged");
    }
    if (lanes[0].state != State::at_shuffle) return lanes[0].state;
    for (unsigned lane = 0; lane < 32; ++lane) {
      lanes[lane].received = lanes[lanes[lane].from_lane].offered;
    }
  }
}

void run_block() {
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {stacks.data() + i * kStackBytes, 0, kStackBytes};
    makecontext(&fibers[i].context, start, 0);
  }
  const unsigned warps = blockDim.x / 32;
  const bool backwards = ++counters.blocks % 2;
  for (unsigned finished = 0; finished < warps;) {
    for (unsigned i = 0; i < warps; ++i) {
      finished += run_warp(backwards ? warps - 1 - i : i) == State::done;
    }
    if (finished % warps) throw std::runtime_error("not every thread reached a barrier");
  }
}

}  // namespace

void __syncthreads() { wait(State::at_barrier); }

double exchange(double x, unsigned from_lane) {
  Fiber& self = fibers[threadIdx.x];
  self.offered = x, self.from_lane = from_lane;
  wait(State::at_shuffle);
  return self.received;
}

void count_access(const void* global, int bytes) {
  misaligned |= reinterpret_cast<uintptr_t>(global) % bytes != 0;
  (bytes == 16 ? counters.wide_bytes : counters.narrow_bytes) += bytes;
}

void run_grid(dim3 grid, int threads, const std::function<void()>& thread) {
  static std::mutex one_grid;
  const std::lock_guard lock(one_grid);
  if (threads < 32 || threads > kMostThreads || threads % 32 || grid.y < 1 || grid.y > 65535) {
    throw std::runtime_error("invalid launch geometry");
  }
  gridDim = grid, blockDim = dim3(threads), body = &thread, misaligned = false;
  ++counters.launches;
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
  }
  if (misaligned) throw std::runtime_error("misaligned address");
}

}  // namespace rlfuse::cuda_host

// For ctypes.
extern "C" __attribute__((visibility("default"))) void* rlfuse_cuda_host_counters() {
  return &rlfuse::cuda_host::counters;
}
