#include "ops/checksum.h"

#include <algorithm>

#include "contracts/checksum.h"
#include "ops/copy.h"
#include "runtime/error.h"

namespace octavo {
namespace {

int64_t count_bytes(const Tensor& tensor) { return count_elements({tensor.elements(), size_of(tensor.dtype)}); }

}  // namespace

Checksum checksum(Builder& builder, const std::vector<Tensor>& tensors) {
  const DType dtype = tensors.at(0).dtype;
  const bool alike = std::ranges::all_of(tensors, [&](const Tensor& tensor) { return tensor.dtype == dtype; });
  Checksum result{builder.zeros(DType::kInt64, {1}), alike ? builder.zeros(DType::kFloat32, {1}) : Tensor{}};
  uint64_t place = ChecksumArgs::kFirstPlace;
  for (size_t start = 0; start < tensors.size(); start += ChecksumArgs::kMostParts) {
    Kernel<ChecksumArgs> kernel;
    kernel->count = static_cast<int>(lesser<size_t>(tensors.size() - start, ChecksumArgs::kMostParts));
    kernel->dtype = dtype;
    kernel.write(kernel->sum, result.sum);
    kernel.offer(kernel->amax, result.amax);
    for (int number = 0; number < kernel->count; ++number) {
      const Tensor& tensor = tensors[start + number];
      const bool transposed = tensor.rank() == 2 && tensor.swap_axes(0, 1).is_dense();
      ChecksumArgs::Part& part = kernel->parts[number];
      part.size = count_bytes(tensor);
      part.first_place = std::exchange(place, place + ceil_div(part.size, 8));
      kernel.read(part.bytes, dense(builder, transposed ? tensor.swap_axes(0, 1) : tensor, tensor.dtype));
    }
    kernel.record(builder, "checksum");
  }
  return result;
}

void gated_copy(Builder& builder, const GateSite& gate, const std::vector<std::pair<Tensor, Tensor>>& pairs) {
  if (pairs.size() > GatedCopyArgs::kMostParts) fail(OCTAVO_FAILED, "a gated copy has too many parts");
  Kernel<GatedCopyArgs> kernel;
  gate.bind(kernel);
  for (const auto& [from, to] : pairs) {
    GatedCopyArgs::Part& part = kernel->parts[kernel->count++];
    part.size = count_bytes(from);
    kernel.read(part.from, from);
    kernel.write(part.to, to);
  }
  kernel.write(kernel->checksum, gate.earlier);
  kernel.update(kernel->finished, builder.zeros(DType::kInt32, {1}));
  kernel.record(builder, "store");
}

}  // namespace octavo
