/* Names what a picture shows, with a model from export.py and no Python. The picture is a binary PPM of 224 x 224. */
#include "classify.h"

#include "../host.h"

enum { SIDE = 224, PIXEL_BYTES = SIDE * SIDE * 3, BEST = 5 };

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
