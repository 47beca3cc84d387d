// Attention on Hopper: one warpgroup loads, and each other warpgroup takes 64 rows through the keys, a tile at a time.
#pragma once

#include "cutlass_gen_attention_load.cuh"
#include "cutlass_gen_attention_main_loop.cuh"

namespace cutlass_gen {

// The workspace may hold anything. Unlike a memset, this lets the kernel after it set itself up meanwhile. That may come
// before the wait, because it is always TiledAttention, which starts no other before its own wait.
template <class Config>
struct ClearCounter {
  static constexpr int kThreads = 1, kBlocksAtOnce = 0;
  using Problem = int*;

#ifdef __CUDACC__
  __device__ static void run(Problem counter) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    *counter = 0;
  }
#endif
};

template <class Config>
struct TiledAttention {
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Schedule = attention::Schedule;
  using Problem = attention::TmaProblem<Config>;
  static constexpr int kThreads = Config::kThreads, kBlocksAtOnce = 1;

  static bool describe_tensors(Problem& problem) {
    using attention::kPanel;
    const Arguments& arguments = problem.arguments;
    const Shape& shape = problem.shape;
    const int pack = problem.schedule.pack;
    int queries = shape.seq_q, keys = shape.seq_kv, pages = shape.batch;
    if constexpr (Config::kVarlen) queries = shape.total_q;
    if constexpr (Config::kPackedKeys) keys = attention::Sequence<Config>::packed_keys(shape);
    if constexpr (Config::kPaged) keys = shape.pages ? Config::kPageSize : 0, pages = max(1, shape.pages);
    if constexpr (Config::kBiasRows > 0) {
      problem.bias_box = {shape.bias_head_stride ? pack : 1, shape.bias_query_stride ? problem.tiling.tile_queries : 1};
      const Axis axes[] = {{shape.seq_kv, 1, kPanel}, {shape.heads, shape.bias_head_stride, problem.bias_box.heads},
                           {shape.seq_q, shape.bias_query_stride, problem.bias_box.queries}, {shape.batch, shape.bias_batch_stride, 1}};
      if (!describe_tensor(&problem.bias, arguments.bias_data, axes)) return false;
    }
    const auto* q = Config::q(arguments, shape);
    if constexpr (!Config::kGathers) {
      // With no keys at all, K and V may be null. Their maps then only serve to fill tiles with zeros.
      const auto describe = [&](CUtensorMap* map, const auto* data, int width, int64_t head_stride, int64_t token_stride, int64_t page_stride) {
        return describe_tensor(map, keys ? data : q, {{width, 1, kPanel}, {shape.kv_heads, head_stride, 1}, {max(1, keys), token_stride, Config::kBoxKeys}, {pages, page_stride, 1}});
      };
      if (!describe(&problem.k, Config::k(arguments, shape), shape.head_dim, shape.k_head_stride, shape.k_token_stride, shape.k_batch_stride) ||
          !describe(&problem.v, Config::v(arguments, shape), shape.head_dim_v, shape.v_head_stride, shape.v_token_stride, shape.v_batch_stride)) return false;
    }
    return describe_tensor(&problem.q, q, {{shape.head_dim, 1, kPanel}, {shape.heads, shape.q_head_stride, pack},
                           {queries, shape.q_token_stride, 64 / pack}, {shape.batch, shape.q_batch_stride, 1}}) &&
           describe_tensor(&problem.out, arguments.out, {{shape.head_dim_v, 1, kPanel}, {shape.heads, shape.out_head_stride, pack},
                           {queries, shape.out_token_stride, max(1, 16 / pack)}, {shape.batch, shape.out_batch_stride, 1}});
  }

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<TiledAttention>(Config::kSharedBytes)) return status;
    int multiprocessors;
    if (const int status = count_multiprocessors(&multiprocessors, stream)) return status;

    if (!attention::Tiling<Config>::can_count(shape, schedule)) return kSizeOutOfRange;
    char* const partials = static_cast<char*>(workspace) + (schedule.counter ? kWorkspaceAlignment : 0);
    Problem problem{attention::Problem<Config>::of(arguments, shape, schedule, multiprocessors, partials), schedule, static_cast<int*>(workspace)};
    if (!describe_tensors(problem)) return kTensorMapRefused;

    const Start start = pdl_if(schedule.pdl);
    int blocks = min(problem.tiling.count, multiprocessors);
    if (schedule.counter) {
      if (const int status = enqueue<ClearCounter<Config>>(problem.counter, {1, 0, 1, start}, stream)) return status;
    } else if (!Config::kBalanced) {
      blocks = ceil_div(problem.tiling.count, ceil_div(problem.tiling.count, multiprocessors));  // The fewest that finish in the fewest waves.
    }
    if (const int status = enqueue<TiledAttention>(problem, {blocks, Config::kSharedBytes, 1, start}, stream)) return status;
    return CombineSplits<Config>::launch(problem, multiprocessors, start, stream);
  }

#ifdef __CUDACC__
  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    constexpr int kLoaderWarp = 4 * Config::kWarpgroups, kWriters = Config::kGathers ? attention::kTeamThreads : 1;
    const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32;
    const attention::Shared<Config> memory(shared);

    if (warp == 0) memory.queries.initialise(4, lane);
    if (warp == 1) memory.keys.initialise(4 * Config::kWarpgroups, lane, kWriters);
    if (warp == 2) memory.values.initialise(4 * Config::kWarpgroups, lane, kWriters);
    if (warp == kLoaderWarp && lane == 0) Config::kGathers ? prefetch_maps(problem.q) : prefetch_maps(problem.q, problem.k, problem.v);
    __syncthreads();

    if (warp >= kLoaderWarp) {
      if constexpr (Config::kLoaderRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<Config::kLoaderRegisters>();
      attention::load_tiles(problem, memory, warp - kLoaderWarp);
    } else {
      if constexpr (Config::kMathRegisters > 0) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
      wait_for_previous_kernel();
      attention::Warp<Config>{problem, memory, warp, lane}.compute_tiles();
    }
  }
#endif
};

}  // namespace cutlass_gen
