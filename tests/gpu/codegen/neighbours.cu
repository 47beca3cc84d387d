// Stands for another library's kernels, which use programmatic dependent launch as such libraries commonly do.
#include <cuda_runtime.h>

__global__ void slow_producer(volatile int* flag) {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
  for (int i = 0; i < 20; ++i) __nanosleep(1000000);
  flag[0] = 1;
}

// It takes for granted that only the kernel just before it may still be running.
__global__ void eager_consumer(volatile int* flag) {
  flag[1] = flag[0];
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

extern "C" int enqueue(int is_consumer, int* flag, cudaStream_t stream) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{1, 1, 0, stream, &early, 1};
  return cudaLaunchKernelEx(&config, is_consumer ? eager_consumer : slow_producer, flag);
}
