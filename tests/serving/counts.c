// Enqueues a model whose data decides a size, again and again with the outputs of one preparation. Its argument is a
// model that lists the nonzero places of 8 floats. It runs on the stand-in, where host memory passes for the GPU's.

#include <stdio.h>
#include <stdlib.h>
#include <truexec.h>

static void check(truexec_error *error) {
  if (error) fputs(truexec_error_get_message(error), stderr), exit(1);
}

int main(int argc, char **argv) {
  truexec_engine *engine;
  truexec_context *context;
  if (argc != 2) return 2;
  check(truexec_engine_build(argv[1], (const char *[]){"device=cuda"}, 1, &engine));
  check(truexec_context_create(engine, &context));
  const truexec_tensor input = {.struct_size = sizeof input, .name = "x", .dtype = TRUEXEC_DTYPE_FLOAT32, .rank = 1,
                                .shape = (int64_t[]){8}, .data = (float[8]){0}, .bytes = 8 * sizeof(float)};
  truexec_tensor bound = {.struct_size = sizeof bound}, live = bound;
  check(truexec_context_prepare(context, &input, 1));
  check(truexec_context_get_output(context, 0, &bound));
  int64_t places[8];
  bound.data = places;
  for (int i = 0; i < 3; i++) {
    check(truexec_context_enqueue(context, NULL, &input, 1, &bound, 1));
    check(truexec_context_read_output_shapes(context));
    check(truexec_context_get_output(context, 0, &live));
    printf("%s: %d of %d\n", bound.name, (int)live.shape[1], (int)bound.shape[1]);
  }
  truexec_context_free(context);
  truexec_engine_free(engine);
}
