/* Continues a prompt, and prints each token as it comes. Text is left to a tokenizer of your choice.
 *
 *   cc generate.c $(pkg-config --cflags --libs ingot) -o generate
 *   ./generate chat.ingot cuda:0 NEW_TOKENS TOKEN...
 */
#include <ingot/ingot.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { kFirstToken = 4, kMostTokens = 4096 };

static void check(ingot_status status) {
  if (status == INGOT_OK) return;
  fprintf(stderr, "%s\n", ingot_last_error());
  exit(1);
}

static int print_token(void* file, const int64_t* tokens, size_t batch) {
  (void)batch;
  return fprintf(file, "%" PRId64 "\n", tokens[0]) > 0 && fflush(file) == 0;
}

int main(int argc, char** argv) {
  static int64_t tokens[kMostTokens];
  const int64_t shape[2] = {1, argc - kFirstToken};
  if (shape[1] < 1 || shape[1] > kMostTokens) {
    fprintf(stderr, "usage: %s FILE DEVICE NEW_TOKENS TOKEN...\n", argv[0]);
    return 2;
  }
  for (int i = kFirstToken; i < argc; ++i) tokens[i - kFirstToken] = strtoll(argv[i], NULL, 10);

  ingot_model* model = NULL;
  check(ingot_load(argv[1], argv[2], &model));
  ingot_generation generation;
  check(ingot_generation_of(model, &generation));
  generation.max_new_tokens = strtoll(argv[3], NULL, 10);

  const ingot_tensor input = {tokens, INGOT_HOST, INGOT_INT64, 2, shape, NULL};
  const ingot_prompt prompt = {.input = &input};
  check(ingot_generate(model, &prompt, &generation, print_token, stdout, NULL));
  ingot_free(model);
  return 0;
}
