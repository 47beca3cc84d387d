/* Runs a GEMM, a batched GEMM and attention from one module, on one dirty workspace, inside a CUDA graph. */
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { TOKENS = 37, FEATURES = 1021, KEYS = 1024, WIDTH = 64 };

/* A float16 tensor on the device, and its values on the host. */
typedef struct {
  void* device;
  double* values;
  int count;
} Tensor;

static void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

static void launched(int status) {
  if (status == CUTLASS_GEN_SUCCESS) return;
  fprintf(stderr, "model: %s\n", model_status_string(status));
  exit(1);
}

static double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? NAN : exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

/* Random signs, and sizes from 2^exponent to twice that. */
static Tensor random_tensor(int count, int exponent) {
  Tensor tensor = {NULL, malloc(count * sizeof(double)), count};
  uint16_t* bits = malloc(count * sizeof *bits);
  for (int i = 0; i < count; ++i) {
    bits[i] = (uint16_t)((rand() & 0x83FF) | (exponent + 15) << 10);
    tensor.values[i] = from_float16(bits[i]);
  }
  check(cudaMalloc(&tensor.device, count * sizeof *bits));
  check(cudaMemcpy(tensor.device, bits, count * sizeof *bits, cudaMemcpyHostToDevice));
  free(bits);
  return tensor;
}

static void download(Tensor tensor) {
  uint16_t* bits = malloc(tensor.count * sizeof *bits);
  check(cudaMemcpy(bits, tensor.device, tensor.count * sizeof *bits, cudaMemcpyDeviceToHost));
  for (int i = 0; i < tensor.count; ++i) tensor.values[i] = from_float16(bits[i]);
  free(bits);
}

static double dot(const double* x, const double* y, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

static int differs(double found, double expected) { return !(fabs(found - expected) <= 2e-3 * (1 + fabs(expected))); }

static int wrong_in_attention(const double* q, const double* k, const double* v, const double* out) {
  double sums[WIDTH] = {0}, total = 0;
  for (int key = 0; key < KEYS; ++key) {
    const double weight = exp(dot(q, k + key * WIDTH, WIDTH) / sqrt(WIDTH));
    total += weight;
    for (int i = 0; i < WIDTH; ++i) sums[i] += weight * v[key * WIDTH + i];
  }
  int wrong = 0;
  for (int i = 0; i < WIDTH; ++i) wrong += differs(out[i], sums[i] / total);
  return wrong;
}

int main(void) {
  const Tensor x = random_tensor(TOKENS * FEATURES, 0), weight = random_tensor(WIDTH * FEATURES, -6), bias = random_tensor(WIDTH, -1);
  const Tensor memory = random_tensor(2 * KEYS * WIDTH, 0), mixers = random_tensor(2 * WIDTH * WIDTH, -4);
  const Tensor q = random_tensor(TOKENS * WIDTH, 0), kv = random_tensor(2 * KEYS * WIDTH, 0), out = random_tensor(TOKENS * WIDTH, 0);

  const size_t bytes = model_module_workspace_size();
  void* workspace;
  cudaStream_t stream;
  check(cudaMalloc(&workspace, bytes));
  check(cudaStreamCreate(&stream));

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launched(project(x.device, weight.device, bias.device, q.device, TOKENS, workspace, bytes, stream));
  launched(mix(memory.device, mixers.device, kv.device, workspace, bytes, stream));
  launched(attend(q.device, kv.device, (uint16_t*)kv.device + KEYS * WIDTH, out.device, TOKENS, workspace, bytes, stream));
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));

  check(cudaMemsetAsync(workspace, 0xFF, bytes, stream));
  for (int replay = 0; replay < 3; ++replay) check(cudaGraphLaunch(executable, stream));
  check(cudaStreamSynchronize(stream));
  download(q);
  download(kv);
  download(out);

  int wrong = 0;
  for (int i = 0; i < q.count; ++i) {
    wrong += differs(q.values[i], dot(x.values + i / WIDTH * FEATURES, weight.values + i % WIDTH * FEATURES, FEATURES) + bias.values[i % WIDTH]);
  }
  for (int i = 0; i < kv.count; ++i) {
    wrong += differs(kv.values[i], dot(memory.values + i / WIDTH * WIDTH, mixers.values + (i / (KEYS * WIDTH) * WIDTH + i % WIDTH) * WIDTH, WIDTH));
  }
  for (int i = 0; i < out.count; i += WIDTH) wrong += wrong_in_attention(q.values + i, kv.values, kv.values + KEYS * WIDTH, out.values + i);
  printf("%d outputs are wrong, with a workspace of %zu bytes\n", wrong, bytes);
  return wrong != 0;
}
