#include "ops/gemm/groups.h"

namespace octavo {
namespace {

Kernel<FillRowsArgs> fill_rows(const Tensor& matrix, const Tensor& invalid) {
  Kernel<FillRowsArgs> kernel;
  *kernel = {.tasks = lesser<int64_t>(matrix.rows(), 2048),
             .rows = matrix.rows(),
             .row_bytes = matrix.columns() * size_of(matrix.dtype)};
  kernel.read(kernel->invalid, invalid);
  kernel.write(kernel->data, matrix);
  return kernel;
}

}  // namespace

Groups Groups::of(Builder& builder, const Tensor& counts, int64_t rows) {
  const int64_t count = counts.elements();
  // Each group that has rows pads them with at most 127.
  const int64_t capacity = greater<int64_t>((rows + (kGroupTile - 1) * lesser(count, rows)) / kGroupTile, 1);
  Groups groups{count, rows, builder.temporary(DType::kInt32, {capacity, sizeof(RowTile) / sizeof(int32_t)}),
                builder.temporary(DType::kInt32, {count + 2}), builder.temporary(DType::kInt32, {1})};
  Kernel<LayOutGroupsArgs> kernel;
  *kernel = {.wide = counts.dtype == DType::kInt64, .groups = count, .rows = rows, .capacity = capacity};
  kernel.read(kernel->counts, counts);
  kernel.write(kernel->tiles, groups.tiles);
  kernel.write(kernel->starts, groups.starts);
  kernel.write(kernel->invalid, groups.invalid);
  kernel.record(builder, "lay_out_groups");
  return groups;
}

Tensor sum_groups(Builder& builder, const Groups& groups, const GroupedOperand& tokens, DType dtype) {
  Tensor sums = builder.temporary(dtype, {groups.count, tokens.columns});
  Kernel<SumGroupsArgs> kernel;
  *kernel = {.tasks = sums.elements(), .columns = tokens.columns, .stride = tokens.tile_sums.columns(), .dtype = dtype};
  kernel.read(kernel->starts, groups.starts);
  kernel.read(kernel->invalid, groups.invalid);
  kernel.read(kernel->tile_sums, tokens.tile_sums);
  kernel.write(kernel->sums, sums);
  kernel.record(builder, "sum_groups");
  return sums;
}

void mark_invalid(Builder& builder, const Tensor& invalid, const Tensor& matrix) {
  fill_rows(matrix, invalid).record(builder, "mark_invalid");
}

void clear_spare_rows(Builder& builder, const Groups& groups, const Tensor& matrix) {
  auto kernel = fill_rows(matrix, groups.invalid);
  kernel.read(kernel->first_spare, groups.starts.slice(0, groups.count + 1, 1));
  kernel.record(builder, "clear_spare_rows");
}

}  // namespace octavo
