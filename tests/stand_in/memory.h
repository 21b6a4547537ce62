// Device memory, which is the host's and starts as zeros. Copies are checked against their allocations.

#include <sys/mman.h>

#include <map>

constexpr size_t MEMORY_BYTES = 16ull << 30;
constexpr double BYTES_PER_MS = 1e9;

static std::map<CUdeviceptr, size_t> allocations;
static size_t allocated_bytes;

// The bytes from `address` to the end of its allocation, or zero in pageable memory.
static size_t room_at(CUdeviceptr address) {
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return 0;
  const auto [start, bytes] = *std::prev(next);
  return address < start + bytes ? start + bytes - address : 0;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, MEMORY_BYTES); }

// An integrated GPU counts the page cache as taken, and on a board that has run for a while that is all there is.
CUresult cuMemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT;
  *total = MEMORY_BYTES;
  return give(free, current->gpu.is_integrated ? 4 * KIB : MEMORY_BYTES - allocated_bytes);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(bytes > 0, INVALID_VALUE);
  REQUIRE(bytes <= MEMORY_BYTES - allocated_bytes, OUT_OF_MEMORY);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
  allocated_bytes += allocations[CUdeviceptr(start)] = bytes;
  return give(address, CUdeviceptr(start));
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  REQUIRE(allocations.contains(address), INVALID_VALUE);
  const size_t bytes = allocations.extract(address).mapped();
  munmap((void*)address, bytes), allocated_bytes -= bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) { return cuMemAlloc((CUdeviceptr*)start, bytes); }
CUresult cuMemFreeHost(void* start) { return cuMemFree(CUdeviceptr(start)); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(stream), INVALID_HANDLE);
  for (const size_t room : {room_at(to), room_at(from)}) REQUIRE(room == 0 || bytes <= room, INVALID_VALUE);
  log_call("copy bytes=%zu\n", bytes);
  memmove((void*)to, (void*)from, bytes), current->clock_ms += bytes / BYTES_PER_MS;
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(stream), INVALID_HANDLE);
  REQUIRE(bytes <= room_at(to), INVALID_VALUE);
  memset((void*)to, byte, bytes), current->clock_ms += bytes / BYTES_PER_MS;
  return CUDA_SUCCESS;
}
