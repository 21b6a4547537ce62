// A stand-in for the CUDA driver. It checks each call as a driver would, and runs no kernel.
//
// The signatures, layouts and versioned names are those of NVIDIA's cuda.h. Each part builds on those above it.

#include "machine.h"
#include "image.h"
#include "context.h"
#include "streams.h"
#include "memory.h"
#include "kernels.h"
#include "graphs.h"
#include "tensor_maps.h"
