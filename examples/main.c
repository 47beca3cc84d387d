/* Calls a generated kernel from C.
 *
 *   cutlass-gen build gemm name=ffn m=128 n=256 k=64 out_dtype=float32 epilogue=bias_relu -o out
 *   nvcc examples/main.c -Iout -Lout -lffn -o main && LD_LIBRARY_PATH=out ./main
 */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "ffn.h"

enum { M = 128, N = 256, K = 64, FLOAT16_ONE = 0x3C00 };

static void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

static void* on_device(const void* data, size_t bytes) {
  void* copy;
  check(cudaMalloc(&copy, bytes));
  if (data) check(cudaMemcpy(copy, data, bytes, cudaMemcpyHostToDevice));
  return copy;
}

int main(void) {
  static uint16_t ones[N * K];
  static float bias[N], result[M * N];
  for (int i = 0; i < N * K; ++i) ones[i] = FLOAT16_ONE;
  for (int n = 0; n < N; ++n) bias[n] = (float)-n;

  void* out = on_device(NULL, sizeof result);
  void* workspace = on_device(NULL, ffn_workspace_size());
  const int status = ffn(on_device(ones, M * K * sizeof *ones), on_device(ones, sizeof ones), on_device(bias, sizeof bias),
                         out, workspace, ffn_workspace_size(), /*stream*/ 0);
  if (status) {
    fprintf(stderr, "ffn: %s\n", ffn_status_string(status));
    return 1;
  }
  check(cudaMemcpy(result, out, sizeof result, cudaMemcpyDeviceToHost));

  int wrong = 0;
  for (int i = 0; i < M * N; ++i) wrong += result[i] != (i % N < K ? K - i % N : 0);
  printf("%d of %d outputs are right\n", M * N - wrong, M * N);
  return wrong != 0;
}
