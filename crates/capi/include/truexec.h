// The C API of truexec. `cargo xtask header` generates it from crates/capi/src.
//
// Errors    A function that can fail returns NULL, or an error that the caller frees. A null pointer or a
//           wrong size is an error, and no failure ends the process.
// Structs   Set `struct_size` to the struct's `sizeof`, and all else that you do not fill in to zero. Later
//           releases add fields at the end, and still take the shorter struct.
// Threads   An engine may be used by all threads at once. A context serves one call at a time.
// Strings   are UTF-8, and end with a zero. Paths may be any bytes.

#ifndef TRUEXEC_H
#define TRUEXEC_H

#include <stddef.h>
#include <stdint.h>

// What went wrong, as far as a caller can act on it. Later releases may add kinds.
typedef enum truexec_error_kind {
  // There is no error.
  TRUEXEC_ERROR_KIND_NONE = 0,
  // None of the others.
  TRUEXEC_ERROR_KIND_OTHER = 1,
  // An option is malformed, is missing, or does not fit the model.
  TRUEXEC_ERROR_KIND_BAD_OPTION = 2,
  // A tensor has the wrong name, type, shape, size or values. The context is still good.
  TRUEXEC_ERROR_KIND_BAD_INPUT = 3,
  // A model's or an engine's file is damaged or of another format, or was rewritten in use.
  TRUEXEC_ERROR_KIND_BAD_MODEL = 4,
  // The model has operators, types or shapes that cannot be built.
  TRUEXEC_ERROR_KIND_UNSUPPORTED_MODEL = 5,
  // The device's memory, the host's, or the limit that was set is too small.
  TRUEXEC_ERROR_KIND_OUT_OF_MEMORY = 6,
  // There is no such GPU, or its driver or NVRTC is missing or too old.
  TRUEXEC_ERROR_KIND_DEVICE_UNAVAILABLE = 7,
  // The GPU failed in use. The process must be restarted.
  TRUEXEC_ERROR_KIND_DEVICE_LOST = 8,
  // A file could not be read or written.
  TRUEXEC_ERROR_KIND_IO = 9,
  // A pointer is null, an index or a `struct_size` is wrong, or calls came in the wrong order.
  TRUEXEC_ERROR_KIND_BAD_CALL = 10,
  // A size that the data decides has outgrown the caller's memory. Prepare again, for larger outputs.
  TRUEXEC_ERROR_KIND_CAPACITY_EXCEEDED = 11,
} truexec_error_kind;

// The type of a tensor's elements. The numbers are ONNX's.
typedef enum truexec_dtype {
  TRUEXEC_DTYPE_UNKNOWN = 0,
  TRUEXEC_DTYPE_FLOAT32 = 1,
  TRUEXEC_DTYPE_UINT8 = 2,
  TRUEXEC_DTYPE_INT8 = 3,
  TRUEXEC_DTYPE_UINT16 = 4,
  TRUEXEC_DTYPE_INT16 = 5,
  TRUEXEC_DTYPE_INT32 = 6,
  TRUEXEC_DTYPE_INT64 = 7,
  TRUEXEC_DTYPE_BOOL = 9,
  TRUEXEC_DTYPE_FLOAT16 = 10,
  TRUEXEC_DTYPE_FLOAT64 = 11,
  TRUEXEC_DTYPE_UINT32 = 12,
  TRUEXEC_DTYPE_UINT64 = 13,
  TRUEXEC_DTYPE_BFLOAT16 = 16,
  TRUEXEC_DTYPE_FLOAT8_E4M3FN = 17,
  TRUEXEC_DTYPE_FLOAT8_E5M2 = 19,
} truexec_dtype;

// The memory of one inference at a time.
typedef struct truexec_context truexec_context;

// A model compiled for a device.
typedef struct truexec_engine truexec_engine;

// Why a call failed.
typedef struct truexec_error truexec_error;

// A dense, row-major tensor.
typedef struct truexec_tensor {
  // `sizeof(truexec_tensor)`.
  size_t struct_size;
  // The model's name for it.
  const char *name;
  // A `truexec_dtype`.
  int32_t dtype;
  // The number of its axes.
  int32_t rank;
  // The size of each axis.
  const int64_t *shape;
  // Its elements: on the GPU for `truexec_context_enqueue`, and otherwise on the host.
  void *data;
  // The size of `data`, which must be what the type and the shape take.
  size_t bytes;
} truexec_tensor;

// What an engine is. Its strings live as long as the engine.
typedef struct truexec_description {
  // `sizeof(truexec_description)`.
  size_t struct_size;
  // The number of its inputs.
  size_t input_count;
  // The number of its outputs.
  size_t output_count;
  // The CUDA ordinal of its GPU, or -1 on the CPU.
  int32_t gpu;
  // Its device in words, such as `cuda:0 (NVIDIA H200)`.
  const char *device;
  // What the user should be told, a line each, such as why the CPU was taken. It may be empty.
  const char *notes;
} truexec_description;

// An input or an output of an engine. Its name and its shapes live as long as the engine.
typedef struct truexec_port {
  // `sizeof(truexec_port)`.
  size_t struct_size;
  // The model's name for it.
  const char *name;
  // A `truexec_dtype`. With a CPU segment or a bound input, an output's is the one that the model declares, if any.
  int32_t dtype;
  // The number of its axes, or -1 for an output where only a run can tell.
  int32_t rank;
  // The size of each axis, with -1 where it varies.
  const int64_t *shape;
  // The least sizes that an input may have. NULL for an output, like the next two.
  const int64_t *min_shape;
  // The sizes that the engine was built for.
  const int64_t *opt_shape;
  // The greatest sizes.
  const int64_t *max_shape;
} truexec_port;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's release, such as `0.1.0`.
const char *truexec_version(void);

// Makes a context, which shares the weights of `engine`.
struct truexec_error *truexec_context_create(const struct truexec_engine *engine,
                                             struct truexec_context **context);

// Gives the bytes of GPU memory that `truexec_context_create_in` needs, for any shapes of the range.
struct truexec_error *truexec_engine_get_context_bytes(const struct truexec_engine *engine, size_t *bytes);

// Makes a context in the caller's `memory` on the engine's GPU, which is aligned to 256 bytes and outlives it.
//
// Nothing in that memory outlasts an inference, so contexts that never run at once may share it.
struct truexec_error *truexec_context_create_in(const struct truexec_engine *engine,
                                                void *memory,
                                                size_t bytes,
                                                struct truexec_context **context);

// Makes a context that feeds outputs back to inputs on the device. `truexec_context_run` neither takes nor gives those.
//
// `pairs` is `INPUT=OUTPUT,...`, or NULL to find them by the graph's structure and names. A cache has room for
// `capacity` positions, or for 2048 if that is 0.
struct truexec_error *truexec_context_create_stateful(const struct truexec_engine *engine,
                                                      const char *pairs,
                                                      size_t capacity,
                                                      struct truexec_context **context);

// Empties a stateful context's caches and zeroes its other states, as before its first run.
struct truexec_error *truexec_context_reset(struct truexec_context *context);

// Runs one inference on host tensors, in any order. `truexec_context_get_output` then gives the outputs.
struct truexec_error *truexec_context_run(struct truexec_context *context,
                                          const struct truexec_tensor *inputs,
                                          size_t input_count);

// Makes the context ready for inputs of these shapes, whose `data` may be NULL.
//
// `truexec_context_get_output` then gives the outputs that `truexec_context_enqueue` needs memory for.
struct truexec_error *truexec_context_prepare(struct truexec_context *context,
                                              const struct truexec_tensor *inputs,
                                              size_t input_count);

// Fills in `tensor` for the output at `index`, in the model's order.
//
// What it points to is the context's, until the next run or preparation. After a preparation `data` is NULL.
struct truexec_error *truexec_context_get_output(struct truexec_context *context,
                                                 size_t index,
                                                 struct truexec_tensor *tensor);

// Queues one inference on `stream`, a `cudaStream_t` or `CUstream`, and returns at once.
//
// The stream and the tensors' data must be of the engine's GPU, and stay valid until the inference is done.
// No output may overlap another tensor. At a prepared shape, addresses that are multiples of 16 are worked on in
// place from their second use on. At other shapes of a range, the tensors are copied within the GPU.
// With a CPU segment they are copied to the host and back, and the call waits for the inference.
struct truexec_error *truexec_context_enqueue(struct truexec_context *context,
                                              void *stream,
                                              const struct truexec_tensor *inputs,
                                              size_t input_count,
                                              const struct truexec_tensor *outputs,
                                              size_t output_count);

// Waits for all that `truexec_context_enqueue` queued, and fails if an index was out of range.
//
// A size that the data decides and nothing bounds may outgrow its memory. The error is then
// `TRUEXEC_ERROR_KIND_CAPACITY_EXCEEDED`: prepare again for the larger bounds, and queue the inference once more.
struct truexec_error *truexec_context_synchronize(struct truexec_context *context);

// Like `truexec_context_synchronize`, for a model whose data decides the sizes of its outputs.
//
// A preparation gives the bounds of such outputs, which `truexec_context_enqueue` takes. From this call until the next
// that runs, prepares, enqueues or reads shapes, `truexec_context_get_output` gives their sizes in the last inference.
// Each lies dense at the start of its memory.
struct truexec_error *truexec_context_read_output_shapes(struct truexec_context *context);

// Waits for what it has queued, and frees `context`, which may be NULL.
void truexec_context_free(struct truexec_context *context);

// Builds the ONNX file at `path`, as `truexec build` does.
//
// Each option is `NAME=VALUE`, with a name of that command's: `device=cuda:1`, `precision=fp16`,
// `max_shapes=x:8x384`.
struct truexec_error *truexec_engine_build(const char *path,
                                           const char *const *options,
                                           size_t option_count,
                                           struct truexec_engine **engine);

// Loads the engine's file at `path`. The only option is `device`.
struct truexec_error *truexec_engine_load(const char *path,
                                          const char *const *options,
                                          size_t option_count,
                                          struct truexec_engine **engine);

// Writes the engine's file, or leaves what was at `path`.
struct truexec_error *truexec_engine_save(const struct truexec_engine *engine, const char *path);

// Fills in `description`.
struct truexec_error *truexec_engine_describe(const struct truexec_engine *engine,
                                              struct truexec_description *description);

// Fills in `port` for the input at `index`, in the model's order.
struct truexec_error *truexec_engine_get_input(const struct truexec_engine *engine,
                                               size_t index,
                                               struct truexec_port *port);

// Fills in `port` for the output at `index`, in the model's order.
struct truexec_error *truexec_engine_get_output(const struct truexec_engine *engine,
                                                size_t index,
                                                struct truexec_port *port);

// Frees `engine`, which may be NULL. Its contexts stay good.
void truexec_engine_free(struct truexec_engine *engine);

// The kind of `error`, which may be NULL.
enum truexec_error_kind truexec_error_get_kind(const struct truexec_error *error);

// The cause and the remedy, until `error` is freed. It is empty for NULL.
const char *truexec_error_get_message(const struct truexec_error *error);

// Frees `error`, which may be NULL.
void truexec_error_free(struct truexec_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TRUEXEC_H */
