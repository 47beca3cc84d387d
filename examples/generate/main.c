/* Continues a prompt with the module that `python -m examples.generate --save` wrote, and no Python. */
#include "sizes.h"
#include "text.h"

#include "../host.h"

enum { STEPS_UNWATCHED = 8 }; /* The host reads the tokens only after so many, so that the GPU seldom waits for it. */

static const void* weights;
static void *keys, *values, *tokens, *lengths, *logits, *workspace;

static void succeed(int status, const char* subject) { require(!status, subject, text_status_string(status)); }

#ifdef ON_CPU
static void step(void) { succeed(decode(weights, keys, values, tokens, lengths, logits, workspace, text_module_workspace_size()), "decode"); }
#else
static void step(void) {
  static cudaGraphExec_t captured;
  if (!captured) {
    cudaStream_t stream;
    cudaGraph_t graph;
    check(cudaStreamCreate(&stream));
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    succeed(decode(weights, keys, values, tokens, lengths, logits, workspace, text_module_workspace_size(), stream), "decode");
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiate(&captured, graph, 0));
  }
  check(cudaGraphLaunch(captured, 0));
}
#endif

static struct {
  uint32_t size;
  const char* bytes;
} pieces[VOCABULARY];

/* Each token's bytes follow their count. */
static void read_vocabulary(const char* path) {
  size_t size, place = 0;
  const char* file = read_file(path, &size);
  for (int token = 0; token < VOCABULARY; place += pieces[token++].size) {
    require(place + 4 <= size, path, "has too few tokens");
    memcpy(&pieces[token].size, file + place, 4);
    pieces[token].bytes = file + (place += 4);
  }
  require(place == size, path, "belongs to another model");
}

static int ends_text(int token) {
  static const int ends[] = {END_TOKENS};
  for (size_t i = 0; i < sizeof ends / sizeof *ends; ++i) {
    if (ends[i] == token) return 1;
  }
  return 0;
}

static int number_in(const char* word, long limit) {
  char* end;
  const long number = strtol(word, &end, 10);
  require(*word && !*end && number >= 0 && number < limit, word, "is no whole number within its range");
  return (int)number;
}

int main(int count, char** words) {
  static int32_t text[CAPACITY + 1];
  const int32_t sequence = 0, given = count - 4;
  require(given > 0 && given <= CAPACITY, "usage", "generate WEIGHTS VOCABULARY MOST_TOKENS PROMPT_TOKEN...");
  const int most = number_in(words[3], 1 << 30), last = given + most <= CAPACITY ? given + most : CAPACITY + 1;
  for (int i = 0; i < given; ++i) text[i] = number_in(words[4 + i], VOCABULARY);
  read_vocabulary(words[2]);

  size_t size;
  char* file = read_file(words[1], &size);
  succeed(text_check_weights(file, size), words[1]);
  weights = uploaded_end(file, size, text_weights_size());
  free(file);
  keys = allocate(CACHE_BYTES), values = allocate(CACHE_BYTES), tokens = allocate(sizeof text), lengths = allocate(sizeof given);
  logits = allocate(VOCABULARY * sizeof(float)), workspace = allocate(text_module_workspace_size());

  const void *prompt = uploaded_end((const char*)text, sizeof text, sizeof text), *first = uploaded_end((const char*)&sequence, 4, 4);
  succeed(prefill(weights, keys, values, tokens, lengths, prompt, first, logits, given, workspace, text_module_workspace_size() STREAM), "prefill");
  for (int32_t printed = given, length; printed < last;) {
    for (int i = 0; i < STEPS_UNWATCHED; ++i) step();
    copy(&length, lengths, sizeof length);
    copy(text + printed, (const int32_t*)tokens + printed, (length - printed) * sizeof *text);
    for (; printed < length && printed < last; ++printed) {
      if (ends_text(text[printed])) return putchar('\n'), 0;
      fwrite(pieces[text[printed]].bytes, 1, pieces[text[printed]].size, stdout);
    }
    fflush(stdout);
  }
  putchar('\n');
}
