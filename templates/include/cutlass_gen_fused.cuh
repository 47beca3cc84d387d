// Launches a graph's fused steps. Each is a struct of its tensors and sizes, which is called for each of its items() by
// a group of kGroup threads. Steps that are independent may share a launch, in which each has some of the blocks.
#pragma once

#include "cutlass_gen_graph.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

template <class Step, int Threads>
struct BlocksOf {
  using Index = typename Step::Index;
  static constexpr Index kItemsEach = Threads / Step::kGroup;
  Step step;
  Index items, blocks;

  BlocksOf(const Step& step) : step(step), items(step.items()), blocks((items + kItemsEach - 1) / kItemsEach) {}

  // Counts the block down by its own, if it belongs to a later step.
  __device__ bool takes(unsigned& block, bool is_only_step) const {
    if (!is_only_step && block >= blocks) return block -= blocks, false;
    const Index item = Index(block) * kItemsEach + threadIdx.x / Step::kGroup;
    if (kItemsEach == 1 || item < items) step(item, threadIdx.x % Step::kGroup);
    return true;
  }
};

template <int Threads, class... Steps>
__global__ __launch_bounds__(Threads) void run_fused(const BlocksOf<Steps, Threads>... steps) {
  wait_for_previous_kernel(), let_next_kernel_start();
  unsigned block = blockIdx.x;
  (steps.takes(block, sizeof...(Steps) == 1) || ...);
}

template <class... Steps>
int launch_fused(Start start, cudaStream_t stream, const Steps&... steps) {
  constexpr int kThreads = std::min({Steps::kThreads...}), kMostSharedBytes = std::max({Steps::kMostSharedBytes...});
  const void* function = reinterpret_cast<const void*>(run_fused<kThreads, Steps...>);
  const int shared_bytes = std::max({steps.shared_bytes()...});
  return [&](BlocksOf<Steps, kThreads>... own) -> int {
    const int64_t blocks = (int64_t(own.blocks) + ...);
    if (blocks == 0) return kSuccess;
    // Always the most, because another thread may be launching with other sizes.
    if (const int status = kMostSharedBytes > 1024 ? allow_shared_memory(function, kMostSharedBytes) : kSuccess) return status;
    void* parameters[] = {&own...};
    return enqueue_function(function, kThreads, {blocks, shared_bytes, /*cluster*/ 1, start}, parameters, stream);
  }(steps...);
}

}  // namespace cutlass_gen
