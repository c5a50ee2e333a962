#include "cuda/sm90/arch/tensor_map.h"

#include <array>

#include "cuda/common/shared_memory.h"
#include "formats/portable.h"
#include "runtime/driver.h"

namespace octavo::sm90 {

CUtensorMap make_tensor_map(const void* data, DType dtype, std::span<const Axis> axes, int box_rows) {
  static auto* const encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto size = static_cast<uint64_t>(size_of(dtype));
  std::array<uint64_t, 5> sizes{}, strides{};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    sizes.at(axis) = axes[axis].size;
    strides.at(axis) = axes[axis].stride * size;
  }
  const std::array<uint32_t, 5> box{static_cast<uint32_t>(128 / size), static_cast<uint32_t>(box_rows), 1, 1, 1};
  const std::array<uint32_t, 5> steps{1, 1, 1, 1, 1};
  const auto wide = size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status =
      encode(&map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : wide, axes.size(), const_cast<void*>(data), sizes.data(),
             &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(OCTAVO_FAILED, "cuTensorMapEncodeTiled gave error ", static_cast<int>(status), " for ", axes[1].size, " x ",
         axes[0].size, " values with stride ", axes[1].stride);
  }
  return map;
}

CUtensorMap make_tensor_map(const Matrices& matrices, int box_rows) {
  const auto matrix_stride = matrices.count > 1 ? matrices.matrix_stride : matrices.row_stride;
  const std::array axes{Axis{matrices.columns, 1}, Axis{matrices.rows, matrices.row_stride},
                        Axis{matrices.count, matrix_stride}};
  return make_tensor_map(matrices.data, matrices.dtype, axes, box_rows);
}

int64_t l2_cache_bytes() {
  int device = 0, bytes = 0;
  check_cuda(cudaGetDevice(&device), "gemm");
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrL2CacheSize, device), "gemm");
  return bytes;
}

void launch_clusters(Cuda cuda, const void* kernel, Argument argument, int64_t clusters, int cluster_blocks,
                     int threads, int shared_bytes) {
  if (clusters == 0) return;
  allow_shared_bytes("gemm", kernel, shared_bytes);
  const int64_t blocks = lesser<int64_t>(clusters, greater(cuda.multiprocessors / cluster_blocks, 1)) * cluster_blocks;
  const KernelLaunch launch{.name = "gemm",
                            .function = kernel,
                            .grid = {static_cast<unsigned>(blocks), 1, 1},
                            .block = {static_cast<unsigned>(threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(shared_bytes),
                            .cluster_blocks = static_cast<unsigned>(cluster_blocks)};
  cuda.stream.launch(launch, {&argument, 1});
}

}  // namespace octavo::sm90
