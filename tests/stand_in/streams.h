// Streams and events. All work is done at once, when it is enqueued.

struct CUstream_st {};

struct CUevent_st {
  bool is_recorded;
  double at_ms;
};

static bool is_our_stream(CUstream stream) { return !stream || is_ours(stream); }

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  IN_CONTEXT;
  return create(stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(stream), INVALID_HANDLE);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(stream) && is_ours(event), INVALID_HANDLE);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return create(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_our_stream(stream) && is_ours(event), INVALID_HANDLE);
  return give(event, CUevent_st{true, current->clock_ms});
}

CUresult cuEventSynchronize(CUevent event) { return cuStreamWaitEvent(nullptr, event, 0); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) {
  IN_CONTEXT;
  REQUIRE(is_ours(start) && is_ours(end) && start->is_recorded && end->is_recorded, INVALID_HANDLE);
  return give(ms, end->at_ms - start->at_ms);
}

#if DRIVER >= 12080
CUresult cuEventElapsedTime_v2(float* ms, CUevent start, CUevent end) {
  return cuEventElapsedTime(ms, start, end);
}
#endif
