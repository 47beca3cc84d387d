// Chooses among kernels for several architectures.
#pragma once

#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

struct Variant {
  int capability;
  bool is_portable;  // Then later GPUs run it too.
  int shared_bytes;  // What a GPU must offer a block.
};

// The first that suits the current device, or -1.
template <int Count>
int choose_variant(const Variant (&variants)[Count], int* chosen) {
  int device, major, minor, shared_bytes;
  if (const int status = status_of(cudaGetDevice(&device))) return status;
  if (const int status = status_of(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device))) return status;
  if (const int status = status_of(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device))) return status;
  if (const int status = status_of(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))) return status;
  *chosen = -1;
  for (int i = Count - 1, capability = 10 * major + minor; i >= 0; --i) {
    const bool runs = variants[i].is_portable ? capability >= variants[i].capability : capability == variants[i].capability;
    if (runs && shared_bytes >= variants[i].shared_bytes) *chosen = i;
  }
  return kSuccess;
}

// Each kernel follows its Config.
template <template <class...> class Kernel, class Config, class... Rest>
inline constexpr bool kIsCompiled<Kernel<Config, Rest...>> = kIsCompiled<Config>;

// PDL is safe only for code that was compiled with its instructions.
inline bool has_pdl(const void* function) {
  cudaFuncAttributes attributes;
  return status_of(cudaFuncGetAttributes(&attributes, function)) == kSuccess && attributes.ptxVersion >= 90;
}

}  // namespace cutlass_gen
