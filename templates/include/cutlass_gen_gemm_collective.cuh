// A GEMM from CUTLASS's CollectiveBuilder. Its epilogue is a visitor tree, with a leaf for each operand under one root.
#pragma once

#include "cutlass_gen_cutlass_types.cuh"
#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_launch.cuh"

#pragma GCC diagnostic push  // These headers turn a warning into an error, for all that follows them.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#pragma GCC diagnostic pop

namespace cutlass_gen {

namespace fusion = cutlass::epilogue::fusion;

template <class Op>
struct EpilogueRoot : fusion::Sm90VisitorImpl<> {
  using fusion::Sm90VisitorImpl<>::Sm90VisitorImpl;
  using Stored = CutlassType<typename Op::Output>;

  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    template <int Count, class... Leaves>
    __device__ cutlass::Array<Stored, Count> visit(
        const cutlass::Array<typename Op::Accumulator, Count>&, int, int, int, const cutlass::Array<Leaves, Count>&... leaves) {
      cutlass::Array<Stored, Count> results;
#pragma unroll
      for (int i = 0; i < Count; ++i) results[i] = Stored(narrow<typename Op::Output>(Op::epilogue(static_cast<typename Op::Value>(leaves[i])...)));
      return results;
    }
  };

  template <bool, class Context>
  __device__ Callbacks get_consumer_store_callbacks(const Context&) {
    return {};
  }
};

// `Config::Source` is the one operand that CUTLASS fetches ahead with TMA, or void.
template <class Config, class Operand, class Tile>
struct OperandLeaf {
  using Element = CutlassType<typename Operand::Element>;
  using _0 = cute::_0;
  using _1 = cute::_1;
  static constexpr bool kIsSource = std::is_same_v<Operand, typename Config::Source>;
  using Type = std::conditional_t<kIsSource, fusion::Sm90SrcFetch<Element>,
               std::conditional_t<Operand::kIsMatrix, fusion::Sm90AuxLoad<0, void, Element, Layout<false>, void, void, /*alignment*/ 2, false>,
               std::conditional_t<Operand::kHasColumns, fusion::Sm90RowBroadcast<0, Tile, Element, Element, cute::Stride<_0, _1, int64_t>, 1, false>,
               std::conditional_t<Operand::kHasRows, fusion::Sm90ColBroadcast<0, Tile, Element, Element, cute::Stride<_1, _0, int64_t>, 1, false>,
                                  fusion::Sm90ScalarBroadcast<Element, cute::Stride<_0, _0, int64_t>>>>>>;

  static typename Type::Arguments arguments_of(const typename Config::Arguments& arguments, const typename Config::Shape& shape) {
    [[maybe_unused]] const Element *data = for_cutlass(Operand::address(arguments, shape, {})), unused(0);
    [[maybe_unused]] const int64_t each = Operand::batch_stride(shape);
    if constexpr (kIsSource) return {};
    else if constexpr (Operand::kIsMatrix) return {data, unused, {shape.ldd, _1{}, each}};
    else if constexpr (Operand::kHasColumns) return {data, unused, {_0{}, _1{}, each}};
    else if constexpr (Operand::kHasRows) return {data, unused, {_1{}, _0{}, each}};
    else return {{unused}, {data}, {{_0{}, _0{}, each}}};
  }
};

template <class Scalar>
struct ScalarLeaf {
  using Type = fusion::Sm90ScalarBroadcast<float>;
};

template <class Config, class = typename Config::Operands, class = typename Config::Scalars>
struct CollectiveGemm;

template <class Config, class... Operands, class... Scalars>
struct CollectiveGemm<Config, List<Operands...>, List<Scalars...>> {
  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;
  using Accumulator = typename Config::Accumulator;
  using Architecture = typename Config::Architecture;
  using Element = CutlassType<typename Config::Input>;
  using Stored = CutlassType<typename Config::Output>;
  static constexpr int kTileM = Config::kTileM, kTileN = Config::kTileN, kClusterM = Config::kClusterM, kClusterN = Config::kClusterN;
  static constexpr int kInputAlignment = 16 / sizeof(Element), kOutputAlignment = 16 / sizeof(Stored);
  static constexpr bool kHasSource = !std::is_void_v<typename Config::Source>;

  template <int Rows>
  using Tile = cute::Shape<cute::Int<Rows>, cute::Int<kTileN>, cute::Int<128 / sizeof(Element)>>;
  using InstructionTile = Tile<kTileM * (Architecture::kMinComputeCapability == 90 ? 1 : kClusterM)>;
  using Cluster = cute::Shape<cute::Int<kClusterM>, cute::Int<kClusterN>, cute::_1>;
  template <class Operand>
  using Leaf = OperandLeaf<Config, Operand, Tile<kTileM>>;
  using Tree = fusion::Sm90EVT<EpilogueRoot<Config>, fusion::Sm90AccFetch, typename Leaf<Operands>::Type..., typename ScalarLeaf<Scalars>::Type...>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, InstructionTile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, Accumulator, Accumulator,
      std::conditional_t<kHasSource, Stored, void>, Layout<false>, kOutputAlignment, Stored, Layout<false>, kOutputAlignment,
      typename Config::StoreSchedule, Tree>::CollectiveOp;

  using Loop = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture, cutlass::arch::OpClassTensorOp, Element, Layout<Config::kTransposeA>, kInputAlignment,
      Element, Layout<Config::kTransposeB>, kInputAlignment, Accumulator, InstructionTile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>, typename Config::LoopSchedule>::CollectiveOp;

  using Stock = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Loop, Epilogue, typename Config::Scheduler>;
  using Problem = typename Stock::Params;
  static constexpr int kThreads = Stock::MaxThreadsPerBlock, kBlocksAtOnce = Stock::MinBlocksPerMultiprocessor;

  struct Schedule {
    int splits, swizzle, along_n;
  };

  // Blocks may be placed while the previous kernel drains. CUTLASS waits for that one only under a compiler flag.
  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
    Stock()(problem, shared);
  }

  template <bool DepthIsContiguous>
  static auto strides_of(int64_t stride, int64_t batch_stride) {
    if constexpr (DepthIsContiguous) return cute::make_stride(stride, cute::_1{}, batch_stride);
    else return cute::make_stride(cute::_1{}, stride, batch_stride);
  }

  // Up to CUDA 13.1, drivers mark each tensor map as being for 128 KB or more, and Blackwell then faults on a smaller
  // tensor. CUTLASS takes that mark off only from 4.4.1 on. Hopper ignores it.
  static void correct_tensor_maps(Problem& problem, const Shape& shape) {
    int driver;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver > 13010) return;
    const auto correct = [&](const auto& copy, int rows, int columns, int64_t stride, int64_t batch_stride, int bytes) {
      constexpr uint64_t kIsLarge = 1 << 21;
      const int64_t span = (shape.batch - 1) * batch_stride + (rows - 1) * stride + columns;
      if (span * bytes < 128 * 1024) reinterpret_cast<uint64_t*>(const_cast<cute::TmaDescriptor*>(copy.get_tma_descriptor()))[1] &= ~kIsLarge;
    };
    const auto correct_inputs = [&](const auto& a, const auto& b) {
      correct(a, Config::kTransposeA ? shape.k : shape.m, Config::kTransposeA ? shape.m : shape.k, shape.lda, shape.batch_stride_a, sizeof(Element));
      correct(b, Config::kTransposeB ? shape.n : shape.k, Config::kTransposeB ? shape.k : shape.n, shape.ldb, shape.batch_stride_b, sizeof(Element));
    };
    correct_inputs(problem.mainloop.tma_load_a, problem.mainloop.tma_load_b);
    if constexpr (Architecture::kMinComputeCapability > 90) correct_inputs(problem.mainloop.tma_load_a_fallback, problem.mainloop.tma_load_b_fallback);
    if constexpr (kHasSource) correct(problem.epilogue.tma_load_c, shape.m, shape.n, shape.ldd, Config::Source::batch_stride(shape), sizeof(Stored));
    correct(problem.epilogue.tma_store_d, shape.m, shape.n, shape.ldd, shape.batch_stride_d, sizeof(Stored));
  }

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void* workspace, cudaStream_t stream) {
    if (const int status = prepare<CollectiveGemm>(Stock::SharedStorageSize)) return status;
    if (int64_t(shape.batch) * ceil_div(shape.m, kTileM) * ceil_div(shape.n, kTileN) > INT32_MAX / 2) return kSizeOutOfRange;

    typename Stock::Arguments gemm{cutlass::gemm::GemmUniversalMode::kGemm, {shape.m, shape.n, shape.k, shape.batch}};
    gemm.mainloop.ptr_A = reinterpret_cast<decltype(gemm.mainloop.ptr_A)>(arguments.a);
    gemm.mainloop.dA = strides_of<!Config::kTransposeA>(shape.lda, shape.batch_stride_a);
    gemm.mainloop.ptr_B = reinterpret_cast<decltype(gemm.mainloop.ptr_B)>(arguments.b);
    gemm.mainloop.dB = strides_of<Config::kTransposeB>(shape.ldb, shape.batch_stride_b);
    gemm.epilogue.thread = {fusion::Sm90AccFetch::Arguments{}, Leaf<Operands>::arguments_of(arguments, shape)...,
                            typename ScalarLeaf<Scalars>::Type::Arguments{{Scalars::of(arguments)}}..., typename EpilogueRoot<Config>::Arguments{}};
    if constexpr (kHasSource) {
      gemm.epilogue.ptr_C = for_cutlass(Config::Source::address(arguments, shape, {}));
      gemm.epilogue.dC = strides_of<true>(shape.ldd, Config::Source::batch_stride(shape));
    }
    gemm.epilogue.ptr_D = for_cutlass(arguments.out);
    gemm.epilogue.dD = strides_of<true>(shape.ldd, shape.batch_stride_d);

    using Order = decltype(gemm.scheduler.raster_order);
    gemm.scheduler.raster_order = schedule.along_n ? Order::AlongN : Order::AlongM;
    gemm.scheduler.max_swizzle_size = schedule.swizzle;
    if (const int status = count_multiprocessors(&gemm.hw_info.sm_count, stream)) return status;
    constexpr bool kStreamK = std::is_same_v<typename Config::Scheduler, cutlass::gemm::StreamKScheduler>;
    if constexpr (kStreamK) {
      gemm.hw_info.sm_count = min(gemm.hw_info.sm_count, Config::kMostBlocks);  // The workspace is sized for this many.
      using Decomposition = decltype(gemm.scheduler.decomposition_mode);
      gemm.scheduler.decomposition_mode = schedule.splits > 1 ? Decomposition::SplitK : Decomposition::StreamK;
      gemm.scheduler.splits = schedule.splits;
      // Clears the flags by which blocks take turns at a tile. Fixed turns give the same bits on every run.
      if (Stock::initialize_workspace(gemm, workspace, stream) != cutlass::Status::kSuccess) return kCudaError + cudaErrorUnknown;
    }
    Problem problem = Stock::to_underlying_arguments(gemm, workspace);
    correct_tensor_maps(problem, shape);
    const dim3 blocks = Stock::get_grid_shape(problem);
    const Start start = kStreamK ? Start::kCooperative : Start::kPdl;
    return enqueue<CollectiveGemm>(problem, {blocks.x, Stock::SharedStorageSize, dim3(kClusterM, kClusterN), start, blocks.y, blocks.z}, stream);
  }
};

}  // namespace cutlass_gen
