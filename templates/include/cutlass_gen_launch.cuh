// Launches kernels. Each is a struct with kThreads, kBlocksAtOnce, a Problem, and run(), which is its device code.
// With CUTLASS_GEN_CUBINS that code has been compiled beforehand, and cubin_of() says where it is.
#pragma once

#include "cutlass_gen_status.cuh"
#include "cutlass_gen_types.cuh"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

namespace cutlass_gen {

inline int status_of(cudaError_t error) {
  if (error == cudaSuccess) return kSuccess;
  cudaGetLastError();  // Reported here, so the caller's next check should not find it again.
  const bool no_code = error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction || error == cudaErrorInvalidKernelImage;
  return no_code ? kWrongArchitecture : kCudaError + int(error);
}

// Where one source serves several architectures, each of nvcc's passes leaves out the kernels that are not for it.
template <class Kernel>
inline constexpr bool kIsCompiled = true;

#ifdef CUTLASS_GEN_CUBINS
struct Cubin {
  const void* image;
  const char* entry;
};

template <class Kernel>
cudaError_t find_kernel(const void** function) {
  static cudaKernel_t loaded;  // Threads that race to fill it load the cubin twice, which does no harm.
  cudaKernel_t kernel = __atomic_load_n(&loaded, __ATOMIC_ACQUIRE);
  if (!kernel) {
    const Cubin cubin = cubin_of(static_cast<Kernel*>(nullptr));
    cudaLibrary_t library;
    if (const cudaError_t error = cudaLibraryLoadData(&library, cubin.image, nullptr, nullptr, 0, nullptr, nullptr, 0)) return error;
    if (const cudaError_t error = cudaLibraryGetKernel(&kernel, library, cubin.entry)) return cudaLibraryUnload(library), error;
    __atomic_store_n(&loaded, kernel, __ATOMIC_RELEASE);
  }
  *function = kernel;
  return cudaSuccess;
}
#else
template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads, Kernel::kBlocksAtOnce) void kernel(const __grid_constant__ typename Kernel::Problem problem) {
#ifdef __CUDA_ARCH__  // Spares the host's pass from instantiating it all a second time.
  if constexpr (kIsCompiled<Kernel>) Kernel::run(problem);
  else __trap();
#endif
}

template <class Kernel>
cudaError_t find_kernel(const void** function) {
  *function = reinterpret_cast<const void*>(kernel<Kernel>);
  return cudaSuccess;
}
#endif

// Found through the runtime, so that the library needs no link to the driver. Null if the driver is too old for it.
template <class Function>
Function* driver_function(const char* name, int cuda_version = 12000) {
  void* function = nullptr;
  if (cudaGetDriverEntryPointByVersion(name, &function, cuda_version, cudaEnableDefault) != cudaSuccess) cudaGetLastError();
  return reinterpret_cast<Function*>(function);
}

// Those that the stream can use: one of a green context has only some of the device's.
inline int count_multiprocessors(int* count, cudaStream_t stream) {
  static const auto context_of = driver_function<CUresult(CUstream, CUcontext*)>("cuStreamGetCtx");
  static const auto resources_of = driver_function<decltype(cuCtxGetDevResource)>("cuCtxGetDevResource", 12040);
  CUcontext context;
  CUdevResource resource;
  if (context_of && resources_of && context_of(stream, &context) == CUDA_SUCCESS &&
      resources_of(context, &resource, CU_DEV_RESOURCE_TYPE_SM) == CUDA_SUCCESS) {
    *count = resource.sm.smCount;
    return kSuccess;
  }
  int device;
  if (const int status = status_of(cudaGetDevice(&device))) return status;
  return status_of(cudaDeviceGetAttribute(count, cudaDevAttrMultiProcessorCount, device));
}

inline bool pdl_is_allowed() {
  static const char* const setting = getenv("CUTLASS_GEN_PDL");
  static const bool is_allowed = !setting || strcmp(setting, "0") != 0;
  return is_allowed;
}

enum class Start {
  kInOrder,
  kPdl,          // Programmatic dependent launch, for kernels that call wait_for_previous_kernel().
  kCooperative,  // All blocks at once, for kernels whose blocks wait for one another.
};

inline Start pdl_if(bool wanted) { return wanted ? Start::kPdl : Start::kInOrder; }

#ifdef __CUDACC__
// No global memory may be read or written before this. Prefetching into L2 is safe: later writes land there too.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only after that wait: another library's kernel may read, before its own, whatever earlier kernels wrote.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
#endif

inline int allow_shared_memory(const void* function, int bytes) {
  const cudaError_t error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  return status_of(error == cudaErrorInvalidValue ? cudaErrorNoKernelImageForDevice : error);
}

// Call it first: it is what tells a wrong architecture, and it makes a context current.
template <class Kernel>
int prepare(int shared_bytes) {
  // The limit belongs to a context. Unlike its address, a context's number is never used again.
  static const auto number_of = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  static unsigned long long prepared = ~0ull;
  unsigned long long current;
  const bool has_context = number_of && number_of(nullptr, &current) == CUDA_SUCCESS;
  if (has_context && current == __atomic_load_n(&prepared, __ATOMIC_ACQUIRE)) return kSuccess;
  const void* function;
  if (const int status = status_of(find_kernel<Kernel>(&function))) return status;
  if (const int status = allow_shared_memory(function, shared_bytes)) return status;
  if (has_context) __atomic_store_n(&prepared, current, __ATOMIC_RELEASE);
  return kSuccess;
}

// Divides numbers under 2^31 with one product. A real division takes as long as a load from L2.
struct Divisor {
  unsigned value, multiplier, shift;

  Divisor() = default;
  Divisor(unsigned value) : value(value), shift(0) {
    while ((uint64_t(1) << shift) < value) ++shift;
    multiplier = unsigned((((uint64_t(1) << shift) - value) << 32) / value + 1);
  }

  __device__ friend unsigned operator/(unsigned number, const Divisor& by) { return (unsigned(uint64_t(number) * by.multiplier >> 32) + number) >> by.shift; }
  __device__ friend unsigned operator%(unsigned number, const Divisor& by) { return number - number / by * by.value; }
};

struct Grid {
  int64_t blocks;
  int shared_bytes = 0;
  dim3 cluster = 1;
  Start start = Start::kInOrder;
  unsigned blocks_y = 1, blocks_z = 1;
};

inline int enqueue_function(const void* function, int threads, const Grid& grid, void** parameters, cudaStream_t stream) {
  if (grid.blocks > INT32_MAX) return kSizeOutOfRange;
  cudaLaunchConfig_t config{dim3(unsigned(grid.blocks), grid.blocks_y, grid.blocks_z), dim3(threads), size_t(grid.shared_bytes), stream};
  cudaLaunchAttribute attributes[2] = {};
  config.attrs = attributes;
  if (grid.cluster.x * grid.cluster.y > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {grid.cluster.x, grid.cluster.y, 1};
  }
  if (grid.start == Start::kCooperative) {
    attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
    attributes[config.numAttrs++].val.cooperative = 1;
  } else if (grid.start == Start::kPdl && pdl_is_allowed()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return status_of(cudaLaunchKernelExC(&config, function, parameters));
}

template <class Kernel>
int enqueue(typename Kernel::Problem problem, const Grid& grid, cudaStream_t stream) {
  const void* function;
  if (const int status = status_of(find_kernel<Kernel>(&function))) return status;
  void* parameters[] = {&problem};
  return enqueue_function(function, Kernel::kThreads, grid, parameters, stream);
}

}  // namespace cutlass_gen
