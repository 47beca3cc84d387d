/* Names what a picture shows, with a model from export.py and no Python. The picture is a binary PPM of 224 x 224. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "classify.h"

enum { SIDE = 224, PIXEL_BYTES = SIDE * SIDE * 3, BEST = 5 };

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

int main(int count, char** words) {
  require(count == 4, "usage", "classify WEIGHTS LABELS PICTURE");
  size_t size;
  char* file = read_file(words[1], &size);
  int status = classify_check_weights(file, size);
  require(!status, words[1], classify_status_string(status));
  const void* weights = uploaded_end(file, size, classify_weights_size());
  free(file);

  int width = 0, height = 0, brightest = 0;
  file = read_file(words[3], &size);
  sscanf(file, "P6 %d %d %d", &width, &height, &brightest);
  require(width == SIDE && height == SIDE && brightest == 255 && size > PIXEL_BYTES, words[3], "is no binary PPM of 224 x 224");
  const void* pixels = uploaded_end(file, size, PIXEL_BYTES);

  int64_t classes[BEST];
  float probabilities[BEST];
  void *found_classes = allocate(sizeof classes), *found_probabilities = allocate(sizeof probabilities);
  void* workspace = allocate(classify_workspace_size());
  status = classify(weights, pixels, found_classes, found_probabilities, /*batch*/ 1, workspace, classify_workspace_size() STREAM);
  require(!status, "classify", classify_status_string(status));
  copy(classes, found_classes, sizeof classes);
  copy(probabilities, found_probabilities, sizeof probabilities);

  const char* labels = read_file(words[2], &size);
  for (int place = 0; place < BEST; ++place) {
    const char* label = labels;
    for (int64_t line = 0; line < classes[place] && *label; ++line) label += strcspn(label, "\n") + (strchr(label, '\n') != NULL);
    printf("%.5f %.*s\n", probabilities[place], (int)strcspn(label, "\n"), label);
  }
}
