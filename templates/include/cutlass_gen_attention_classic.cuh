// Attention from the parts of CUTLASS's example 41. Its own kernels have no window, need an aligned bias, use 32-bit
// offsets and 16-bit grid axes, and divide by zero for a query that sees no key.
#pragma once

#include "cutlass_gen_attention.cuh"
#include "cutlass_gen_cutlass_types.cuh"
#include "cutlass_gen_launch.cuh"

#include <cfloat>
#include <cutlass/gemm/device/default_gemm_configuration.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <../examples/41_fused_multi_head_attention/default_fmha_grouped.h>

namespace cutlass_gen {

// One block's queries, all of one head. With Config::kWide, accumulators are kept in memory between tiles of keys.
template <class Config>
struct ClassicAttentionBlock {
  static constexpr int kTileQueries = Config::kTileQueries, kTileKeys = Config::kTileKeys;
  using Stored = CutlassType<typename Config::Element>;
  using Parts = cutlass::gemm::kernel::DefaultFMHAGrouped<
      Stored, typename Config::Architecture, /*Aligned*/ Config::kAccessWidth * sizeof(Stored) == 16, kTileQueries, kTileKeys, /*MaxK*/ Config::kWide ? 65536 : kTileKeys>;
  using Example = typename Parts::FMHAKernel;
  using Scoring = typename Parts::MM0;
  using Summing = typename Parts::MM1;
  using Scores = typename Scoring::Mma::FragmentC;
  using Accumulators = typename Summing::Mma::FragmentC;
  using SharedMemory = typename Example::SharedStorage;
  static constexpr int kThreads = Example::kThreadCount;

  static_assert(sizeof(SharedMemory) <= Config::kSharedLimit, "too much shared memory for this architecture");
  static_assert(Example::kAlignmentQ == Config::kAccessWidth && Summing::kAlignmentB == Config::kAccessWidth, "the header states other alignments");
  static_assert(Example::kNeedsOutputAccumulatorBuffer * sizeof(typename Example::output_accum_t) == Config::kAccumulatorBytes, "the workspace has another size");

  const typename Config::Arguments& arguments;
  const typename Config::Shape& shape;
  SharedMemory& shared;
  float* accumulator;
  attention::Sequence<Config> sequence;
  int head, key_head, query, queries;
  int thread, warp, lane;

  __device__ cutlass::MatrixCoord warp_place() const { return {warp % Scoring::Mma::WarpCount::kM, warp / Scoring::Mma::WarpCount::kM}; }

  __device__ Scores score(int key, int keys) const {
    using Q = typename Scoring::IteratorA;
    using K = typename Scoring::IteratorB;
    Q q(typename Q::Params(typename Scoring::LayoutA(shape.q_token_stride)), for_cutlass(sequence.q_at(arguments, shape, head, query)), {queries, shape.head_dim}, thread, {0, 0});
    K k(typename K::Params(typename Scoring::LayoutB(shape.k_token_stride)), for_cutlass(sequence.k_at(arguments, shape, key_head, key)), {shape.head_dim, keys}, thread, {0, 0});
    Scores scores;
    scores.clear();
    typename Scoring::Mma multiply(shared.mm0, thread, warp, lane);
    multiply(ceil_div(shape.head_dim, Scoring::Mma::Shape::kK), scores, q, k, scores);
    return scores;
  }

  // Scales, biases and masks the scores, and leaves them in base 2.
  __device__ void adjust(Scores& scores, int key, int keys) const {
    auto corner = Scoring::AccumLambdaIterator::get_lane_offset(lane, warp, warp_place());
    int begin, end;
    attention::RowScores<Config> score_of;
    [[maybe_unused]] const typename Config::Element* bias;
    const auto start_row = [&](int row) {
      begin = sequence.begin_key(shape, query + row) - key;
      end = row < queries ? min(keys, sequence.end_key(query + row) - key) : 0;
      score_of = attention::RowScores<Config>::of(arguments, shape, sequence, head, query + row);
      if constexpr (Config::kBias) bias = sequence.bias_row(arguments, shape, head, query + row) + key * shape.bias_key_stride;
    };
    const auto visit = [&](int, int column, int index) {
      float score = -INFINITY;
      if ((!Config::kWindow || begin <= column) && column < end) {
        score = score_of(scores[index], key + column);
        if constexpr (Config::kBias) score += float(bias[column * int(shape.bias_key_stride)]);
      }
      if ((Config::kBias || Config::kScore) && score < -2e38f && score != -INFINITY) score = -2e38f;  // The type's minimum must stay finite in base 2.
      scores[index] = __fmaf_rn(score, attention::kLog2e, 0.f);  // Never -0, which the example's atomic maximum misorders.
    };
    Scoring::AccumLambdaIterator::iterateRows(corner, start_row, visit, [](int) {});
  }

  __device__ void weigh(Scores& scores, Accumulators& accumulators, bool is_first) const {
    // Its multiplication must be exact: fused with the subtraction of a huge maximum, it would leave a huge rest.
    constexpr float kLn2 = 0.693147182f;
    static_assert(kLn2 * attention::kLog2e == 1.f);
    Example::template iterative_softmax<typename Scoring::Mma::Operator::IteratorC>(
        accumulators, scores, shared.mi, shared.m_prime, shared.s_prime, shared.out_rescale, shared.addition_storage, lane, thread, warp,
        kTileKeys, is_first, warp_place(), kLn2);
    Scoring::B2bGemm::accumToSmem(shared.after_mm0.si, scores, lane, warp_place());
    __syncthreads();
  }

  __device__ typename Summing::IteratorB values(int key, int keys, int column) const {
    return {typename Summing::IteratorB::Params(typename Summing::LayoutB(shape.v_token_stride)), for_cutlass(sequence.v_at(arguments, shape, key_head, key)),
            {keys, shape.head_dim_v}, thread, {0, column}};
  }

  __device__ void request_values(int key, int keys, int column) const {
    if constexpr (Example::kPreloadV) Summing::Mma::prologue(shared.after_mm0.mm1, values(key, keys, column), thread, keys);
  }

  __device__ void add_values(Accumulators& accumulators, int key, int keys, int column) const {
    typename Summing::Mma multiply(shared.after_mm0.si.accum_ref(), shared.after_mm0.mm1.operand_B_ref(), thread, warp, lane);
    multiply.set_prologue_done(Example::kPreloadV);
    multiply(ceil_div(keys, Summing::Mma::Shape::kK), accumulators, values(key, keys, column), accumulators);
    Summing::Mma::drain_cp_asyncs();
    __syncthreads();
  }

  // Adds the earlier accumulators, unless these are the first, and normalises the last.
  template <bool First, bool Last>
  __device__ void store(const Accumulators& accumulators, int column) const {
    using Running = typename Summing::OutputTileIteratorAccum;
    using Destination = std::conditional_t<Last, typename Summing::OutputTileIterator, Running>;
    using Normalise = cutlass::epilogue::thread::MemoryEfficientAttentionNormalize<
        typename Destination::Element, float, Summing::EpilogueOutputOp::kCount, float, float, First, Last, cutlass::Array<float, kTileQueries>>;
    using Default = typename Summing::DefaultEpilogue;
    using Epilogue = cutlass::epilogue::threadblock::EpiloguePipelined<
        typename Default::Shape, typename Summing::Mma::Operator, Default::kPartitionsK, Destination, typename Default::AccumulatorFragmentIterator,
        typename Default::WarpTileIterator, typename Default::SharedLoadIterator, Normalise, typename Default::Padding, Default::kFragmentsPerIteration,
        /*IterationsUnroll*/ true, Running>;

    auto* out = for_cutlass(sequence.out_at(arguments, shape, head, query));
    // The output is packed, and the accumulator has the same layout within a sequence.
    const cutlass::layout::RowMajor layout(shape.out_token_stride);
    float* so_far = reinterpret_cast<float*>(out);
    if constexpr (Example::kNeedsOutputAccumulatorBuffer) {
      so_far = accumulator + int64_t(sequence.batch) * shape.seq_q * shape.heads * shape.head_dim_v + head * shape.out_head_stride + query * shape.out_token_stride;
    }
    const Running running(typename Running::Params(layout), so_far, {queries, shape.head_dim_v}, thread, {0, column});
    Epilogue epilogue(shared.epilogue_shared_storage(), thread, warp, lane);
    const Normalise normalise(shared.s_prime, shared.out_rescale);
    if constexpr (Last) {
      epilogue(normalise, Destination(typename Destination::Params(layout), out, {queries, shape.head_dim_v}, thread, {0, column}), accumulators, running);
    } else {
      epilogue(normalise, running, accumulators, running);
    }
    __syncthreads();
  }

  // Leaves what the epilogue divides by.
  __device__ void finish_row() const {
    const float total = shared.s_prime[thread];
    if constexpr (Config::kSinks || Config::kLse) {
      shared.s_prime[thread] = 1 / attention::finish_row(arguments, shape, sequence, head, query + thread, shared.mi[thread] / attention::kLog2e, total, true);
    } else if (total == 0) {
      shared.s_prime[thread] = 1;
    }
  }

  __device__ void store_zeros() const {
    if (thread < queries) attention::finish_row(arguments, shape, sequence, head, query + thread, -INFINITY, 0, true);
    for (int i = thread; i < queries * shape.head_dim_v; i += kThreads) {
      sequence.out_at(arguments, shape, head, query + i / shape.head_dim_v)[i % shape.head_dim_v] = 0.f;
    }
  }

  __device__ void attend() const {
    const int begin = max(0, sequence.begin_key(shape, query)), end = sequence.end_key(query + queries - 1);
    if (end <= begin) return store_zeros();
    if (thread < kTileQueries) {
      shared.s_prime[thread] = 0;
      // Finite, so that scores which are all masked give weights of zero.
      shared.mi[thread] = shared.m_prime[thread] = -FLT_MAX;
    }
    Accumulators accumulators;
    accumulators.clear();
    for (int key = begin, keys; key < end; key += keys) {
      keys = min(kTileKeys, end - key);
      if constexpr (Config::kPaged) keys = min(keys, Config::kPageSize - sequence.token_of(key));
      const bool is_first = key == begin, is_last = key + keys == end;
      __syncthreads();
      Scores scores = score(key, keys);
      Summing::Mma::drain_cp_asyncs();
      __syncthreads();
      request_values(key, keys, 0);
      adjust(scores, key, keys);
      weigh(scores, accumulators, is_first);
      if (is_last && thread < queries) finish_row();
      if constexpr (Config::kWide) {
        for (int column = 0; column < shape.head_dim_v; column += kTileKeys) {
          accumulators.clear();
          add_values(accumulators, key, keys, column);
          if (column + kTileKeys < shape.head_dim_v) request_values(key, keys, column + kTileKeys);
          if (is_first) {
            is_last ? store<true, true>(accumulators, column) : store<true, false>(accumulators, column);
          } else {
            is_last ? store<false, true>(accumulators, column) : store<false, false>(accumulators, column);
          }
        }
      } else {
        add_values(accumulators, key, keys, 0);
      }
    }
    if constexpr (!Config::kWide) store<true, true>(accumulators, 0);
  }
};

template <class Config>
struct ClassicAttention {
  using Block = ClassicAttentionBlock<Config>;
  using SharedMemory = typename Block::SharedMemory;
  static constexpr int kThreads = Block::kThreads, kBlocksAtOnce = (Block::Example::kPreloadV ? 512 : 384) / kThreads, kTileQueries = Config::kTileQueries;

  struct Schedule {};

  struct Problem {
    typename Config::Arguments arguments;
    typename Config::Shape shape;
    float* accumulator;
  };

  static int launch(const typename Config::Arguments& arguments, const typename Config::Shape& shape, Schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<ClassicAttention>(sizeof(SharedMemory))) return status;
    const Grid grid{int64_t(shape.batch) * shape.heads * ceil_div(shape.seq_q, kTileQueries), sizeof(SharedMemory)};
    return enqueue<ClassicAttention>({arguments, shape, static_cast<float*>(workspace)}, grid, stream);
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const auto& shape = problem.shape;
    // The last queries go first: under a causal mask they take longest.
    const int rows = ceil_div(shape.seq_q, kTileQueries), query = (rows - 1 - blockIdx.x % rows) * kTileQueries;
    const int head = blockIdx.x / rows % shape.heads, thread = threadIdx.x;
    const auto sequence = attention::Sequence<Config>::at(problem.arguments, shape, blockIdx.x / rows / shape.heads);
    if (query >= sequence.queries) return;
    Block{problem.arguments, shape, *reinterpret_cast<SharedMemory*>(shared), problem.accumulator, sequence,
          head, head / (shape.heads / shape.kv_heads), query, min(kTileQueries, sequence.queries - query),
          thread, cutlass::canonical_warp_idx_sync(), thread % 32}.attend();
  }
};

}  // namespace cutlass_gen
