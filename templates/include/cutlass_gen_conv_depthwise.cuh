// A depthwise convolution. Each thread keeps the weights of a few channels, and walks down a strip of a few columns.
// It reads each row of x once, and adds it to all the rows of the output whose windows hold it.
// The channel counts are compiled in, so that a row's accesses need no arithmetic: that would be a quarter of all.
#pragma once

#include "cutlass_gen_conv_parts.cuh"

namespace cutlass_gen {

// A strip takes every `phases`-th window of an axis. Its taps then lie on one grid, whatever the dilation.
struct StripAxis {
  int phases, length, count;

  static StripAxis of(int windows, int phases, int length) {
    return {phases, length, min(phases, windows) * ceil_div(ceil_div(windows, phases), length)};
  }

  __device__ int first_window(unsigned strip) const { return strip % phases + strip / phases * length * phases; }
};

template <class Config>
struct DepthwiseConv {
  static constexpr int kThreads = Config::kThreads, kBlocksAtOnce = Config::kBlocksAtOnce, kVector = Config::kVector, kColumns = Config::kColumns;
  static constexpr int kKernelY = Config::kKernelY, kKernelX = Config::kKernelX, kHopY = Config::kHopY, kHopX = Config::kHopX;
  static constexpr int kInChannels = Config::kInChannels, kOutChannels = Config::kOutChannels;

  using Arguments = typename Config::Arguments;
  using Shape = typename Config::Shape;

  struct Schedule {
    int lanes, rows, prefetch, pdl, early;
  };

  struct Problem {
    Arguments arguments;
    Shape shape;
    Schedule schedule;
    StripAxis down, across;
    unsigned slices, strips;  // A block takes one slice of `lanes` vectors of channels, in several strips.
  };

  static int launch(const Arguments& arguments, const Shape& shape, const Schedule& schedule, void*, cudaStream_t stream) {
    if (const int status = prepare<DepthwiseConv>(Config::kSharedBytes)) return status;
    const StripAxis down = StripAxis::of(shape.out_height, Config::kPhasesY, schedule.rows);
    const StripAxis across = StripAxis::of(shape.out_width, Config::kPhasesX, kColumns);
    const int64_t strips = int64_t(shape.images) * down.count * across.count;
    if (strips > INT32_MAX) return kSizeOutOfRange;
    const int slices = ceil_div(kOutChannels / kVector, schedule.lanes);
    const Problem problem{arguments, shape, schedule, down, across, unsigned(slices), unsigned(strips)};
    const int64_t blocks = int64_t(slices) * ceil_div(strips, kThreads / schedule.lanes);
    return enqueue<DepthwiseConv>(problem, {blocks, Config::kSharedBytes, 1, pdl_if(schedule.pdl && Config::kHasPdl)}, stream);
  }

#ifdef __CUDACC__
  using Input = typename Config::Input;
  using Writer = PixelWriter<Config, kVector>;
  using Floats = typename Writer::Accumulators;
  static constexpr int kTaps = kKernelY * kKernelX, kSpan = (kColumns - 1) * kHopX + kKernelX;
  static constexpr int kNewRows = kHopY < kKernelY ? kHopY : kKernelY;  // Of x, for each row of the output.
  static constexpr int kOpenRows = ceil_div(kKernelY, kHopY);           // Of the output, at one time.

  using Bits = Words<sizeof(Input) * kVector>;  // Unpacking them early would stall on the load.

  // The part of x under a strip.
  struct Reader {
    static constexpr int64_t kColumnStep = int64_t(Config::kDilationX) * kInChannels;
    const Input* corner;  // It may lie in the padding.
    int64_t row_step;
    int first_row, end_row;
    std::conditional_t<kSpan <= 32, uint32_t, uint64_t> columns = 0;  // A bit for each that is inside the image.
    Bits loaded[kNewRows][kSpan] = {};

    __device__ Reader(const Problem& problem, int image, int top, int left, int rows, int channel) {
      const Shape& shape = problem.shape;
      const int y = top * shape.stride_y - shape.padding_y, x = left * shape.stride_x - shape.padding_x;
      corner = problem.arguments.a + ((int64_t(image) * shape.height + y) * shape.width + x) * kInChannels + channel;
      settle(corner);
      row_step = int64_t(Config::kDilationY) * shape.width * kInChannels;
      first_row = ceil_div(max(0, -y), Config::kDilationY);
      end_row = rows ? min(ceil_div(max(0, shape.height - y), Config::kDilationY), (rows - 1) * kHopY + kKernelY) : 0;
#pragma unroll
      for (int i = 0; i < kSpan; ++i) columns |= decltype(columns)(unsigned(x + i * Config::kDilationX) < shape.width) << i;
    }

    // visit(row of the step, column, whether it is inside the image, address)
    template <class Visit>
    __device__ void for_each_pixel(int step, Visit visit) const {
#pragma unroll
      for (int r = 0; r < kNewRows; ++r) {
        const int row = step * kHopY + r;
        const Input* line = corner + row * row_step;
        const auto inside = row >= first_row && row < end_row ? columns : 0;
        settle(line);
#pragma unroll
        for (int i = 0; i < kSpan; ++i) {
          if (i % kHopX < kKernelX) visit(r, i, uint32_t(inside >> i / 32 * 32) & 1u << i % 32, line + i * kColumnStep);
        }
      }
    }

    __device__ void fetch(int step) {
      for_each_pixel(step, [&](int r, int i, uint32_t exists, const Input* address) { (loaded[r][i] = {}).load_if(exists, address); });
    }

    // Into L2. The neighbouring strips bring the columns that they share with this one.
    __device__ void prefetch(int step) const {
      for_each_pixel(step, [](int, int i, uint32_t exists, const Input* address) {
        if (unsigned(i - kKernelX / 2) < kColumns * kHopX && exists) prefetch_line(address);
      });
    }

    __device__ void unpack(Floats (&values)[kNewRows][kSpan]) const {
#pragma unroll
      for (int r = 0; r < kNewRows; ++r) {
#pragma unroll
        for (int i = 0; i < kSpan; ++i) {
          Input elements[kVector];
          memcpy(elements, &loaded[r][i], sizeof elements);
#pragma unroll
          for (int channel = 0; channel < kVector; ++channel) values[r][i].at[channel] = static_cast<float>(elements[channel]);
        }
      }
    }
  };

  // A thread's weights are contiguous, so only a copy by the whole block is coalesced.
  __device__ static void copy_weights(const Input* weights, int vectors, char* shared) {
    using Piece = std::conditional_t<sizeof(Input) * kVector == 2, uint16_t, Vector<uint32_t, sizeof(Bits) / 4>>;
    constexpr int kEach = ceil_div(Config::kMaxLanes * kTaps, kThreads), kBatch = kEach < 16 ? kEach : 16;
#pragma unroll 1
    for (int first = threadIdx.x; first < vectors; first += kBatch * kThreads) {
      Piece held[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) held[i] = reinterpret_cast<const Piece*>(weights)[min(first + i * kThreads, vectors - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < vectors) reinterpret_cast<Piece*>(shared)[first + i * kThreads] = held[i];
      }
    }
    __syncthreads();
  }

  struct Weights {
    const Input* own;
    float held[Config::kHoldsWeights ? kVector * kTaps : 1];

    __device__ explicit Weights(const Input* own) : own(own) {
#pragma unroll
      for (int i = 0; i < Config::kHoldsWeights * kVector * kTaps; ++i) held[i] = static_cast<float>(own[i]);
    }
    __device__ float at(int channel, int tap) const {
      if constexpr (Config::kHoldsWeights) return held[channel * kTaps + tap];
      else return static_cast<float>(own[channel * kTaps + tap]);
    }
  };

  // What a step's rows add to the row of the output that was opened `age` steps ago.
  __device__ static void add_rows(Floats (&sums)[kColumns], const Floats (&rows)[kNewRows][kSpan], const Weights& weights, int age) {
#pragma unroll
    for (int i = 0; i < kNewRows * kKernelX * kVector; ++i) {
      const int r = i / kVector / kKernelX, tap_x = i / kVector % kKernelX, channel = i % kVector, tap_y = age * kHopY + r;
      if (tap_y >= kKernelY) continue;
      const float weight = weights.at(channel, tap_y * kKernelX + tap_x);
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[j].at[channel] = fmaf(rows[r][j * kHopX + tap_x].at[channel], weight, sums[j].at[channel]);
    }
  }

  __device__ static void run(const Problem& problem) {
    extern __shared__ __align__(1024) char shared[];
    const Shape& shape = problem.shape;
    const unsigned lanes = problem.schedule.lanes, lane = threadIdx.x % lanes, in_block = threadIdx.x / lanes, per_block = kThreads / lanes;
    const unsigned strip = blockIdx.x / problem.slices * per_block + in_block, line = strip / problem.across.count;
    const int first_channel = blockIdx.x % problem.slices * lanes * kVector, channel = first_channel + lane * kVector;
    const int image = line / problem.down.count, top = problem.down.first_window(line % problem.down.count);
    const int left = problem.across.first_window(strip % problem.across.count), ahead = problem.schedule.prefetch;
    const bool has_strip = in_block < per_block && strip < problem.strips && channel < kOutChannels;
    const int rows = has_strip ? min(problem.down.length, ceil_div(max(0, shape.out_height - top), Config::kPhasesY)) : 0;

    Reader reader(problem, image, top, left, rows, channel / (kOutChannels / kInChannels));
    // Steps that are all padding add nothing, unless they end a row of the output.
    const int first_step = min(reader.first_row / kHopY, kOpenRows - 1);
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) reader.prefetch(first_step + step);
    wait_for_previous_kernel();
    if (problem.schedule.early) let_next_kernel_start();
    reader.fetch(first_step);
    const Writer writer(problem.arguments, shape, has_strip ? channel : 0);
    const int vectors = min(lanes, (kOutChannels - first_channel) / kVector);
    copy_weights(problem.arguments.b + first_channel * kTaps, vectors * kTaps, shared);
    if (rows == 0) return;

    const Weights weights(reinterpret_cast<const Input*>(shared) + lane * kVector * kTaps);
    Floats sums[kOpenRows][kColumns] = {}, values[kNewRows][kSpan];
    reader.unpack(values);
#pragma unroll 1
    for (int step = first_step; step < rows + kOpenRows - 1; ++step) {
      reader.fetch(step + 1);
      if (ahead) reader.prefetch(step + ahead);
      // Otherwise the compiler would hoist these weights out of the loop, and spill them.
      if constexpr (!Config::kHoldsWeights) asm volatile("" ::: "memory");
#pragma unroll
      for (int age = kOpenRows - 1; age >= 0; --age) {
        if (unsigned(step - age) >= rows) continue;
        // A row moves up as it grows older. That is free: its first product writes to the new place.
#pragma unroll
        for (int j = 0; j < kColumns; ++j) sums[age][j] = age ? sums[age - 1][j] : Floats{};
        add_rows(sums[age], values, weights, age);
        if (age == kOpenRows - 1) {
          const int first = (image * shape.out_height + top + (step - age) * Config::kPhasesY) * shape.out_width + left;
          auto* out = problem.arguments.out + int64_t(first) * kOutChannels + channel;
          settle(out);
          writer.store(sums[age], [&](int j) { return j * Config::kPhasesX < shape.out_width - left; }, [&](int j) { return first + j * Config::kPhasesX; },
                       [&](int j) { return out + int64_t(j) * Config::kPhasesX * kOutChannels; });
        }
      }
      reader.unpack(values);
    }
  }
#endif
};

}  // namespace cutlass_gen
