// Uses and misuses each function of the C API. Its arguments are a device, and a model of y = 2 relu(x), where
// x is batch x 2.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <truexec.h>

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) expect(call, TRUEXEC_ERROR_KIND_NONE, "", __LINE__)
#define FAILS(call, kind, phrase) expect(call, TRUEXEC_ERROR_KIND_##kind, phrase, __LINE__)
// Runs `context` on a copy of `input` in which one field differs.
#define FAILS_WITH(field, value, kind, phrase) \
  (changed = input, changed.field = value, FAILS(truexec_context_run(context, &changed, 1), kind, phrase))

static void fail(int line, const char *what) {
  fprintf(stderr, "line %d: %s\n", line, what);
  exit(1);
}

static void expect(truexec_error *error, truexec_error_kind kind, const char *phrase, int line) {
  const char *message = truexec_error_get_message(error);
  if (truexec_error_get_kind(error) != kind || !strstr(message, phrase)) fail(line, error ? message : "no error");
  truexec_error_free(error);
}

static truexec_engine *build_save_and_load(const char *device, const char *model) {
  const char *options[] = {device, "shapes=x:2x2", "max_shapes=x:8x2"};
  truexec_engine *engine = (truexec_engine *)options;
  FAILS(truexec_engine_build("absent.onnx", options, 1, &engine), IO, "absent.onnx");
  REQUIRE(engine == NULL);
  FAILS(truexec_engine_build(NULL, options, 1, &engine), BAD_CALL, "`path` is null");
  FAILS(truexec_engine_build(model, NULL, 1, &engine), BAD_CALL, "`options` is null");
  FAILS(truexec_engine_build(model, options, 1, NULL), BAD_CALL, "`engine` is null");
  FAILS(truexec_engine_build(model, (const char *[]){NULL}, 1, &engine), BAD_CALL, "an option is null");
  FAILS(truexec_engine_build(model, (const char *[]){"\xff=1"}, 1, &engine), BAD_CALL, "UTF-8");
  FAILS(truexec_engine_build(model, (const char *[]){"fp16"}, 1, &engine), BAD_OPTION, "NAME=VALUE");
  FAILS(truexec_engine_build(model, (const char *[]){"precision=fp7"}, 1, &engine), BAD_OPTION, "fp7");
  FAILS(truexec_engine_build(model, (const char *[]){"device=cuda:99"}, 1, &engine), DEVICE_UNAVAILABLE, "cuda:99");
  FAILS(truexec_engine_build(model, (const char *[]){device, "memory_limit=1"}, 2, &engine), OUT_OF_MEMORY, "limit");
  FAILS(truexec_engine_load(model, options, 1, &engine), BAD_MODEL, model);

  OK(truexec_engine_build(model, options, 3, &engine));
  FAILS(truexec_engine_save(engine, model), BAD_OPTION, "the engine's model");
  FAILS(truexec_engine_save(NULL, "e"), BAD_CALL, "`engine` is null");
  OK(truexec_engine_save(engine, "not UTF-8 \xff.engine"));
  truexec_engine_free(engine);
  FAILS(truexec_engine_load("not UTF-8 \xff.engine", options, 3, &engine), BAD_OPTION, "shapes, max_shapes");
  OK(truexec_engine_load("not UTF-8 \xff.engine", options, 1, &engine));
  return engine;
}

static void describe(const truexec_engine *engine, int is_cpu) {
  truexec_description about = {0};
  FAILS(truexec_engine_describe(engine, &about), BAD_CALL, "`struct_size` of `description` is 0");
  FAILS(truexec_engine_describe(engine, NULL), BAD_CALL, "`description` is null");
  about.struct_size = sizeof about;
  OK(truexec_engine_describe(engine, &about));
  REQUIRE(about.input_count == 1 && about.output_count == 1 && about.gpu == (is_cpu ? -1 : 0));
  REQUIRE(strstr(about.device, is_cpu ? "cpu" : "cuda:0") == about.device && !*about.notes);

  // A later header's struct.
  struct {
    truexec_port port;
    size_t added;
  } longer = {{.struct_size = sizeof longer}, 7};
  const truexec_port *port = &longer.port;
  OK(truexec_engine_get_input(engine, 0, &longer.port));
  REQUIRE(port->struct_size == sizeof longer && longer.added == 0);
  REQUIRE(!strcmp(port->name, "x") && port->dtype == TRUEXEC_DTYPE_FLOAT32 && port->rank == 2);
  REQUIRE(port->shape[0] == -1 && port->shape[1] == 2);
  REQUIRE(port->min_shape[0] == 1 && port->opt_shape[0] == 2 && port->max_shape[0] == 8);
  OK(truexec_engine_get_output(engine, 0, &longer.port));
  REQUIRE(!strcmp(port->name, "y") && port->shape[0] == -1 && port->shape[1] == 2 && !port->max_shape);
  FAILS(truexec_engine_get_input(engine, 1, &longer.port), BAD_CALL, "no input 1");
  FAILS(truexec_engine_get_output(engine, -1, &longer.port), BAD_CALL, "no output");
}

static void run(truexec_context *context, int is_cpu) {
  float values[18] = {1, -2, 3, -4, 5, 6};
  const truexec_tensor input = {.struct_size = sizeof input, .name = "x", .dtype = TRUEXEC_DTYPE_FLOAT32, .rank = 2,
                                .shape = (int64_t[]){3, 2}, .data = values, .bytes = 6 * sizeof(float)};
  truexec_tensor output = {.struct_size = sizeof output}, changed;
  FAILS(truexec_context_get_output(context, 0, &output), BAD_CALL, "run or prepare it first");
  OK(truexec_context_run(context, &input, 1));
  OK(truexec_context_get_output(context, 0, &output));
  REQUIRE(output.bytes == input.bytes && !memcmp(output.data, (float[]){2, 0, 6, 0, 10, 12}, output.bytes));
  output.name = "x";
  OK(truexec_context_run(context, &output, 1));
  OK(truexec_context_get_output(context, 0, &output));
  REQUIRE(((float *)output.data)[5] == 24);

  FAILS(truexec_context_run(NULL, &input, 1), BAD_CALL, "`context` is null");
  FAILS(truexec_context_run(context, NULL, 1), BAD_CALL, "`inputs` is null");
  FAILS(truexec_context_run(context, NULL, 0), BAD_INPUT, "no data was given for the input `x`");
  FAILS(truexec_context_run(context, &input, -1), BAD_CALL, "cannot have");
  FAILS(truexec_context_run(context, (truexec_tensor[]){input, input}, 2), BAD_INPUT, "given twice");
  FAILS(truexec_context_run(context, (truexec_tensor[]){input, {0}}, 2), BAD_CALL, "struct_size");
  FAILS(truexec_context_get_output(context, 0, &output), BAD_CALL, "run or prepare it first");
  FAILS_WITH(struct_size, 8, BAD_CALL, "struct_size");
  FAILS_WITH(name, NULL, BAD_CALL, "name is null");
  FAILS_WITH(name, "z", BAD_INPUT, "no input `z`");
  FAILS_WITH(dtype, 99, BAD_INPUT, "unknown type 99");
  FAILS_WITH(dtype, TRUEXEC_DTYPE_INT32, BAD_INPUT, "must be float32");
  FAILS_WITH(rank, -1, BAD_INPUT, "rank -1");
  FAILS_WITH(shape, NULL, BAD_CALL, "shape is null");
  FAILS_WITH(shape, ((int64_t[]){-3, -2}), BAD_INPUT, "negative");
  FAILS_WITH(shape, ((int64_t[]){INT64_MAX, 4}), BAD_INPUT, "24 bytes");
  FAILS_WITH(shape, ((int64_t[]){2, 3}), BAD_INPUT, "1x2 to 8x2");
  FAILS_WITH(data, NULL, BAD_CALL, "data of `x` is null");
  FAILS_WITH(bytes, 20, BAD_INPUT, "20 bytes");

  struct {
    truexec_tensor tensor;
    size_t added;
  } longer = {input, 0};
  longer.tensor.struct_size = sizeof longer;
  OK(truexec_context_run(context, &longer.tensor, 1));
  longer.added = 1;
  FAILS(truexec_context_run(context, &longer.tensor, 1), BAD_CALL, "later release");

  changed = input, changed.data = NULL;
  OK(truexec_context_prepare(context, &changed, 1));
  OK(truexec_context_get_output(context, 0, &output));
  REQUIRE(output.shape[0] == 3 && output.bytes == input.bytes && !output.data);
  FAILS(truexec_context_enqueue(context, NULL, &input, 1, &output, 1), BAD_INPUT, "`y` has a null address");
  FAILS(truexec_context_enqueue(context, NULL, &input, 1, NULL, 1), BAD_CALL, "`outputs` is null");
  output.data = values + 6;
  if (is_cpu) FAILS(truexec_context_enqueue(context, NULL, &input, 1, &output, 1), BAD_INPUT, "runs on the CPU");
  OK(truexec_context_synchronize(context));
}

int main(int argc, char **argv) {
  REQUIRE(argc == 3);
  const int is_cpu = !strcmp(argv[1], "device=cpu");
  truexec_engine *engine = build_save_and_load(argv[1], argv[2]);
  describe(engine, is_cpu);
  truexec_context *context;
  FAILS(truexec_context_create(NULL, &context), BAD_CALL, "`engine` is null");
  size_t bytes = 0;
  OK(truexec_engine_get_context_bytes(engine, &bytes));
  REQUIRE(bytes >= 8 * 2 * sizeof(float));
  FAILS(truexec_engine_get_context_bytes(engine, NULL), BAD_CALL, "`bytes` is null");
  FAILS(truexec_context_create_in(engine, (void *)256, 1, &context), BAD_INPUT, "a context needs");
  FAILS(truexec_context_create_in(engine, NULL, bytes, &context), BAD_INPUT, "a multiple of 256");
  if (is_cpu) FAILS(truexec_context_create_in(engine, (void *)256, bytes, &context), BAD_INPUT, "CPU");
  OK(truexec_context_create(engine, &context));
  truexec_engine_free(engine);
  run(context, is_cpu);
  truexec_context_free(context);
  truexec_context_free(NULL);
  truexec_engine_free(NULL);
  puts(truexec_version());
}
