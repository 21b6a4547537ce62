// Runs an engine on the application's own CUDA stream and device memory, and prints the median latency.
//
//     cc -O2 on_stream.c -o on_stream $(pkg-config --cflags --libs truexec) -I/usr/local/cuda/include -lcuda
//     ./on_stream ENGINE

#define _POSIX_C_SOURCE 200809L

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <truexec.h>

enum { MAX_RUNS = 100000 };

static void check(truexec_error *error) {
  if (!error) return;
  fprintf(stderr, "%s\n", truexec_error_get_message(error));
  truexec_error_free(error);
  exit(1);
}

static void check_cuda(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA failed with %d\n", status);
  exit(1);
}

static size_t element_bytes(int32_t dtype) {
  switch (dtype) {
    case TRUEXEC_DTYPE_INT64: case TRUEXEC_DTYPE_UINT64: case TRUEXEC_DTYPE_FLOAT64: return 8;
    case TRUEXEC_DTYPE_INT32: case TRUEXEC_DTYPE_UINT32: case TRUEXEC_DTYPE_FLOAT32: return 4;
    case TRUEXEC_DTYPE_INT16: case TRUEXEC_DTYPE_UINT16: case TRUEXEC_DTYPE_FLOAT16: return 2;
    case TRUEXEC_DTYPE_BFLOAT16: return 2;
    default: return 1;
  }
}

static void give_zeros(truexec_tensor *tensor, CUstream stream) {
  CUdeviceptr address;
  check_cuda(cuMemAlloc(&address, tensor->bytes));
  check_cuda(cuMemsetD8Async(address, 0, tensor->bytes, stream));
  tensor->data = (void *)address;
}

static double now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
  if (argc != 2) return fputs("give an engine, which `truexec build` makes\n", stderr), 2;
  const char *options[] = {"device=cuda"};
  truexec_engine *engine;
  truexec_context *context;
  truexec_description about = {.struct_size = sizeof about};
  check(truexec_engine_load(argv[1], options, 1, &engine));
  check(truexec_engine_describe(engine, &about));
  check(truexec_context_create(engine, &context));

  // The CUDA runtime's streams and memory will do too, since all share the GPU's primary context.
  CUdevice gpu;
  CUcontext primary;
  CUstream stream;
  check_cuda(cuDeviceGet(&gpu, about.gpu));
  check_cuda(cuDevicePrimaryCtxRetain(&primary, gpu));
  check_cuda(cuCtxPushCurrent(primary));
  check_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  size_t count = about.input_count + about.output_count;
  truexec_tensor *inputs = calloc(count, sizeof *inputs), *outputs = inputs + about.input_count;
  for (size_t i = 0; i < about.input_count; i++) {
    truexec_port port = {.struct_size = sizeof port};
    check(truexec_engine_get_input(engine, i, &port));
    size_t bytes = element_bytes(port.dtype);
    for (int axis = 0; axis < port.rank; axis++) bytes *= port.opt_shape[axis];
    inputs[i] = (truexec_tensor){.struct_size = sizeof *inputs, .name = port.name, .dtype = port.dtype,
                                 .rank = port.rank, .shape = port.opt_shape, .bytes = bytes};
    give_zeros(&inputs[i], stream);
  }
  check(truexec_context_prepare(context, inputs, about.input_count));
  for (size_t i = 0; i < about.output_count; i++) {
    outputs[i].struct_size = sizeof *outputs;
    check(truexec_context_get_output(context, i, &outputs[i]));
    give_zeros(&outputs[i], stream);
  }

  static double latencies[MAX_RUNS];
  size_t runs = 0;
  for (double end = now_ms() + 2000; runs < MAX_RUNS && now_ms() < end; runs++) {
    double submitted = now_ms();
    check(truexec_context_enqueue(context, stream, inputs, about.input_count, outputs, about.output_count));
    check(truexec_context_synchronize(context));
    latencies[runs] = now_ms() - submitted;
  }
  qsort(latencies, runs, sizeof *latencies, ascending);
  printf("%.4f ms\n", latencies[runs / 2]);

  for (size_t i = 0; i < count; i++) check_cuda(cuMemFree((CUdeviceptr)inputs[i].data));
  free(inputs);
  truexec_context_free(context);
  truexec_engine_free(engine);
  check_cuda(cuStreamDestroy(stream));
  check_cuda(cuDevicePrimaryCtxRelease(gpu));
}
