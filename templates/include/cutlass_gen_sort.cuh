// A stable argsort on the GPU. Blocks sort runs in shared memory, and further launches merge many runs at a time.
#pragma once

#include "cutlass_gen_launch.cuh"
#include "cutlass_gen_order.cuh"

namespace cutlass_gen {

// Keys with their places in the row. The last launch writes only `indices`.
struct SortedList {
  uint64_t* keys;
  uint32_t* places;
  int64_t* indices;

  __device__ void put(int64_t at, uint64_t key, uint32_t place) const {
    if (indices) indices[at] = place;
    else keys[at] = key, places[at] = place;
  }
};

inline constexpr int kSortedRun = 2048, kRunsMerged = 16, kSortThreads = 256;

// A bitonic network. A block takes one run, or several short rows, each filled up to `width`, a power of two.
template <class Stored, bool Descending>
__global__ __launch_bounds__(kSortedRun / 2) void sort_runs(const Stored* values, SortedList to, int64_t runs, int64_t length, unsigned width) {
  __shared__ uint64_t keys[kSortedRun];
  __shared__ uint32_t places[kSortedRun];
  const int64_t runs_a_row = (length + width - 1) / width;
  const auto for_own_slots = [&](auto visit) {
    for (unsigned slot = threadIdx.x; slot < 2 * blockDim.x; slot += blockDim.x) {
      const int64_t run = (2 * int64_t(blockIdx.x) * blockDim.x + slot) / width, place = run % runs_a_row * width + slot % width;
      visit(slot, place, run / runs_a_row * length + place, run < runs && place < length);
    }
  };
  for_own_slots([&](unsigned slot, int64_t place, int64_t at, bool exists) { keys[slot] = exists ? sorting_key<Descending>(values[at]) : UINT64_MAX, places[slot] = place; });
  for (unsigned size = 2; size <= width; size *= 2) {
    for (unsigned distance = size / 2; distance; distance /= 2) {
      __syncthreads();
      const unsigned low = 2 * threadIdx.x - (threadIdx.x & (distance - 1)), high = low ^ (2 * distance == size ? size - 1 : distance);
      const uint64_t first = keys[low], second = keys[high];
      const uint32_t of_first = places[low], of_second = places[high];
      if (second < first || (second == first && of_second < of_first)) keys[low] = second, keys[high] = first, places[low] = of_second, places[high] = of_first;
    }
  }
  __syncthreads();
  for_own_slots([&](unsigned slot, int64_t, int64_t at, bool exists) { if (exists) to.put(at, keys[slot], places[slot]); });
}

// Each element counts those that come before it in the neighbouring runs.
template <int Runs>
__global__ __launch_bounds__(kSortThreads) void merge_runs(SortedList from, SortedList to, int64_t count, int64_t length, int64_t width) {
  const int64_t at = int64_t(blockIdx.x) * kSortThreads + threadIdx.x;
  if (at >= count) return;
  const int64_t place = at % length, own_run = place / width % Runs, first = at - place % (width * Runs), end = at - place + length - first;
  const uint64_t key = from.keys[at];
  uint32_t before[Runs] = {};
  for (int64_t step = width; step; step /= 2) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const int64_t tried = before[run] + step, last = run * width + tried - 1;
      if (run == own_run || tried > width || last >= end) continue;
      const uint64_t other = from.keys[first + last];
      if (other < key || (other == key && run < own_run)) before[run] = tried;
    }
  }
  int64_t rank = place % width;
  for (const uint32_t own : before) rank += own;
  to.put(first + rank, key, from.places[at]);
}

template <class Stored, bool Descending>
int argsort(Untyped values, Untyped indices, int64_t rows, int64_t length, void* workspace, size_t, cudaStream_t stream) {
  int64_t count = rows * length;
  if (count == 0) return kSuccess;
  const auto list = [&](int turn, int64_t sorted) -> SortedList {
    if (sorted >= length) return {nullptr, nullptr, indices};
    auto* const keys = static_cast<uint64_t*>(workspace);
    return {keys + turn % 2 * count, reinterpret_cast<uint32_t*>(keys + 2 * count) + turn % 2 * count, nullptr};
  };
  unsigned run = 1;
  while (run < length && run < kSortedRun) run *= 2;
  int64_t runs = rows * ((length + run - 1) / run);
  const int slots = max(run, 2u * kSortThreads);
  SortedList to = list(0, run);
  void* of_sort[] = {&values, &to, &runs, &length, &run};
  int status = enqueue_function(reinterpret_cast<const void*>(sort_runs<Stored, Descending>), slots / 2, {(runs * run + slots - 1) / slots}, of_sort, stream);
  for (int64_t turn = 1, width = run; !status && width < length; ++turn, width *= kRunsMerged) {
    SortedList from = to;
    to = list(turn, width * kRunsMerged);
    void* of_merge[] = {&from, &to, &count, &length, &width};
    status = enqueue_function(reinterpret_cast<const void*>(merge_runs<kRunsMerged>), kSortThreads, {(count + kSortThreads - 1) / kSortThreads}, of_merge, stream);
  }
  return status;
}

}  // namespace cutlass_gen
