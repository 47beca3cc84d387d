// Hopper's asynchronous machinery: TMA, WGMMA, clusters, and pipelines in shared memory.
#pragma once

#include "cutlass_gen_fragments.cuh"
#include "cutlass_gen_launch.cuh"

#ifdef __CUDACC__
#include <cutlass/cutlass.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL) && (__CUDA_ARCH__ == 900 || !defined(CUTLASS_GEN_SEVERAL_ARCHS))
#error "Compile this file with -gencode=arch=compute_90a,code=sm_90a"
#endif
#endif

namespace cutlass_gen {

struct Axis {
  int extent;
  int64_t stride;
  int box;
};

// Describes a tensor to TMA, which moves one box at a time. The first axis is the contiguous one, and
// its box sets the swizzle. An axis with a stride of 0 has the one coordinate 0.
template <class T, int Rank>
bool describe_tensor(CUtensorMap* map, const T* data, const Axis (&axes)[Rank], bool rounds_to_tf32 = false, bool wide_reads = false, bool swizzles = true) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  cuuint64_t extents[Rank], strides[Rank];
  cuuint32_t box[Rank], dense[Rank];
  for (int i = 0; i < Rank; ++i) {
    extents[i] = axes[i].stride ? axes[i].extent : 1;
    strides[i] = axes[i].stride ? axes[i].stride * sizeof(T) : i > 1 ? strides[i - 1] : 16;
    box[i] = axes[i].box;
    dense[i] = 1;
  }
  const int line_bytes = box[0] * sizeof(T);
  const auto swizzle = !swizzles ? CU_TENSOR_MAP_SWIZZLE_NONE : line_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto bits = sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto type = rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : bits;
  // Reading 256 bytes at a time helps a very long stream on some cards, and slows other inputs by a tenth or more.
  const auto promotion = wide_reads ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return encode && encode(map, type, Rank, const_cast<T*>(data), extents, strides + 1, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                          promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

#ifdef __CUDACC__
// Four registers of a WGMMA's accumulators, as operands of inline PTX.
#define CUTLASS_GEN_FOUR(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3])

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from reading accumulators before the wait that precedes this call.
template <class T, int Count>
__device__ inline void pin(T (&accumulators)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (std::is_integral_v<T>) asm volatile("" : "+r"(accumulators[i])::"memory");
    else asm volatile("" : "+f"(accumulators[i])::"memory");
  }
}

template <class... Maps>
__device__ inline void prefetch_maps(const Maps&... maps) { (cute::prefetch_tma_descriptor(&maps), ...); }

__device__ inline void meet_cluster() {
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

// Afterwards the blocks see what the others wrote to their own shared memory. A full fence would wait for L2 as well.
__device__ inline void share_with_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
  asm volatile("" ::: "memory");
}

// A ring of stages in shared memory. Each user holds its own copy, with its own position.
template <int Stages>
struct Pipeline {
  cutlass::arch::ClusterTransactionBarrier* full;
  cutlass::arch::ClusterBarrier* empty;
  int stage = 0, phase = 0;

  __device__ explicit Pipeline(char* barriers)
      : full(reinterpret_cast<decltype(full)>(barriers)), empty(reinterpret_cast<decltype(empty)>(full + Stages)) {}

  // For one whole warp. A stage is full after `writers` arrivals, and empty again after `readers`.
  __device__ void initialise(int readers, int lane, int writers = 1) const {
    // The instruction takes one address for a warp, so sharing the stages among lanes would make a slow loop.
    if (lane != 0) return;
#pragma unroll
    for (int i = 0; i < Stages; ++i) {
      full[i].init(writers);
      empty[i].init(readers);
    }
    cutlass::arch::fence_barrier_init();
  }

  __device__ void wait_until_empty() const { empty[stage].wait(phase ^ 1); }
  __device__ void wait_until_full() const { full[stage].wait(phase); }

  __device__ uint64_t* full_barrier() const { return reinterpret_cast<uint64_t*>(full + stage); }

  __device__ uint64_t* expect(int bytes) const {
    full[stage].arrive_and_expect_tx(bytes);
    return full_barrier();
  }

  __device__ void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  __device__ void skip(int steps) {
    phase ^= (stage + steps) / Stages & 1;
    stage = (stage + steps) % Stages;
  }
};

// The instruction's view of a swizzled tile: address, distance between panels, distance between 8 lines, swizzle.
// Panels count only where the summed axis is not the contiguous one.
template <int LineBytes, int PanelBytes = 16>
__device__ inline uint64_t tile_descriptor(const char* tile) {
  constexpr uint64_t kSwizzle = LineBytes == 128 ? 1 : LineBytes == 64 ? 2 : 3;
  constexpr uint64_t kLayout = uint64_t(PanelBytes >> 4) << 16 | uint64_t(8 * LineBytes >> 4) << 32 | kSwizzle << 62;
  return kLayout | (cute::cast_smem_ptr_to_uint(tile) & 0x3FFFF) >> 4;
}
#endif

}  // namespace cutlass_gen
