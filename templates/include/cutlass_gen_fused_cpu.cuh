// Runs a graph's fused steps on the CPU, one item after another.
#pragma once

#include "cutlass_gen_cpu_floats.cuh"
#include "cutlass_gen_graph.cuh"
#include "cutlass_gen_status.cuh"

namespace cutlass_gen {

template <class... Steps>
int launch_fused(Steps... steps) {
  const auto run = [](auto step) {
    for (decltype(step.items()) item = 0, items = step.items(); item < items; ++item) step(item, 0);
  };
  (run(steps), ...);
  return kSuccess;
}

}  // namespace cutlass_gen
