// Builds a model that has one FP32 input, and runs it on host tensors from several threads.
//
//     c++ -std=c++17 threads.cpp -o threads -pthread $(pkg-config --cflags --libs truexec)
//     ./threads resnet50.onnx precision=fp16

#include <truexec.h>

#include <future>
#include <iostream>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

static void check(truexec_error* error) {
  const Owned<truexec_error> owned(error, truexec_error_free);
  if (error) throw std::runtime_error(truexec_error_get_message(error));
}

template <typename T>
static T blank() {
  T value{};
  value.struct_size = sizeof value;
  return value;
}

// The sum of the first output, for an input that is `value` throughout.
static double infer(const truexec_engine* engine, float value) {
  truexec_context* context;
  check(truexec_context_create(engine, &context));
  const Owned<truexec_context> owned(context, truexec_context_free);

  auto port = blank<truexec_port>();
  check(truexec_engine_get_input(engine, 0, &port));
  std::vector<float> data(std::accumulate(port.opt_shape, port.opt_shape + port.rank, 1L, std::multiplies()), value);
  auto input = blank<truexec_tensor>(), output = blank<truexec_tensor>();
  input.name = port.name;
  input.dtype = TRUEXEC_DTYPE_FLOAT32;
  input.rank = port.rank;
  input.shape = port.opt_shape;
  input.data = data.data();
  input.bytes = data.size() * sizeof(float);
  check(truexec_context_run(context, &input, 1));

  check(truexec_context_get_output(context, 0, &output));
  if (output.dtype != TRUEXEC_DTYPE_FLOAT32) throw std::runtime_error("the first output is not FP32");
  const auto* results = static_cast<const float*>(output.data);
  return std::accumulate(results, results + output.bytes / sizeof(float), 0.0);
}

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("give an ONNX file, and any options as NAME=VALUE");
  truexec_engine* engine;
  check(truexec_engine_build(argv[1], argv + 2, argc - 2, &engine));
  const Owned<truexec_engine> owned(engine, truexec_engine_free);
  auto about = blank<truexec_description>();
  check(truexec_engine_describe(engine, &about));
  std::cerr << about.notes << "running on " << about.device << '\n';

  std::vector<std::future<double>> sums;
  for (float value : {1, 2, 3, 4}) sums.push_back(std::async(std::launch::async, infer, engine, value));
  for (auto& sum : sums) std::cout << sum.get() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
