// Chooses among kernels for several architectures.
#pragma once

#include "cutlass_gen_launch.cuh"

namespace cutlass_gen {

struct Variant {
  int capability;
  bool is_portable;  // Then later GPUs run it too.
  int shared_bytes;  // What a GPU must offer a block.
};

// Asks once for each device, since a small kernel's launch takes no longer. Each caller's lambda has answers of its own.
template <class Ask>
int remembered(int* answer, Ask ask) {
  static int answers[64];  // One more than each, or 0.
  int device;
  if (const int status = status_of(cudaGetDevice(&device))) return status;
  if (device < 64 && (*answer = __atomic_load_n(answers + device, __ATOMIC_RELAXED) - 1) >= 0) return kSuccess;
  if (const int status = status_of(ask(device))) return status;
  if (device < 64) __atomic_store_n(answers + device, *answer + 1, __ATOMIC_RELAXED);
  return kSuccess;
}

// The first that suits the current device, or Count. `Function` is any type that belongs to the calling function alone.
template <class Function, int Count>
int choose_variant(const Variant (&variants)[Count], int* chosen) {
  return remembered(chosen, [&](int device) {
    int major = 0, minor = 0, shared_bytes = 0;
    cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    if (!error) error = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    *chosen = Count;
    for (int i = Count - 1, capability = 10 * major + minor; i >= 0; --i) {
      const bool runs = variants[i].is_portable ? capability >= variants[i].capability : capability == variants[i].capability;
      if (runs && shared_bytes >= variants[i].shared_bytes) *chosen = i;
    }
    return error;
  });
}

// Each kernel follows its Config.
template <template <class...> class Kernel, class Config, class... Rest>
inline constexpr bool kIsCompiled<Kernel<Config, Rest...>> = kIsCompiled<Config>;

// PDL is safe only for code that was compiled with its instructions.
template <auto Kernel>
bool has_pdl() {
  int version;
  const auto ask = [&](int) {
    cudaFuncAttributes attributes{};
    const cudaError_t error = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(Kernel));
    version = attributes.ptxVersion;
    return error;
  };
  return remembered(&version, ask) == kSuccess && version >= 90;
}

}  // namespace cutlass_gen
