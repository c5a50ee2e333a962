#include "ops/checksum.h"

#include <span>

#include "contracts/checksum.h"
#include "ops/copy.h"

namespace octavo {
namespace {

int64_t count_bytes(const Tensor& tensor) { return count_elements({tensor.elements(), size_of(tensor.dtype)}); }

// Records as few kernels as hold the items. body(kernel, its items) fills each in.
template <class Args, class Item, class Body>
void record_parts(Builder& builder, const char* name, const std::vector<Item>& items, const Body& body) {
  for (size_t start = 0; start < items.size(); start += Args::kMostParts) {
    Kernel<Args> kernel;
    kernel->count = static_cast<int>(lesser<size_t>(items.size() - start, Args::kMostParts));
    body(kernel, std::span(items).subspan(start, kernel->count));
    kernel.record(builder, name);
  }
}

}  // namespace

Tensor checksum(Builder& builder, const std::vector<Tensor>& tensors) {
  Tensor sum = builder.zeros(DType::kInt64, {1});
  uint64_t place = 1;
  record_parts<ChecksumArgs>(builder, "checksum", tensors, [&](auto& kernel, std::span<const Tensor> some) {
    kernel.write(kernel->sum, sum);
    for (auto* part = kernel->parts; const Tensor& tensor : some) {
      const bool transposed = tensor.rank() == 2 && tensor.swap_axes(0, 1).is_dense();
      part->size = count_bytes(tensor);
      part->first_place = std::exchange(place, place + ceil_div(part->size, 8));
      kernel.read((part++)->bytes, dense(builder, transposed ? tensor.swap_axes(0, 1) : tensor, tensor.dtype));
    }
  });
  return sum;
}

void gated_copy(Builder& builder, const GateSite& gate, const std::vector<std::pair<Tensor, Tensor>>& pairs) {
  record_parts<GatedCopyArgs>(builder, "store", pairs, [&](auto& kernel, auto some) {
    gate.bind(kernel);
    for (auto* part = kernel->parts; const auto& [from, to] : some) {
      part->size = count_bytes(from);
      kernel.read(part->from, from);
      kernel.write((part++)->to, to);
    }
  });
}

}  // namespace octavo
