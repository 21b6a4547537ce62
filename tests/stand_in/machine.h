// The GPUs that the stand-in has, and how it refuses and logs calls. DRIVER is its CUDA release, as in 12030.

#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// A real driver gives only the status. This one also prints the rule that was broken.
#define REQUIRE(rule, status) \
  if (!(rule)) return fprintf(stderr, "stand-in: %s needs %s\n", __func__, #rule), CUDA_ERROR_##status

#define TRY(call) \
  if (const CUresult status = (call)) return status

constexpr int KIB = 1024;

struct Gpu {
  int architecture, sms, shared_bytes_per_cta, threads_per_sm;
  bool is_integrated;

  // From Ampere on, the driver keeps some of the SM's shared memory for each CTA.
  int reserved_shared_bytes() const { return architecture >= 80 ? KIB : 0; }
};

constexpr Gpu KNOWN[] = {
    {75, 40, 64 * KIB, 1024, false},     // T4
    {80, 108, 163 * KIB, 2048, false},   // A100
    {86, 72, 99 * KIB, 1536, false},     // A10
    {87, 16, 163 * KIB, 1536, true},     // Jetson AGX Orin
    {89, 58, 99 * KIB, 1536, false},     // L4
    {90, 132, 227 * KIB, 2048, false},   // H100
    {100, 148, 227 * KIB, 2048, false},  // B200
    {103, 148, 227 * KIB, 2048, false},  // B300
    {110, 20, 227 * KIB, 1536, true},    // Jetson Thor
    {120, 170, 99 * KIB, 1536, false},   // RTX 5090
    {121, 48, 99 * KIB, 1536, true},     // DGX Spark
};

static Gpu gpu_of(int architecture) {
  for (const Gpu& gpu : KNOWN) {
    if (gpu.architecture == architecture) return gpu;
  }
  return {architecture, 64, 64 * KIB, 1024, false};
}

// STAND_IN_GPUS lists their architectures, as in "90,80".
static const std::vector<Gpu> GPUS = [] {
  std::vector<Gpu> gpus;
  for (char* text = getenv("STAND_IN_GPUS"); text && *text; text += *text == ',') {
    gpus.push_back(gpu_of(strtol(text, &text, 10)));
  }
  return gpus;
}();

// Appends a line to the file that STAND_IN_LOG names.
template <class... Values> void log_call(const char* format, Values... values) {
  static FILE* const file = getenv("STAND_IN_LOG") ? fopen(getenv("STAND_IN_LOG"), "a") : nullptr;
  if (file) fprintf(file, format, values...), fflush(file);
}
