// Checks the arguments of a C function before anything is launched.
#pragma once

#include "cutlass_gen_status.cuh"

#include <stddef.h>
#include <stdint.h>
#include <initializer_list>
#include <numeric>

namespace cutlass_gen {

// The memory of one argument, in bytes. Rows start at multiples of `pitch`.
struct Region {
  using Numbers = std::initializer_list<int64_t>;
  static constexpr uint64_t kTooLarge = uint64_t(1) << 48;

  const void* start;
  uint64_t bytes, row, pitch = 0, alignment;
  bool may_be_out;

  Region(const void* start, int element, Numbers shape, Numbers strides, int alignment, bool may_be_out = false)
      : start(start), row(element), alignment(alignment), may_be_out(may_be_out) {
    double span = element;  // Exact wherever it is not too large.
    bool empty = false;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const uint64_t extent = shape.begin()[axis], stride = uint64_t(strides.begin()[axis]) * element;
      empty |= extent == 0;
      span += (double(extent) - 1) * stride;
      if (axis + 1 == shape.size()) row = extent * element;
      else if (extent > 1) pitch = std::gcd(pitch, stride);
    }
    bytes = empty ? 0 : span < kTooLarge ? uint64_t(span) : kTooLarge;
  }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(start); }

  bool overlaps(const Region& other) const {
    if (!bytes || !other.bytes) return false;
    if (address() >= other.address() + other.bytes || other.address() >= address() + bytes) return false;
    if (!pitch || pitch != other.pitch) return true;
    // Different columns of one buffer interleave without touching.
    const uint64_t shift = (other.address() % pitch + pitch - address() % pitch) % pitch;
    return shift < row || shift + other.row > pitch;
  }
};

// The last `outputs` of the tensors are written.
template <int Count>
int check_arguments(const Region (&tensors)[Count], int outputs, const void* workspace, size_t given_bytes, size_t needed_bytes) {
  if (needed_bytes && (!workspace || given_bytes < needed_bytes)) return kWorkspaceTooSmall;
  const Region scratch(workspace, 1, {int64_t(needed_bytes)}, {1}, kWorkspaceAlignment);
  if (needed_bytes && scratch.address() % scratch.alignment) return kMisaligned;
  for (const Region& tensor : tensors) {
    if (!tensor.bytes) continue;
    if (tensor.bytes == Region::kTooLarge) return kSizeOutOfRange;
    if (!tensor.start) return kNullPointer;
    if (tensor.address() % tensor.alignment) return kMisaligned;
    if (tensor.overlaps(scratch)) return kOverlap;
    for (const Region* out = tensors + Count - outputs; out < tensors + Count; ++out) {
      const bool is_out = &tensor == out || (tensor.may_be_out && tensor.start == out->start);
      if (!is_out && tensor.overlaps(*out)) return kOverlap;
    }
  }
  return kSuccess;
}

// A tensor of the C interface, which converts to a kernel's typed pointer.
struct Untyped {
  const void* address;

  Untyped(const void* address) : address(address) {}
  template <class T>
  operator T*() const {
    return static_cast<T*>(const_cast<void*>(address));
  }
};

inline void* at(const void* start, int64_t bytes) { return static_cast<char*>(const_cast<void*>(start)) + bytes; }

}  // namespace cutlass_gen
