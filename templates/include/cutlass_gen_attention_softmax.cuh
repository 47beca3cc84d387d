// From scores to weights, in the layout that WGMMA and mma.sync both leave in registers.
// Of a strip of 16 rows, a thread holds two, 8 apart. Of every 8 columns it has a pair in each, and a quad shares a row.
#pragma once

#include "cutlass_gen_attention_tiles.cuh"
#include "cutlass_gen_fragments.cuh"

#ifdef __CUDACC__

namespace cutlass_gen::attention {

template <class Config>
using Scores = float[Config::kTileKeys / 2];
template <class Config>
using Weights = uint32_t[Config::kTileKeys / 4];
template <class Config>
using Accumulators = float[Config::kWidth / 2];
// Of the weights and the values. Half holds every float8, and takes the fewest instructions to get.
template <class Config>
using Weight = std::conditional_t<Config::kFloat8, __half, typename Config::Element>;

__device__ constexpr int row_of(int index) { return index / 2 % 2; }
__device__ constexpr int column_of(int index) { return index / 4 * 8 + index % 2; }

// What turns a difference of scores into an exponent of 2.
template <class Config>
__device__ inline float rate_of(const typename Config::Shape& shape) { return Config::kScalesFirst ? kLog2e : shape.scale * kLog2e; }

// Applies an expression, or a scale that lies on the device, to this thread's two rows.
template <class Config>
struct Scorer {
  static constexpr bool kIsUsed = Config::kScore || Config::kFloat8;
  RowScores<Config> rows[2];

  // What is still to be applied afterwards.
  __device__ static float remaining_scale(const typename Config::Shape& shape) { return kIsUsed ? 1 : shape.scale; }

  __device__ void set(const Problem<Config>& problem, const Tile<Config>& tile, int strip, int lane) {
#pragma unroll
    for (int half = 0; kIsUsed && half < 2; ++half) {
      const auto row = problem.tiling.row(strip, half * 8 + lane / 4);
      rows[half] = RowScores<Config>::of(problem.arguments, problem.shape, tile.sequence, min(tile.head + row.head, problem.shape.heads - 1), tile.query + row.query);
    }
  }

  __device__ void apply(Scores<Config>& scores, int key, int lane) const {
    const float own_key = key + lane % 4 * 2;
#pragma unroll
    for (int i = 0; kIsUsed && i < Config::kTileKeys / 2; ++i) scores[i] = rows[row_of(i)](scores[i], own_key + column_of(i));
  }
};

// Which keys this thread's two rows see.
template <class Config>
struct Mask {
  int end[2], nearest_end, furthest_end;  // The latter are among all rows of the strip.
  int begin[2], latest_begin;             // With a window.

  __device__ void set(const Problem<Config>& problem, const Tile<Config>& tile, int strip, int lane) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = tile.query + problem.tiling.row(strip, row * 8 + lane / 4).query;
      end[row] = tile.sequence.end_key(query);
      if constexpr (Config::kWindow) begin[row] = tile.sequence.begin_key(problem.shape, query);
    }
    nearest_end = __shfl_sync(~0u, end[0], 0);
    furthest_end = __shfl_sync(~0u, end[1], 31);
    if constexpr (Config::kWindow) latest_begin = __shfl_sync(~0u, begin[1], 31);
  }

  __device__ void hide_past_the_end(Scores<Config>& scores, int first, int last, int key, int lane) const {
    const int own_key = key + lane % 4 * 2;
#pragma unroll
    for (int i = first; i < last; ++i) scores[i] = column_of(i) < end[row_of(i)] - own_key ? scores[i] : -INFINITY;
  }

  __device__ void hide_before_the_window(Scores<Config>& scores, int key, int lane) const {
    if (key >= latest_begin) return;
    const int own_key = key + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < Config::kTileKeys / 2; ++i) scores[i] = column_of(i) >= begin[row_of(i)] - own_key ? scores[i] : -INFINITY;
  }
};

// Turns scores into weights, after which earlier accumulators are to be multiplied by `fade`.
template <class Config>
struct Softmax {
  float top[2] = {-INFINITY, -INFINITY};  // Near the highest score so far. Weights are relative to it.
  float total[2] = {0, 0};                // Of this lane's weights.

  // For a step that every row of the warp sees to its end.
  __device__ void update(Scores<Config>& scores, float rate, float (&fade)[2]) {
    float best[2] = {scores[0], scores[2]};
    find_best(scores, 0, Config::kTileKeys / 2, best);
    raise(scores, 0, Config::kTileKeys / 2, move_top(best, rate, fade));
  }

  // Goes by chunks of keys, and spends nothing on those that no row of the warp sees.
  __device__ void update_masked(Scores<Config>& scores, float rate, float (&fade)[2], const Mask<Config>& mask, int key, int lane) {
    constexpr int kChunk = 16;  // A thread's scores for 32 keys.
    float best[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int first = 0; first < Config::kTileKeys / 2; first += kChunk) {
      const int last = min(first + kChunk, Config::kTileKeys / 2);
      if (key + 2 * first >= mask.furthest_end) break;
      if (key + 2 * last > mask.nearest_end) mask.hide_past_the_end(scores, first, last, key, lane);
      find_best(scores, first, last, best);
    }
    const Exponent exponent = move_top(best, rate, fade);
#pragma unroll
    for (int first = 0; first < Config::kTileKeys / 2; first += kChunk) {
      const int last = min(first + kChunk, Config::kTileKeys / 2);
      if (key + 2 * first < mask.furthest_end) {
        raise(scores, first, last, exponent);
      } else {
        // Zero, even from NaN. Given a constant here, ptxas would stop overlapping the products.
#pragma unroll
        for (int i = first; i < last; ++i) scores[i] = __saturatef(scores[i] * 0);
      }
    }
  }

  __device__ float whole_total(int row) const {
    const float pair = total[row] + __shfl_xor_sync(~0u, total[row], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }

  // The parts of an update.
  struct Exponent {
    float factor[2], shift[2];
  };

  __device__ static void find_best(const Scores<Config>& scores, int first, int last, float (&best)[2]) {
#pragma unroll
    for (int i = first; i < last; ++i) best[row_of(i)] = fmaxf(best[row_of(i)], scores[i]);
  }

  // Weights of up to 2^8 lose nothing, and a top that stays spares rescaling the accumulators.
  __device__ bool must_move(int row, float best, float rate) const { return (top[row] - best) * rate < -8; }

  __device__ void set_exponent(Exponent& exponent, int row, float rate) const {
    // Where scores are so large that rounding the shift would matter, a power of two keeps it exact.
    exponent.factor[row] = fabsf(top[row] * rate) < 0x1p24f ? rate : __int_as_float(__float_as_int(rate) & 0x7F800000);
    exponent.shift[row] = top[row] == -INFINITY ? 0 : top[row] * exponent.factor[row];
  }

  __device__ Exponent move_top(float (&best)[2], float rate, float (&fade)[2]) {
    Exponent exponent;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      best[row] = fmaxf(best[row], __shfl_xor_sync(~0u, best[row], 1));
      best[row] = fmaxf(best[row], __shfl_xor_sync(~0u, best[row], 2));
      const bool moves = must_move(row, best[row], rate);
      fade[row] = moves ? power_of_two((top[row] - best[row]) * rate) : 1;
      top[row] = moves ? best[row] : top[row];
      total[row] *= fade[row];
      set_exponent(exponent, row, rate);
    }
    return exponent;
  }

  __device__ void raise(Scores<Config>& scores, int first, int last, const Exponent& exponent) {
#pragma unroll
    for (int i = first; i < last; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], exponent.factor[row_of(i)], -exponent.shift[row_of(i)]));
      total[row_of(i)] += scores[i];
    }
  }
};

// For the i-th 16 keys. `pairs` are the bias as ldmatrix leaves it.
template <class Config>
__device__ inline void scale_and_bias(Scores<Config>& scores, int i, const typename Config::Shape& shape, const uint32_t (&pairs)[4]) {
  const float scale = Scorer<Config>::remaining_scale(shape);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float2 bias = unpack<typename Config::Element>(pairs[Config::kBiasAlongH || Config::kBiasAlongQ ? j : j & 2]);
    scores[8 * i + 2 * j] = fmaf(scores[8 * i + 2 * j], scale, bias.x);
    scores[8 * i + 2 * j + 1] = fmaf(scores[8 * i + 2 * j + 1], scale, bias.y);
  }
}

// This bias has no aligned rows to copy, so each thread reads its own elements.
template <class Config>
__device__ inline void scale_and_bias(Scores<Config>& scores, const Problem<Config>& problem, const Tile<Config>& tile, int key, int strip, int lane) {
  const typename Config::Shape& shape = problem.shape;
  const float scale = Scorer<Config>::remaining_scale(shape);
  const int own_key = key + lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto row = problem.tiling.row(strip, half * 8 + lane / 4);
    const typename Config::Element* bias = tile.sequence.bias_row(problem.arguments, shape, min(tile.head + row.head, shape.heads - 1), min(tile.query + row.query, shape.seq_q - 1));
#pragma unroll
    for (int i = 0; i < Config::kTileKeys / 2; ++i) {
      if (row_of(i) != half) continue;
      if constexpr (Config::kBiasAlongK) {
        scores[i] *= scale;
        if (column_of(i) < shape.seq_kv - own_key) scores[i] += float((bias + own_key)[column_of(i)]);
      } else {
        scores[i] = fmaf(scores[i], scale, float(*bias));
      }
    }
  }
}

// Where no tile of a bias has been copied.
template <class Config>
__device__ inline void scale_without_tile(Scores<Config>& scores, const Problem<Config>& problem, const Tile<Config>& tile, int key, int strip, int lane) {
  if constexpr (Config::kBias) {
    scale_and_bias<Config>(scores, problem, tile, key, strip, lane);
  } else if constexpr (Config::kScalesFirst) {
#pragma unroll
    for (float& score : scores) score *= Scorer<Config>::remaining_scale(problem.shape);
  }
}

}  // namespace cutlass_gen::attention
#endif
