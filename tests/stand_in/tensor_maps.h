// TMA's tensor maps, by the rules that cuda.h gives for their arguments.

// What both kinds of map have. The stand-in knows the types that truexec uses, without interleaving.
struct MappedTensor {
  CUtensorMapDataType type;
  cuuint32_t rank;
  void* address;
  const cuuint64_t *sizes, *strides;
  const cuuint32_t* steps;
  cuuint32_t box_width;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
};

static CUresult encode(CUtensorMap* map, const MappedTensor& tensor) {
  REQUIRE(current->gpu.architecture >= 90, NOT_SUPPORTED);
  REQUIRE(uintptr_t(map) % 64 == 0 && uintptr_t(tensor.address) % 16 == 0, INVALID_VALUE);
  REQUIRE(tensor.rank >= 1 && tensor.rank <= 5, INVALID_VALUE);
  REQUIRE(tensor.interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, NOT_SUPPORTED);
  const bool is_tf32 = tensor.type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  REQUIRE(is_tf32 || tensor.type == CU_TENSOR_MAP_DATA_TYPE_UINT8, NOT_SUPPORTED);

  const size_t element_bytes = is_tf32 ? 4 : 1, row_bytes = tensor.box_width * element_bytes;
  REQUIRE(tensor.box_width >= 1 && tensor.box_width <= 256 && row_bytes % 16 == 0, INVALID_VALUE);
  REQUIRE(tensor.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= 16u << tensor.swizzle, INVALID_VALUE);
  size_t extent = tensor.sizes[0] * element_bytes;
  for (cuuint32_t axis = 0; axis < tensor.rank; axis++) {
    REQUIRE(tensor.sizes[axis] >= 1 && tensor.sizes[axis] <= 1ull << 31, INVALID_VALUE);
    REQUIRE(tensor.steps[axis] >= 1 && tensor.steps[axis] <= 8, INVALID_VALUE);
    if (axis == 0) continue;
    REQUIRE(tensor.strides[axis - 1] % 16 == 0 && tensor.strides[axis - 1] < 1ull << 40, INVALID_VALUE);
    extent += (tensor.sizes[axis] - 1) * tensor.strides[axis - 1];
  }
  // A ragged map reaches rows by two axes of one stride, and the kernel keeps their sum beyond the first one's size.
  const bool is_ragged = tensor.rank == 4 && tensor.sizes[3] > 1 && tensor.strides[0] == tensor.strides[2];
  const size_t lead = is_ragged && tensor.sizes[1] > 1 ? tensor.sizes[1] * tensor.strides[0] : 0;
  // A real driver lets this pass, and the kernel then faults or reads a neighbour.
  REQUIRE(extent - lead <= room_at(CUdeviceptr(tensor.address) + lead), ILLEGAL_ADDRESS);
  *map = {};
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  IN_CONTEXT;
  for (cuuint32_t axis = 0; axis < rank; axis++) REQUIRE(box[axis] >= 1 && box[axis] <= 256, INVALID_VALUE);
  log_call("tiled rank=%u\n", rank);
  return encode(map, {type, rank, address, sizes, strides, steps, box[0], interleave, swizzle});
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* sizes, const cuuint64_t* strides, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  IN_CONTEXT;
  REQUIRE(rank >= 3 && rank <= 5 && pixels >= 1 && pixels <= 1024, INVALID_VALUE);
  // The spatial axes share 16 bits for each corner.
  const int limit = 1 << (16 / (rank - 2) - 1);
  for (cuuint32_t axis = 0; axis < rank - 2; axis++) {
    for (const int corner : {lower[axis], upper[axis]}) REQUIRE(corner >= -limit && corner < limit, INVALID_VALUE);
    REQUIRE(int64_t(sizes[axis + 1]) + upper[axis] > lower[axis], INVALID_VALUE);
  }
  log_call("im2col rank=%u\n", rank);
  return encode(map, {type, rank, address, sizes, strides, steps, channels, interleave, swizzle});
}
