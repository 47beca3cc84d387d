// 4-bit weights on Hopper. They take the instruction's 64-row side, which can come from registers, and are widened there.
#pragma once

#include "cutlass_gen_gemm_main_loop.cuh"
#include "cutlass_gen_int4.cuh"

namespace cutlass_gen {

// A tile of a that is several swizzled lines deep, each in a panel of its own.
template <class Op, class Panel, int Panels>
struct DeepTile : Panel {
  static constexpr int kOnePanel = Panel::kBytes, kBytes = Panels * kOnePanel;

#ifdef __CUDACC__
  const typename Op::Shape& shape;

  __device__ DeepTile(const typename Op::Shape& shape, const Source& source) : Panel(shape, source), shape(shape) {}
  __device__ static int bytes(const Source& source) { return Panels * Panel::bytes(source); }

  template <class Step>
  __device__ void load(const Step& step, char* tile, uint64_t* barrier) const {
#pragma unroll
    for (int i = 0; i < Panels; ++i) Panel::load(MatrixStep<Op>(shape, Panels * step.index + i), tile + i * kOnePanel, barrier);
  }

  __device__ static void prefetch(const Source& source, int first, int count, unsigned reader, unsigned readers) { Panel::prefetch(source, Panels * first, Panels * count, reader, readers); }
#endif
};

// The packed weights of a step, then their scales.
template <class Op, int Rows, int StepK>
struct Int4Tile : InputTile<PackedBytes<Op>, Rows, true, 1, Op::kGated, Floats::kRounded, StepK / 2> {
  using Packed = InputTile<PackedBytes<Op>, Rows, true, 1, Op::kGated, Floats::kRounded, StepK / 2>;
  using Scales = ScaleTile<Op, Rows, StepK>;
  using Shape = typename Op::Shape;
  static constexpr int kDepth = StepK, kScalesOffset = Packed::kBytes, kBytes = round_up(kScalesOffset + Scales::kBytes, 1024), kMaps = Packed::kMaps + Scales::kKinds;

  static bool describe(CUtensorMap* maps, const uint8_t* data, int rows, Shape shape, int64_t stride, int64_t batch_stride, bool wide_reads) {
    shape.k = packed_bytes(shape.k);
    return Packed::describe(maps, data, rows, shape, stride, batch_stride, wide_reads);
  }

  static bool describe_scales(CUtensorMap* map, const typename Op::Input* data, const Shape& shape) {
    const int64_t row = int64_t(Scales::kHalves) * shape.n;
    const int groups = scale_groups<Op>(shape.k);
    const Axis axes[] = {{shape.n, 1, Scales::kColumns}, {Scales::kHalves, shape.n, Scales::kHalves}, {groups, row, Scales::kGroups}, {shape.batch, shape.batch_stride_b ? groups * row : 0, 1}};
    return describe_tensor(map, data, axes, false, false, /*swizzles*/ false);
  }

#ifdef __CUDACC__
  const Shape& shape;

  __device__ Int4Tile(const Shape& shape, const Source& source) : Packed(shape, source), shape(shape) {}
  __device__ static int bytes(const Source& source) { return Packed::bytes(source) + Scales::kBytes; }

  template <class Step>
  __device__ void load(const Step& step, char* tile, uint64_t* barrier) const {
    const Source& source = this->source;
    Packed::load(MatrixStep<Op, StepK / 2>(shape, step.index), tile, barrier);
#pragma unroll
    for (int kind = 0; kind < Scales::kKinds; ++kind) {
      cute::SM90_TMA_LOAD_4D::copy(source.maps + Packed::kMaps + kind, barrier, uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), tile + kScalesOffset + kind * Scales::kKindBytes,
                                   source.row, 0, scale_group_of<Op>(step.k()), source.batch);
    }
  }

  __device__ static void prefetch(const Source& source, int first, int count, unsigned reader, unsigned readers) {
    Packed::prefetch(source, first, count, reader, readers);
#pragma unroll 1
    for (int i = reader % readers; i < Scales::kKinds * count; i += readers) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(source.maps + Packed::kMaps + i % Scales::kKinds, source.row, 0, scale_group_of<Op>((first + i / Scales::kKinds) * StepK), source.batch);
    }
  }
#endif
};

// `Base` says how the rows of a are found.
template <class Op, class Base, int StepK>
struct Int4Inputs : Base {
  using Step = MatrixStep<Op, StepK>;
  template <int Rows, int Sharers>
  using A = DeepTile<Op, typename Base::template A<Rows, Sharers>, StepK / kStepDepth<Op>>;
  template <int Rows, int Sharers>
  using B = Int4Tile<Op, Rows, StepK>;

  template <class Kernel, class Problem>
  static int describe(Problem* problem, void* workspace, cudaStream_t stream, bool wide_reads = false) {
    using Weights = typename Kernel::B;
    CUtensorMap* maps = problem->b + Weights::Packed::kMaps;
    if (!Weights::describe_scales(maps, problem->arguments.b_scale_data, problem->shape)) return kTensorMapRefused;
    if constexpr (Op::kZeroPoints) {
      if (!Weights::describe_scales(maps + 1, problem->arguments.b_zero_data, problem->shape)) return kTensorMapRefused;
    }
    return Base::template describe<Kernel>(problem, workspace, stream, wide_reads);
  }
};

#ifdef __CUDACC__
// A step is cut into chunks, each some runs of one block of 64 rows. Two sets of registers take turns: one chunk is
// widened, and the sums of the one before it are scaled, while the instruction works on another.
template <class Config, class Left, class Right>
struct Int4Loop : MainLoop<Config, Left, Right> {
  using Base = MainLoop<Config, Left, Right>;
  using Scales = typename Left::Scales;
  // With more rows of a, scaling the weights is less work.
  static constexpr bool kScalesSums = Right::kRows <= (Config::kGroupSize == kInt4Run ? 16 : 32);
  using Widener = std::conditional_t<kScalesSums, Recentrer<Config>, Dequantiser<Config>>;
  static constexpr int kRuns = Left::kDepth / kInt4Run;

  __device__ static constexpr int group_of(int run) { return scale_group_of<Config>(run * kInt4Run); }

  // What a thread needs of one block's weights for a step.
  struct Packed {
    uint32_t words[2 * kRuns];
    Widener groups[Scales::kGroups];

    __device__ void read(const char* stage, int block, int lane) {
      const int row = block * 64 + threadIdx.x / 32 % 4 * 16, first = swizzled<Left::kLineBytes>(row + lane % 16, lane / 16 * 16);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        uint32_t* own = words + 2 * run;
        if (run % 2 == 0) cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(stage + (first ^ 16 * run)), own[0], own[1], own[2], own[3]);
        if (run == 0 || group_of(run) != group_of(run - 1)) groups[group_of(run)].read(stage + Left::kScalesOffset + Scales::offset_of(row, lane) + group_of(run) * Scales::kGroupBytes);
      }
    }

    template <int Count>
    __device__ void widen(int first_run, uint32_t (&weights)[Count]) const {
#pragma unroll
      for (int i = 0; i < Count; ++i) weights[i] = groups[group_of(first_run + i / 8)].weights(words[2 * (first_run + i / 8) + i % 2], i % 2, i / 2 % 4);
      pin(weights);
    }
  };

  template <int Count>
  __device__ static void add_scaled(float (&part)[Count], float2 factors, float (&sums)[Count]) {
    pin(part);
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += part[i] * (i / 2 % 2 ? factors.y : factors.x);
  }

  template <class Wgmma, int Columns = Right::kRows, int Blocks>
  __device__ static int multiply(typename Base::Stages& stages, const char* tiles, int first_block, int count, int lane, float (&accumulators)[Blocks][Base::kAccumulators], NoScales) {
    constexpr int kRunsEach = Blocks * kRuns == 2 || (kScalesSums && Config::kGroupSize == kInt4Run) ? 1 : 2, kChunks = Blocks * kRuns / kRunsEach;
    const auto sums_of = [&](int chunk) -> auto& { return Base::template first<Columns>(accumulators[chunk % Blocks]); };
    uint32_t weights[2][8 * kRunsEach];
    [[maybe_unused]] float parts[2][Columns / 2];
    if constexpr (kScalesSums) {
#pragma unroll
      for (int i = 0; i < Blocks * Columns / 2; ++i) sums_of(i)[i / Blocks] = 0;
    }
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < count; ++step, previous = stages.stage, stages.advance()) {
      const char* stage = tiles + stages.stage * Base::kStageBytes;
      const uint64_t right = Right::descriptor(stage + Left::kBytes);
      Packed packed[Blocks];
      const auto add_part = [&](int chunk) {
        if constexpr (kScalesSums) add_scaled(parts[chunk % 2], packed[chunk % Blocks].groups[group_of(chunk / Blocks * kRunsEach)].factors(), sums_of(chunk));
      };
      if (kScalesSums && step) Base::release(stages, previous, lane);
      stages.wait_until_full();
#pragma unroll
      for (int block = 0; block < Blocks; ++block) packed[block].read(stage, first_block + block, lane);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int run = chunk / Blocks * kRunsEach;
        packed[chunk % Blocks].widen(run, weights[chunk % 2]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kRunsEach; ++i) {
          const int slice = 2 * run + i;
          const uint64_t own_right = right + slice / kInstructionsInAStep * (Right::kOnePanel >> 4) + slice % kInstructionsInAStep * Right::kNextK;
          Wgmma::multiply(kScalesSums ? parts[chunk % 2] : sums_of(chunk), weights[chunk % 2] + 4 * i, own_right, kScalesSums ? i : step | slice);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (!kScalesSums && chunk == 0 && step) Base::release(stages, previous, lane);
        if (chunk > 0) add_part(chunk - 1);
      }
      // ptxas cannot follow a part round the loop, and would wait after every instruction.
      if constexpr (kScalesSums) wgmma_wait<0>();
      add_part(kChunks - 1);
    }
    if constexpr (kScalesSums) {
#pragma unroll
      for (int i = 0; i < Blocks * Columns / 2; ++i) sums_of(i)[i / Blocks] *= Widener::kShrink;
    }
    return previous;
  }
};
#endif

}  // namespace cutlass_gen
