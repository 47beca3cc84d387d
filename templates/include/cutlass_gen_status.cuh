// What a generated function returns. The module's C header has the same numbers.
#pragma once

namespace cutlass_gen {

enum Status {
  kSuccess,
  kNullPointer,
  kMisaligned,
  kOverlap,
  kWorkspaceTooSmall,
  kWrongArchitecture,
  kTensorMapRefused,
  kSizeOutOfRange,
  kWrongWeights,
  kCudaError = 1000,  // Plus the cudaError_t.
};

inline constexpr int kWorkspaceAlignment = 256;

}  // namespace cutlass_gen
