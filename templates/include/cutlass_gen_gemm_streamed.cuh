// A graph's product of a few rows with constant weights, and the fused steps before and after it.
// Each warp streams its share of a block's weights through stages of its own, so warps meet only at the start and the
// end. The first stages fill while the previous kernel drains.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_gemm_streamed_weights.cuh"
#include "cutlass_gen_graph.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

// The rows of a in shared memory: zeros up to a whole step, and then a gap that puts each row in other banks.
template <class Config, int StepK>
struct SharedRows {
  using Input = typename Config::Input;
  static constexpr int kChunks = Config::kK / 8, kPitch = round_up(Config::kK, StepK) + 8;
  Input* data;
  int count;

  __device__ uint4& chunk(unsigned index) const { return reinterpret_cast<uint4*>(data + index / kChunks * kPitch)[index % kChunks]; }

  __device__ void clear_ends() const {
    const int column = Config::kK + threadIdx.x % 32 * 8, row = threadIdx.x / 32;
    if (Config::kK % StepK && row < count && column < kPitch) *reinterpret_cast<uint4*>(data + row * kPitch + column) = {};
  }
};

struct LoadedRows {
  template <class Config, int StepK>
  __device__ void fill(const SharedRows<Config, StepK>& rows, const typename Config::Input* a) const {
    constexpr int kChunks = Config::kK / 8, kEach = ceil_div(Config::kMostRows * kChunks, Config::kThreads);
    uint4 loaded[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const unsigned index = i * Config::kThreads + threadIdx.x;
      if (index < rows.count * kChunks) loaded[i] = reinterpret_cast<const uint4*>(a + index / kChunks * int64_t(Config::kLda))[index % kChunks];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const unsigned index = i * Config::kThreads + threadIdx.x; index < rows.count * kChunks) rows.chunk(index) = loaded[i];
    }
    __syncthreads();
  }
};

// Every block computes the rows for itself, and so stores the same values as the step's other results. Threads without
// an item repeat the last, since reductions need all of them.
template <class Step, auto Result, int ItemsARow, bool IsKept>
struct Repeated {
  Step step;

  template <class Config, int StepK>
  __device__ void fill(const SharedRows<Config, StepK>& rows, const typename Config::Input*) const {
    for (int first = 0, items = rows.count * ItemsARow; first < items; first += Config::kThreads / Step::kGroup) {
      const unsigned item = min(first + int(threadIdx.x / Step::kGroup), items - 1);
      Step own = step;
      own.*Result = rows.data + item / ItemsARow * (rows.kPitch - Config::kK);
      own(item, threadIdx.x % Step::kGroup);
    }
    __syncthreads();
    if (!IsKept || blockIdx.x) return;
    for (int index = threadIdx.x; index < rows.count * rows.kChunks; index += Config::kThreads) reinterpret_cast<uint4*>(step.*Result)[index] = rows.chunk(index);
  }
};

// A step whose items each read `Span` of the `Width` columns from `Start` on, and others only within their granule.
template <class Step, int Start, int Width, int Span, bool Waits = false>
struct Following {
  Step step;

  __device__ void run(int threads, int rows, int begin, int end) const {
    if constexpr (Waits) __syncthreads();  // It reads what an earlier one wrote.
    const int first = (max(begin, Start) - Start) / Span, count = (min(end, Start + Width) - Start) / Span - first;
    for (int of_warp = threadIdx.x / 32 * (32 / Step::kGroup); of_warp < rows * count; of_warp += threads / Step::kGroup) {
      const unsigned own = min(of_warp + int(threadIdx.x % 32 / Step::kGroup), rows * count - 1), row = rows > 1 ? own / count : 0;
      step(row * (Width / Span - count) + first + own, threadIdx.x % Step::kGroup);
    }
  }
};

// Small weights that the kernel needs late, such as a bias.
struct SmallWeights {
  struct {
    const void* start;
    int bytes;
  } tensors[4];

  // Blocks take turns, because many prefetches of one line are very slow.
  __device__ void prefetch() const {
    const int offset = (threadIdx.x * gridDim.x + blockIdx.x) * 128;
#pragma unroll
    for (const auto& tensor : tensors) {
      if (offset < tensor.bytes) prefetch_line(static_cast<const char*>(tensor.start) + offset);
    }
  }
};

template <class Config, class = typename Config::Operands>
struct StreamedBlock;

template <class Config, class... Operands>
struct StreamedBlock<Config, List<Operands...>> {
  using Steps = std::conditional_t<Config::kInt4, Int4Steps<Config>, PlainSteps<Config>>;
  using Rows = SharedRows<Config, Steps::kStepK>;
  static constexpr int kSteps = ceil_div(Config::kK, Steps::kStepK), kStages = Config::kStages, kColumns = kUnitColumns<Config>;

  const typename Config::Arguments& arguments;
  char* shared;
  int m, first_unit, units;
  // The block's steps are dealt to the warps in runs of `each`.
  int warp = warp_index(), each = ceil_div(units * kSteps, Config::kThreads / 32), count = min(each, units * kSteps - warp * each);
  Steps steps{arguments, first_unit + warp * each / kSteps, warp * each % kSteps};

  __device__ Rows rows() const { return {reinterpret_cast<typename Config::Input*>(shared + Config::kRowsOffset), m}; }
  __device__ char* stage_at(int stage) const { return shared + Config::kStagesOffset + (warp * kStages + stage) * Steps::kStageBytes; }
  // What one warp has added up of a unit, for one row. Neighbouring warps share at most one unit.
  __device__ float* sums_of(int unit, int of_warp, int row) const { return reinterpret_cast<float*>(shared + Config::kSumsOffset) + ((unit + of_warp) * Config::kMostRows + row) * 16; }
  __device__ typename Config::Shape shape() const { return {1, m, Config::kN, Config::kK, Config::kLda, Config::kLdb, Config::kLdd}; }

  __device__ void copy(int index, int stage) {
    if (index < count) steps.copy(stage_at(stage));
    commit_copies();
  }

  __device__ void begin_copies() {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) copy(stage, stage);
  }

  // The next kernel starts once all copies are under way. Its own then fill the time in which this one leaves memory idle.
  __device__ void let_next_start_after(int copied) const {
    if (copied >= count) let_next_kernel_start();
  }

  __device__ void multiply() {
    const int lane = threadIdx.x % 32;
    const char* own_rows = reinterpret_cast<const char*>(rows().data + min(lane % 8, m - 1) * Rows::kPitch + lane / 8 * 8);
    float sums[4] = {};
    int unit = warp * each / kSteps, step = warp * each % kSteps;
#pragma unroll 1
    for (int index = 0, stage = 0; index < count; ++index, stage = stage == kStages - 1 ? 0 : stage + 1) {
      cute::cp_async_wait<kStages - 1>(), __syncwarp();
      Steps::multiply(stage_at(stage), own_rows + step * 2 * Steps::kStepK, sums);
      __syncwarp();
      copy(index + kStages, stage);
      let_next_start_after(index + kStages + 1);
      if (++step < kSteps && index < count - 1) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (const int row = lane % 4 * 2 + i % 2; row < m) sums_of(unit, warp, row)[i / 2 * 8 + lane / 4] = sums[i];
        sums[i] = 0;
      }
      step = 0, ++unit;
    }
  }

  __device__ Place place_of(unsigned output) const {
    const unsigned row = Config::kMostRows > 1 ? output / (units * kColumns) : 0;
    return {0, int(row), int(first_unit * kColumns + output - row * units * kColumns)};
  }

  __device__ bool exists(Place place) const { return place.row < m && place.column < min(Config::kN, (first_unit + units) * kColumns); }

  template <class Operand>
  __device__ auto operand_at(Place place) const {
    return exists(place) ? load<1>(Operand::address(arguments, shape(), place)) : Vector<typename Operand::Element, 1>{};
  }

  // Adds the warps' sums in their order.
  template <class... Values>
  __device__ void store(Place place, const Values&... operands) const {
    if (!exists(place)) return;
    const int unit = place.column / kColumns - first_unit;
    Vector<float, 1> sum{}, up{};
    for (int own = unsigned(unit * kSteps) / each; own * each < (unit + 1) * kSteps; ++own) {
      const float* sums = sums_of(unit, own, place.row) + place.column % kColumns;
      sum.at[0] += sums[0];
      if constexpr (Config::kGated) up.at[0] += sums[8];
    }
    auto& out = arguments.out[place.row * int64_t(Config::kLdd) + place.column];
    if constexpr (Config::kGated) out = VectorEpilogue<Config, 1>::results(arguments, sum, up, operands...).at[0];
    else out = VectorEpilogue<Config, 1>::results(arguments, sum, operands...).at[0];
  }

  // A thread's first operands are requested before the products, which then hide the latency.
  __device__ void multiply_and_store() {
    const Place first = place_of(threadIdx.x);
    [&](const auto&... held) { multiply(), __syncthreads(), store(first, held...); }(operand_at<Operands>(first)...);
    for (int output = threadIdx.x + Config::kThreads; output < m * units * kColumns; output += Config::kThreads) {
      const Place place = place_of(output);
      store(place, operand_at<Operands>(place)...);
    }
  }
};

template <class Config>
struct StreamedProblem {
  typename Config::Arguments arguments;
  SmallWeights small_weights;
  int m, granules_each, left_over;  // The first clusters take one more granule.
};

template <class Config, class... Followers>
__global__ __launch_bounds__(Config::kThreads, 512 / Config::kThreads) void run_streamed(const __grid_constant__ StreamedProblem<Config> problem, const typename Config::Prologue prologue, const Followers... followers) {
  extern __shared__ __align__(16) char shared[];
  constexpr int kCluster = Config::kCluster, kGranuleColumns = Config::kGranuleUnits * kUnitColumns<Config>;
  const int cluster = blockIdx.x / kCluster, rank = blockIdx.x % kCluster, m = Config::kMostRows > 1 ? problem.m : 1;
  const int first = cluster * problem.granules_each + min(cluster, problem.left_over), granules = problem.granules_each + (cluster < problem.left_over);
  const int units = granules * (Config::kGranuleUnits / kCluster);
  StreamedBlock<Config> block{problem.arguments, shared, m, first * Config::kGranuleUnits + rank * units, units};

  problem.small_weights.prefetch();
  block.begin_copies();
  block.rows().clear_ends();
  wait_for_previous_kernel();
  block.let_next_start_after(Config::kStages);
  prologue.fill(block.rows(), problem.arguments.a);
  block.multiply_and_store();
  if constexpr (sizeof...(Followers) > 0) {
    if constexpr (kCluster > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else __syncthreads();
    if (rank == 0) (followers.run(Config::kThreads, m, first * kGranuleColumns, (first + granules) * kGranuleColumns), ...);
  }
}

template <class Config, class = typename Config::Followers>
struct StreamedGemm;

template <class Config, class... Followers>
struct StreamedGemm<Config, List<Followers...>> {
  static int launch(Start start, cudaStream_t stream, const typename Config::Arguments& arguments, int m, const SmallWeights& small_weights, typename Config::Prologue prologue, Followers... followers) {
    if (m == 0) return kSuccess;
    const void* function = reinterpret_cast<const void*>(run_streamed<Config, Followers...>);
    if (const int status = allow_shared_memory(function, Config::kSharedBytes)) return status;
    int multiprocessors;
    if (const int status = count_multiprocessors(&multiprocessors, stream)) return status;
    constexpr int kGranules = ceil_div(Config::kN, Config::kGranuleUnits * kUnitColumns<Config>);
    const int clusters = std::max(ceil_div(kGranules, Config::kMostGranules), std::min(kGranules, multiprocessors / Config::kCluster));
    StreamedProblem<Config> problem{arguments, small_weights, m, kGranules / clusters, kGranules % clusters};
    void* parameters[] = {&problem, &prologue, &followers...};
    return enqueue_function(function, Config::kThreads, {clusters * Config::kCluster, Config::kSharedBytes, Config::kCluster, start}, parameters, stream);
  }
};

}  // namespace cutlass_gen
