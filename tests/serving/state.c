// Keeps a running total on the device. Its arguments are a device, and a model of sum_out = -y = sum_in + x, where x
// has two values.

#include <stdio.h>
#include <truexec.h>

static void show(truexec_error *error) {
  if (error) puts(truexec_error_get_message(error));
  truexec_error_free(error);
}

static void add(truexec_context *context, float value) {
  const truexec_tensor input = {.struct_size = sizeof input, .name = "x", .dtype = TRUEXEC_DTYPE_FLOAT32, .rank = 1,
                                .shape = (int64_t[]){2}, .data = (float[]){0, value}, .bytes = 2 * sizeof(float)};
  truexec_tensor output = {.struct_size = sizeof output};
  show(truexec_context_run(context, &input, 1));
  show(truexec_context_get_output(context, 0, &output));
  printf("%s %g\n", output.name, ((float *)output.data)[1]);
}

int main(int argc, char **argv) {
  truexec_engine *engine;
  truexec_context *context;
  if (argc != 3) return 2;
  show(truexec_engine_build(argv[2], (const char *[]){argv[1]}, 1, &engine));
  const char *pairs[] = {NULL, "sum_in=sum_out"};
  for (int i = 0; i < 2; i++) {
    show(truexec_context_create_stateful(engine, pairs[i], 0, &context));
    add(context, 2);
    add(context, 3);
    show(truexec_context_reset(context));
    add(context, 4);
    truexec_context_free(context);
  }
  show(truexec_context_create_stateful(engine, "sum_in=absent", 0, &context));
  show(truexec_context_create(engine, &context));
  show(truexec_context_reset(context));
  truexec_context_free(context);
  truexec_engine_free(engine);
}
