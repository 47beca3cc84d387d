// Attention without WGMMA. A block takes one tile of queries through its keys: all of its threads copy, and each warp
// multiplies some strips of 16 rows with mma.sync.
#pragma once

#include "cutlass_gen_attention_mma_inputs.cuh"
#include "cutlass_gen_attention_splits.cuh"

namespace cutlass_gen {

#ifdef __CUDACC__
namespace attention {

template <class Config>
struct MmaWarp {
  static constexpr int kStrips = Config::kWarpRows / 16, kTileKeys = Config::kTileKeys, kStages = Config::kStages, kSlices = Config::kDepth / 16;
  using Element = typename Config::Element;
  using Queries = HeadTile<Config, Config::kTileRows, Config::kHeadDim>;
  using Results = HeadTile<Config, Config::kTileRows, Config::kHeadDimV>;
  using Keys = KeyStream<Config, false>;
  using Values = KeyStream<Config, true>;
  using Bias = BiasTile<Config>;

  const Problem<Config>& problem;
  const Tile<Config>& tile;
  char* shared;
  int first_strip, lane;

  Fragment held[Config::kHoldsQueries ? kSlices : 1][kStrips];
  Scorer<Config> scorers[kStrips];
  Softmax<Config> softmax[kStrips];
  Accumulators<Config> accumulators[kStrips];
  // Steps that start between the first two need no mask. From the third on, this warp sees nothing.
  int latest_begin, last_unmasked, furthest_end;

  __device__ char* key_tile(int stage) const { return shared + Config::kKeysOffset + stage * Keys::Tile::kBytes; }
  __device__ char* value_tile(int stage) const { return shared + Config::kValuesOffset + stage * Values::Tile::kBytes; }
  __device__ char* bias_tile(int stage) const { return shared + Config::kBiasOffset + stage * Bias::kBytes; }

  template <int Pending>
  __device__ static void await_tiles() {
    if constexpr (Config::kWarpsWorkAlone) cute::cp_async_wait<Pending>(), __syncwarp();
    else await_copies<Pending>();
  }

  __device__ Mask<Config> mask_of(int strip) const {
    Mask<Config> mask;
    mask.set(problem, tile, first_strip + strip, lane);
    return mask;
  }

  __device__ void find_masked_steps() {
    const Mask<Config> last = mask_of(kStrips - 1);
    const bool has_rows = tile.query + problem.tiling.row(first_strip, 0).query < tile.sequence.queries;
    latest_begin = Config::kWindow ? last.latest_begin : 0;
    last_unmasked = mask_of(0).nearest_end - kTileKeys;
    furthest_end = has_rows ? last.furthest_end : 0;
  }

  __device__ void copy_queries() const {
    Queries::Copy::begin(shared + Config::kQueriesOffset, [&](int lines, int bytes) {
      const auto* row = row_start<typename Queries::Copy>(problem, tile, lines, [&](int head, int query) { return tile.sequence.q_at(problem.arguments, problem.shape, head, query); });
      return Chunk{reinterpret_cast<const char*>(row) + bytes, row && Queries::holds(bytes)};
    });
  }

  __device__ void read_queries(int slice, Fragment (&to)[kStrips]) const {
    const FragmentReader<Queries, true, true> reader(16 * first_strip, 0, lane);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if constexpr (Config::kFloat8) CacheReader<Config, false>::template read_queries<Queries>(shared + Config::kQueriesOffset, first_strip + strip, slice, lane, to[strip]);
      else reader.read(shared + Config::kQueriesOffset, strip, slice, to[strip]);
    }
  }

  __device__ void find_scores(int stage, Scores<Config> (&scores)[kStrips]) {
    const CacheReader<Config, false> reader(0, 0, lane);
#pragma unroll
    for (int i = 0; i < kStrips * kTileKeys / 2; ++i) scores[i % kStrips][i / kStrips] = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      auto& queries = held[Config::kHoldsQueries ? slice : 0];
      if constexpr (!Config::kHoldsQueries) read_queries(slice, queries);
#pragma unroll
      for (int block = 0; block < kTileKeys / 16; ++block) {
        Fragment keys;
        reader.read(key_tile(stage), block, slice, keys);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) mma<Element>(scores[i / 2] + 8 * block + i % 2 * 4, queries[i / 2], keys, i % 2);
      }
    }
  }

  __device__ void scale(int stage, int key, int strip, Scores<Config>& scores) const {
    scorers[strip].apply(scores, key, lane);
    if constexpr (Config::kBiasRows > 0) {
      constexpr bool kOneLine = Config::kBiasRows == 1;
      const FragmentReader<Bias, true, true> reader(kOneLine ? 0 : 16 * first_strip, 0, kOneLine ? lane & 16 : lane);
#pragma unroll
      for (int i = 0; i < kTileKeys / 16; ++i) {
        Fragment pairs;
        reader.read(bias_tile(stage), kOneLine ? 0 : strip, i, pairs);
        scale_and_bias<Config>(scores, i, problem.shape, pairs);
      }
    } else {
      scale_without_tile<Config>(scores, problem, tile, key, first_strip + strip, lane);
    }
  }

  __device__ void hide(int key, Scores<Config> (&scores)[kStrips]) const {
    if (key <= last_unmasked && (!Config::kWindow || key >= latest_begin)) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Mask<Config> mask = mask_of(strip);
      mask.hide_past_the_end(scores[strip], 0, kTileKeys / 2, key, lane);
      if constexpr (Config::kWindow) mask.hide_before_the_window(scores[strip], key, lane);
    }
  }

  // Tops seldom move, so the lanes of a row compare their scores only when one of them asks for it.
  __device__ void move_tops(const Scores<Config> (&scores)[kStrips], float rate) {
    float best[kStrips][2];
    bool must_move = false;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      best[strip][0] = scores[strip][0], best[strip][1] = scores[strip][2];
      Softmax<Config>::find_best(scores[strip], 0, kTileKeys / 2, best[strip]);
      must_move |= softmax[strip].must_move(0, best[strip][0], rate) | softmax[strip].must_move(1, best[strip][1], rate);
    }
    if (!__any_sync(~0u, must_move)) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float fade[2];
      softmax[strip].move_top(best[strip], rate, fade);
#pragma unroll
      for (int i = 0; i < Config::kWidth / 2; ++i) accumulators[strip][i] *= fade[row_of(i)];
    }
  }

  // Weights are made 16 keys at a time, so that their exponentials run beside the products.
  __device__ void add_values(int stage, Scores<Config> (&scores)[kStrips], float rate) {
    const CacheReader<Config, true> reader(0, 0, lane);
#pragma unroll
    for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      Fragment weights[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        typename Softmax<Config>::Exponent exponent;
        softmax[strip].set_exponent(exponent, 0, rate), softmax[strip].set_exponent(exponent, 1, rate);
        softmax[strip].raise(scores[strip], 8 * slice, 8 * slice + 8, exponent);
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[strip][i] = pack<Weight<Config>>(scores[strip][8 * slice + 2 * i], scores[strip][8 * slice + 2 * i + 1]);
      }
#pragma unroll
      for (int block = 0; block < Config::kWidth / 16; ++block) {
        Fragment values;
        reader.read(value_tile(stage), block, slice, values);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) mma<Weight<Config>>(accumulators[i / 2] + 8 * block + i % 2 * 4, weights[i / 2], values, i % 2);
      }
    }
  }

  // With one stage, the values arrive during the scores and the next keys during the rest. With more, both are some
  // steps ahead, and a step needs one barrier. Only the first step can reach past the sequence's end.
  __device__ void take_steps() {
    const int last_key = tile.last_key();
    const float rate = rate_of<Config>(problem.shape);
    Keys keys(problem, tile);
    Values values(problem, tile);
    const auto in_sequence = [&](int key) { return [&, key](int line) { return line < tile.sequence.keys - key; }; };
    const auto in_tile = [&](int key) { return [&, key](int) { return key >= last_key; }; };
    const auto copy_keys = [&](int key, int stage, auto is_key) {
      keys.copy(key_tile(stage), is_key(key));
      if constexpr (Config::kBiasRows > 0) Bias::copy(problem, tile, key, key >= last_key, bias_tile(stage));
    };

    copy_queries();
    copy_keys(tile.key, 0, in_sequence);
    if constexpr (kStages > 1) values.copy(value_tile(0), in_sequence(tile.key));
    commit_copies();
#pragma unroll
    for (int stage = 1; stage < kStages - 1; ++stage) {
      copy_keys(tile.key - stage * kTileKeys, stage, in_tile);
      values.copy(value_tile(stage), in_tile(tile.key - stage * kTileKeys));
      commit_copies();
    }
    find_masked_steps();
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) scorers[strip].set(problem, tile, first_strip + strip, lane);
    constexpr int kPending = kStages > 1 ? kStages - 2 : 0;
    if constexpr (Config::kHoldsQueries) {
      await_tiles<kPending>();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) read_queries(slice, held[slice]);
    }

#pragma unroll 1
    for (int key = tile.key, stage = 0, free = kStages - 1; key >= last_key; key -= kTileKeys, free = stage, stage = stage == kStages - 1 ? 0 : stage + 1) {
      const int ahead = key - (kStages > 1 ? kStages - 1 : 1) * kTileKeys;
      await_tiles<kPending>();
      if constexpr (kStages > 1) copy_keys(ahead, free, in_tile), values.copy(value_tile(free), in_tile(ahead));
      else values.copy(value_tile(0), in_sequence(key));
      commit_copies();
      const bool sees = key < furthest_end;
      Scores<Config> scores[kStrips];
      if (sees) {
        find_scores(stage, scores);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) scale(stage, key, strip, scores[strip]);
      }
      if constexpr (kStages == 1) {
        await_tiles<0>();
        copy_keys(ahead, 0, in_tile);
        commit_copies();
      }
      if (sees) {
        hide(key, scores);
        move_tops(scores, rate);
        add_values(stage, scores, rate);
      }
    }
    await_tiles<0>();  // The results now take the place of the stages.
  }

  __device__ void store() {
    char* const results = shared + Config::kResultsOffset;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float total[2] = {softmax[strip].whole_total(0), softmax[strip].whole_total(1)};
      if constexpr (Config::kFloat8) CacheReader<Config, true>::restore_columns(accumulators[strip], lane);
      if (tile.partial >= 0) {
        store_partials(problem, tile, softmax[strip].top, total, accumulators[strip], first_strip + strip, lane);
        continue;
      }
      float factor[2];
      finish_rows(problem, tile, softmax[strip].top, total, factor, first_strip + strip, lane);
      const int first = Results::offset_of(16 * (first_strip + strip) + lane / 4, lane % 4 * 4);
#pragma unroll
      for (int i = 0; i < Config::kWidth / 2; i += 2) {
        const uint32_t pair = pack<Element>(accumulators[strip][i] * factor[row_of(i)], accumulators[strip][i + 1] * factor[row_of(i)]);
        *reinterpret_cast<uint32_t*>(results + Results::moved(first, 8 * row_of(i), 2 * column_of(i))) = pair;
      }
    }
    if (tile.partial >= 0) return;
    __syncthreads();
    Results::Copy::for_each_chunk([&](int offset, int lines, int bytes) {
      auto* row = row_start<typename Results::Copy>(problem, tile, lines, [&](int head, int query) { return tile.sequence.out_at(problem.arguments, problem.shape, head, query); });
      if (row && Results::holds(bytes)) *reinterpret_cast<uint4*>(row + bytes / 2) = *reinterpret_cast<const uint4*>(results + offset);
    });
  }
};

}  // namespace attention
#endif

template <class Config>
struct MmaAttention {
  using Problem = attention::Problem<Config>;
  static constexpr int kThreads = Config::kThreads, kBlocksAtOnce = Config::kBlocksAtOnce;

  struct Schedule {
    int pack, splits, section, pdl;
  };

  static int launch(const typename Config::Arguments& arguments, const typename Config::Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<MmaAttention>(Config::kSharedBytes)) return status;
    if (!attention::Tiling<Config>::can_count(shape, schedule)) return kSizeOutOfRange;
    int multiprocessors = 0;
    if (const int status = Config::kBalanced ? count_multiprocessors(&multiprocessors, stream) : kSuccess) return status;
    const Problem problem = Problem::of(arguments, shape, schedule, multiprocessors * kBlocksAtOnce, workspace);
    const Start start = pdl_if(schedule.pdl);
    if (const int status = enqueue<MmaAttention>(problem, {problem.tiling.count, Config::kSharedBytes, 1, start}, stream)) return status;
    return CombineSplits<Config>::launch(problem, multiprocessors, start, stream);
  }

#ifdef __CUDACC__
  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    if (Config::kBalanced && threadIdx.x < 32) attention::prefetch_indices(problem);
    wait_for_previous_kernel();
    attention::Balance<Config> balance;
    if constexpr (Config::kBalanced) balance.weigh(problem);
    const auto tile = Config::kBalanced ? balance.tile_at(problem, blockIdx.x) : problem.tiling.at(problem.arguments, problem.shape, blockIdx.x);
    if (!tile.steps) return;
    attention::MmaWarp<Config> warp{problem, tile, shared, warp_index() * (Config::kWarpRows / 16), int(threadIdx.x % 32)};
    warp.take_steps();
    let_next_kernel_start();
    warp.store();
  }
#endif
};

}  // namespace cutlass_gen
