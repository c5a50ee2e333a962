// The host's side of Hopper's kernels: TMA's tensor maps, and launches of persistent clusters.
#pragma once

#include <cuda.h>

#include <span>

#include "formats/dtype.h"
#include "runtime/device.h"

namespace octavo::sm90 {

// Row-major matrices. The address and the strides, which count values, must be multiples of 16 bytes.
struct Matrices {
  const void* data;
  DType dtype;
  int64_t rows, columns, row_stride;
  int64_t count = 1, matrix_stride = 0;
};

// A map with coordinates (column, row, matrix), whose box is `box_rows` rows of 128 swizzled bytes. Loads from outside
// the matrices give zeros, and stores there are dropped.
CUtensorMap make_tensor_map(const Matrices& matrices, int box_rows);

// The same for up to five axes, from the innermost, whose stride is 1. The box lies along the first two.
struct Axis {
  int64_t size, stride;
};
CUtensorMap make_tensor_map(const void* data, DType dtype, std::span<const Axis> axes, int box_rows);

// Of the current device.
int64_t l2_cache_bytes();

// Launches as many of `clusters` as the device holds at once.
void launch_clusters(Cuda cuda, const void* kernel, Argument argument, int64_t clusters, int cluster_blocks,
                     int threads, int shared_bytes);

}  // namespace octavo::sm90
