// What the convolution kernels that load with their own threads share. None of it needs Hopper.
#pragma once

#include "cutlass_gen_epilogue.cuh"
#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

#ifdef __CUDACC__
// Keeps a value in registers. Otherwise the compiler works it out again at each use.
template <class T>
__device__ inline void settle(T*& pointer) { asm("" : "+l"(pointer)); }
__device__ inline void settle(uint32_t& number) { asm("" : "+r"(number)); }

// Bytes in whole registers. The accesses are PTX because the compiler would branch round them, and would move or pack
// what it has just loaded, which stalls.
template <int Bytes>
struct Words {
  uint32_t at[ceil_div(Bytes, 4)];

#define CUTLASS_GEN_IF(operand, instruction) "{ .reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction "; }"
  __device__ void load_if(uint32_t condition, const void* from) {
    if constexpr (Bytes == 2) asm volatile(CUTLASS_GEN_IF("%1", "ld.global.u16 %0, [%2]") : "+r"(at[0]) : "r"(condition), "l"(from));
    if constexpr (Bytes == 4) asm volatile(CUTLASS_GEN_IF("%1", "ld.global.b32 %0, [%2]") : "+r"(at[0]) : "r"(condition), "l"(from));
    if constexpr (Bytes == 8) asm volatile(CUTLASS_GEN_IF("%2", "ld.global.v2.b32 {%0,%1}, [%3]") : "+r"(at[0]), "+r"(at[1]) : "r"(condition), "l"(from));
    if constexpr (Bytes == 16) {
      asm volatile(CUTLASS_GEN_IF("%4", "ld.global.v4.b32 {%0,%1,%2,%3}, [%5]") : "+r"(at[0]), "+r"(at[1]), "+r"(at[2]), "+r"(at[3]) : "r"(condition), "l"(from));
    }
  }

  __device__ void store_if(uint32_t condition, void* to) const {
    if constexpr (Bytes == 2) asm volatile(CUTLASS_GEN_IF("%0", "st.global.u16 [%1], %2") ::"r"(condition), "l"(to), "h"(uint16_t(at[0])));
    if constexpr (Bytes == 4) asm volatile(CUTLASS_GEN_IF("%0", "st.global.b32 [%1], %2") ::"r"(condition), "l"(to), "r"(at[0]));
    if constexpr (Bytes == 8) asm volatile(CUTLASS_GEN_IF("%0", "st.global.v2.b32 [%1], {%2,%3}") ::"r"(condition), "l"(to), "r"(at[0]), "r"(at[1]));
#pragma unroll
    for (int i = 0; i + 4 <= Bytes / 4; i += 4) {
      asm volatile(CUTLASS_GEN_IF("%0", "st.global.v4.b32 [%1], {%2,%3,%4,%5}") ::"r"(condition), "l"(static_cast<uint32_t*>(to) + i), "r"(at[i]), "r"(at[i + 1]), "r"(at[i + 2]), "r"(at[i + 3]));
    }
  }
#undef CUTLASS_GEN_IF
};

// An operand that is the same for all pixels is loaded once: a load would queue behind those that fetch ahead.
template <class Operand, int Count>
struct ChannelOperand {
  static constexpr int kWidth = Operand::kHasColumns ? Count : 1;
  Vector<float, kWidth> held;

  template <class Arguments, class Shape>
  __device__ ChannelOperand(const Arguments& arguments, const Shape& shape, int channel) {
    if constexpr (!Operand::kHasRows) {
      const auto loaded = load<kWidth>(Operand::address(arguments, shape, {0, 0, channel}));
#pragma unroll
      for (int i = 0; i < kWidth; ++i) held.at[i] = static_cast<float>(loaded.at[i]);
    }
  }

  template <class Arguments, class Shape>
  __device__ auto at(const Arguments& arguments, const Shape& shape, Place place) const {
    if constexpr (Operand::kHasRows) return load<kWidth>(Operand::address(arguments, shape, place));
    else return held;
  }
};

// The epilogue of a thread that holds `Count` neighbouring channels of several pixels. `channel` counts across groups.
template <class Op, int Count, class = typename Op::Operands>
struct PixelWriter;

template <class Op, int Count, class... Operands>
struct PixelWriter<Op, Count, List<Operands...>> : ChannelOperand<Operands, Count>... {
  using Epilogue = VectorEpilogue<Op, Count>;
  using Accumulators = typename Epilogue::Accumulators;
  using Results = typename Epilogue::Results;

  const typename Op::Arguments& arguments;
  const typename Op::Shape& shape;
  int channel;

  __device__ PixelWriter(const typename Op::Arguments& arguments, const typename Op::Shape& shape, int channel)
      : ChannelOperand<Operands, Count>(arguments, shape, channel)..., arguments(arguments), shape(shape), channel(channel) {}

  // If exists(i), the i-th sums are those of the output's row_of(i), and go to address_of(i).
  template <int Pixels, class Exists, class RowOf, class AddressOf>
  __device__ void store(const Accumulators (&sums)[Pixels], Exists exists, RowOf row_of, AddressOf address_of) const {
    // An operand may be the output, so a load cannot pass a store: all the results come first.
    Words<sizeof(Results)> words[Pixels] = {};
#pragma unroll
    for (int i = 0; i < Pixels; ++i) {
      [[maybe_unused]] const Place place{0, exists(i) ? row_of(i) : 0, channel};
      const Results results = Epilogue::results(arguments, sums[i], ChannelOperand<Operands, Count>::at(arguments, shape, place)...);
      memcpy(words + i, &results, sizeof results);
    }
#pragma unroll
    for (int i = 0; i < Pixels; ++i) words[i].store_if(exists(i), address_of(i));
  }
};
#endif

}  // namespace cutlass_gen
