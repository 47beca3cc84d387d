/* What the C examples share: memory that a module can read, on the GPU or with ON_CPU, and files. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(int holds, const char* subject, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", subject, problem);
  exit(1);
}

#ifdef ON_CPU
#define STREAM
static void* allocate(size_t bytes) { return aligned_alloc(256, (bytes / 256 + 1) * 256); }
static void copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
#else
#define STREAM , 0
static void check(cudaError_t error) { require(error == cudaSuccess, "CUDA", cudaGetErrorString(error)); }
static void copy(void* to, const void* from, size_t bytes) { check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault)); }
static void* allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  return memory;
}
#endif

/* With a zero byte after it. */
static char* read_file(const char* path, size_t* size) {
  FILE* file = fopen(path, "rb");
  require(file && !fseek(file, 0, SEEK_END), path, "cannot be opened");
  char* contents = calloc((*size = ftell(file)) + 1, 1);
  rewind(file);
  require(contents && fread(contents, 1, *size, file) == *size, path, "cannot be read");
  fclose(file);
  return contents;
}

/* A copy of a file's last bytes, where the model can read it. */
static void* uploaded_end(const char* contents, size_t size, size_t bytes) {
  void* memory = allocate(bytes);
  copy(memory, contents + size - bytes, bytes);
  return memory;
}
