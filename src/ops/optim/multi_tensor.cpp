#include "ops/optim/multi_tensor.h"

#include <algorithm>
#include <map>

namespace octavo {
namespace {

constexpr int64_t kPartElements = 16384, kMostParts = 2048;

void record_update(Builder& builder, const std::string& name, Kernel<UpdateArgs> kernel, const PartTypes& dtypes,
                   std::span<const UpdateTensors* const> tensors) {
  std::ranges::copy(dtypes, kernel->dtypes);
  for (const UpdateTensors* one : tensors) one->add_to(kernel);
  kernel.record(builder, name);
}

}  // namespace

Tensor row_norms(Builder& builder, const std::vector<Tensor>& matrices) {
  int64_t total = 0;
  for (const Tensor& matrix : matrices) total = count_elements({total + matrix.shape[0]});
  Tensor norms = builder.temporary(DType::kFloat32, {total});
  int64_t done = 0;
  for (auto matrix = matrices.begin(); matrix != matrices.end();) {
    Kernel<RowNormsArgs> kernel;
    RowNormsArgs& args = *kernel;
    for (; matrix != matrices.end() && args.count < RowNormsArgs::kEntries; ++matrix) {
      RowNormsArgs::Entry& entry = args.entries[args.count++];
      const int64_t parts = std::clamp<int64_t>(matrix->columns() / kPartElements, 1, kMostParts);
      entry = {nullptr, matrix->columns(), args.rows, args.parts, static_cast<int>(parts), matrix->dtype};
      kernel.read(entry.data, *matrix);
      args.rows += matrix->shape[0];
      args.parts += matrix->shape[0] * parts;
    }
    kernel.update(args.sums, builder.temporary(DType::kInt64, {args.parts}));
    kernel.write(args.norms, norms.slice(0, done, args.rows));
    kernel.record(builder, "norms");
    done += args.rows;
  }
  return norms;
}

PartTypes UpdateTensors::dtypes() const {
  PartTypes found{};
  std::ranges::transform(parts, found.begin(),
                         [](const Tensor& part) { return part.dtype == DType::kUInt8 ? DType::kE4M3 : part.dtype; });
  return found;
}

void update(Builder& builder, const std::string& name, const Kernel<UpdateArgs>& settings,
            const std::vector<UpdateTensors>& tensors) {
  std::map<PartTypes, std::vector<const UpdateTensors*>> kinds;
  for (const UpdateTensors& one : tensors) {
    if (one.parts[kGradient].elements() > 0) kinds[one.dtypes()].push_back(&one);
  }
  for (const auto& [dtypes, kind] : kinds) {
    for (size_t start = 0; start < kind.size(); start += UpdateArgs::kEntries) {
      const size_t count = std::min<size_t>(UpdateArgs::kEntries, kind.size() - start);
      record_update(builder, name, settings, dtypes, std::span(kind).subspan(start, count));
    }
  }
}

}  // namespace octavo
