// What every GEMM kernel needs for its epilogue. Here and in those kernels, `Op` is the generated struct of an
// operation: its types, Arguments, Shape, Operands, Scalars and epilogue(). A `Config` adds a kernel's constants to it.
#pragma once

#include "cutlass_gen_scalar.cuh"

namespace cutlass_gen {

// An element of the output.
struct Place {
  int batch, row, column;
};

enum Axes { kAlongB = 1, kAlongM = 2, kAlongN = 4 };

// A tensor that an epilogue reads. `Data` is its member of the Arguments.
template <class T, auto Data, int Along>
struct Operand {
  using Element = T;
  static constexpr bool kHasBatch = Along & kAlongB, kHasRows = Along & kAlongM, kHasColumns = Along & kAlongN;
  static constexpr bool kIsMatrix = kHasRows && kHasColumns;

  template <class Arguments, class Shape>
  __host__ __device__ static const T* address(const Arguments& arguments, const Shape& shape, Place place) {
    const T* data = arguments.*Data + (kHasBatch ? place.batch * batch_stride(shape) : 0);
    if constexpr (kIsMatrix) return data + place.row * shape.ldd + place.column;
    else return data + (kHasRows ? place.row : kHasColumns ? place.column : 0);
  }

  template <class Shape>
  __host__ __device__ static int64_t batch_stride(const Shape& shape) {
    return !kHasBatch ? 0 : kIsMatrix ? shape.batch_stride_d : kHasRows ? shape.m : kHasColumns ? shape.n : 1;
  }
};

// A float that is given at each call.
template <auto Member>
struct Scalar {
  template <class Arguments>
  __host__ __device__ static float of(const Arguments& arguments) { return arguments.*Member; }
};

// `values` are the accumulator, or the gate's and the up projection's, and the operands, as they are stored.
template <class Op, class... Scalars, class... Values>
__device__ inline auto epilogue_of(const typename Op::Arguments& arguments, List<Scalars...>, Values... values) {
  return Op::epilogue(static_cast<typename Op::Value>(values)..., Scalars::of(arguments)...);
}

// Integers are rounded to the nearest, and saturate.
template <class Output, class Value>
__device__ inline Output narrow(Value value) {
  if constexpr (std::is_integral_v<Output>) {
    constexpr long long kHighest = (1ll << (8 * sizeof(Output) - 1)) - 1;
    long long whole;
    if constexpr (std::is_integral_v<Value>) whole = value;
    else whole = __float2ll_rn(value == value ? value : 0.f);
    return Output(whole < -kHighest - 1 ? -kHighest - 1 : whole > kHighest ? kHighest : whole);
  } else {
    return static_cast<Output>(value);
  }
}

// The epilogue of kernels whose threads end up holding `Count` neighbouring columns of one row.
template <class Op, int Count, class = typename Op::Operands>
struct VectorEpilogue;

template <class Op, int Count, class... Operands>
struct VectorEpilogue<Op, Count, List<Operands...>> {
  using Accumulators = Vector<typename Op::Accumulator, Count>;
  using Results = Vector<typename Op::Output, Count>;

  // An operand without columns has one value for all of them.
  template <class... Elements, int... Counts>
  __device__ static Results results(const typename Op::Arguments& arguments, const Vector<Elements, Counts>&... values) {
    Results results;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto value = epilogue_of<Op>(arguments, typename Op::Scalars(), values.at[Counts > 1 ? i : 0]...);
      results.at[i] = narrow<typename Op::Output>(value);
    }
    return results;
  }

  // `sums` are one Accumulators, or two if the product is gated.
  template <class... Sums>
  __device__ static void store(const typename Op::Arguments& arguments, const typename Op::Shape& shape, Place place, const Sums&... sums) {
    static_assert(sizeof...(Sums) == 1 + Op::kGated, "a gated product has the gate's and the up projection's accumulators");
    const Results own = results(arguments, sums..., load<(Operands::kHasColumns ? Count : 1)>(Operands::address(arguments, shape, place))...);
    *reinterpret_cast<Results*>(arguments.out + place.batch * shape.batch_stride_d + place.row * shape.ldd + place.column) = own;
  }

  __device__ static void add(Accumulators& total, const Accumulators& part) {
#pragma unroll
    for (int i = 0; i < Count; ++i) total.at[i] += part.at[i];
  }
};

}  // namespace cutlass_gen
