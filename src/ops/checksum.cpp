#include "ops/checksum.h"

#include "contracts/checksum.h"
#include "ops/copy.h"
#include "runtime/error.h"

namespace octavo {
namespace {

int64_t count_bytes(const Tensor& tensor) { return count_elements({tensor.elements(), size_of(tensor.dtype)}); }

}  // namespace

Tensor checksum(Builder& builder, const std::vector<Tensor>& tensors) {
  Tensor sum = builder.zeros(DType::kInt64, {1});
  uint64_t place = 1;
  for (size_t start = 0; start < tensors.size(); start += ChecksumArgs::kMostParts) {
    Kernel<ChecksumArgs> kernel;
    kernel->count = static_cast<int>(lesser<size_t>(tensors.size() - start, ChecksumArgs::kMostParts));
    kernel.write(kernel->sum, sum);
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
  return sum;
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
