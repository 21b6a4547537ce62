// Enqueues a model with a CPU segment, and prepares again if its output outgrows the bound. Its argument is a model of
// 8 floats. It runs on the stand-in, where host memory passes for the GPU's, and what a kernel writes is zero.

#include <stdio.h>
#include <stdlib.h>
#include <truexec.h>

static void check(truexec_error *error) {
  if (error) fputs(truexec_error_get_message(error), stderr), exit(1);
}

static void infer(truexec_context *context) {
  const truexec_tensor input = {.struct_size = sizeof input, .name = "x", .dtype = TRUEXEC_DTYPE_FLOAT32, .rank = 1,
                                .shape = (int64_t[]){8}, .data = (float[8]){0}, .bytes = 8 * sizeof(float)};
  truexec_tensor bound = {.struct_size = sizeof bound}, live = bound;
  check(truexec_context_prepare(context, &input, 1));
  check(truexec_context_get_output(context, 0, &bound));
  float *y = malloc(bound.bytes);
  bound.data = y;
  printf("room for %d:", (int)bound.shape[0]);
  check(truexec_context_enqueue(context, NULL, &input, 1, &bound, 1));
  truexec_error *error = truexec_context_read_output_shapes(context);
  if (error && truexec_error_get_kind(error) == TRUEXEC_ERROR_KIND_CAPACITY_EXCEEDED) {
    puts(" too little");
    truexec_error_free(error), free(y);
    infer(context);
    return;
  }
  check(error);
  check(truexec_context_get_output(context, 0, &live));
  for (int i = 0; i < live.shape[0]; i++) printf(" %g", y[i]);
  puts("");
  free(y);
}

int main(int argc, char **argv) {
  truexec_engine *engine;
  truexec_context *context;
  if (argc != 2) return 2;
  check(truexec_engine_build(argv[1], (const char *[]){"device=cuda"}, 1, &engine));
  check(truexec_context_create(engine, &context));
  infer(context), infer(context);
  truexec_context_free(context);
  truexec_engine_free(engine);
}
