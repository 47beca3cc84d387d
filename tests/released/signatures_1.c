/* A C program written against the first release's headers. Redeclaring a function with other types is an error. */
#include "on_gpu.h"
#include "operations.h"

#define TAIL void* workspace, size_t workspace_bytes, cudaStream_t stream

int dense(const void* a, const void* b, const void* bias, const void* residual, const void* scale, void* out, int64_t tokens, float alpha, float beta, TAIL);
int batched(const void* a, const void* b, void* out, int64_t batch, TAIL);
int convolve(const void* x, const void* w, const void* bias, void* out, int64_t images, TAIL);
int cached(const void* q, const void* k, const void* v, const void* lengths_kv, void* out, TAIL);
int packed(const void* qkv, const void* bias, const void* offsets_kv, const void* offsets_q, void* out, int64_t longest, int64_t total_q, int64_t total_kv, TAIL);
int caller(const void* x, void* state, void* y, int64_t tokens, TAIL);
int own_kernel(const void*, void*, int64_t, TAIL);

size_t (*const sizes[])(void) = {dense_workspace_size, caller_workspace_size, operations_module_workspace_size};
const char* (*const describe)(int) = operations_status_string;

_Static_assert(CUTLASS_GEN_SUCCESS == 0 && CUTLASS_GEN_NULL_POINTER == 1 && CUTLASS_GEN_MISALIGNED == 2, "statuses");
_Static_assert(CUTLASS_GEN_OVERLAP == 3 && CUTLASS_GEN_WORKSPACE_TOO_SMALL == 4, "statuses");
_Static_assert(CUTLASS_GEN_WRONG_ARCHITECTURE == 5 && CUTLASS_GEN_TENSOR_MAP_REFUSED == 6, "statuses");
_Static_assert(CUTLASS_GEN_SIZE_OUT_OF_RANGE == 7 && CUTLASS_GEN_CUDA_ERROR == 1000, "statuses");
