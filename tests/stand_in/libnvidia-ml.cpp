// A stand-in for NVML, with one GPU. It lists processes, and gives no clocks.
//
// STAND_IN_NEIGHBOUR adds a process: `gpu` on the whole GPU, `instance` in the caller's MIG instance, and
// `other-instance` in another one.

#include <unistd.h>

#include <cstdlib>
#include <string_view>

enum Status { SUCCESS = 0, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum Device : size_t { WHOLE_GPU = 1, OWN_INSTANCE };

struct Process {
  unsigned pid;
  unsigned long long memory_bytes;
  unsigned gpu_instance, compute_instance;
};

static const std::string_view NEIGHBOUR = getenv("STAND_IN_NEIGHBOUR") ?: "";
static const bool IS_MIG = NEIGHBOUR.ends_with("instance");

extern "C" {

Status nvmlInit_v2() { return SUCCESS; }
Status nvmlShutdown() { return SUCCESS; }
Status nvmlDeviceGetIndex(Device, unsigned* index) { return *index = 0, SUCCESS; }
Status nvmlDeviceGetHandleByIndex_v2(unsigned, Device* device) { return *device = WHOLE_GPU, SUCCESS; }
Status nvmlDeviceGetHandleByPciBusId_v2(const char*, Device* device) { return *device = WHOLE_GPU, SUCCESS; }
Status nvmlDeviceGetMigMode(Device, unsigned* mode, unsigned* pending) { return *mode = *pending = IS_MIG, SUCCESS; }

Status nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  *device = OWN_INSTANCE;
  return IS_MIG && uuid == std::string_view("MIG-00112233-4455-6677-8899-aabbccddeeff") ? SUCCESS : NOT_FOUND;
}

// The whole GPU lists the processes of all its instances.
Status nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count, Process* processes) {
  const bool is_elsewhere = NEIGHBOUR == "other-instance";
  const bool is_listed = !NEIGHBOUR.empty() && !(is_elsewhere && device == OWN_INSTANCE);
  const unsigned room = *count, own = IS_MIG ? 0 : ~0u;
  *count = 1 + is_listed;
  if (room < *count) return INSUFFICIENT_SIZE;
  processes[0] = {unsigned(getpid()), 0, own, own};
  if (is_listed) processes[1] = {unsigned(getppid()), 0, own + is_elsewhere, own};
  return SUCCESS;
}
}
