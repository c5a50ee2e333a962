#include "ops/groups.h"

#include "kernels/grouped_gemm.h"
#include "ops/dequantize.h"

namespace octavo {
namespace {

constexpr int64_t kMostIndices = (int64_t{1} << 31) - 1;

std::string refuse_hopper(const Target& target, const GroupedFactor& a, const GroupedFactor& b, int64_t n) {
  const DType left = a.data.dtype, right = b.data.dtype;
  if (target.capability != 90) return "the fast grouped GEMM needs compute capability 9.0";
  if (left == DType::kFloat32) return "the fast grouped GEMM takes no float32";
  if (is_fp8(left) ? right != DType::kE4M3 : right != left) {
    return text("the fast grouped GEMM cannot multiply ", left, " by ", right);
  }
  if ((a.strides.block != 0) != (b.strides.block != 0) || !a.scale_inv != !b.scale_inv) {
    return "tensor cores cannot mix two schemes";
  }
  return n % 8 == 0 ? "" : "the fast grouped GEMM needs a multiple of 8 columns";
}

template <class Args>
void bind_factor(Kernel<Args>& kernel, GroupedMatrices& matrices, const GroupedFactor& factor) {
  const Tensor& data = factor.data;
  const bool transposed = data.strides[2] != 1;
  matrices = {.dtype = data.dtype,
              .transposed = transposed,
              .rows = data.shape[1],
              .depth = data.shape[2],
              .stride = data.strides[transposed ? 2 : 1],
              .matrix_stride = data.strides[0],
              .strides = factor.strides};
  kernel.read(matrices.data, data);
  kernel.read(matrices.scale_inv, factor.scale_inv);
}

// Without `m`, it is by rows.
Tensor multiply(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& a,
                const GroupedFactor& b, std::optional<int64_t> m, const GroupedSpec& spec, const Tensor& residual) {
  Tensor d = builder.temporary(spec.dtype, {m ? groups.count * *m : groups.rows, spec.n});
  auto record = [&]<class Args>(Kernel<Args> kernel, const char* implementation, const std::string& refusal) {
    GroupedGemmArgs& args = *kernel;
    args = {.by_depth = m.has_value(),
            .groups = groups.count,
            .capacity = groups.tiles.shape[0],
            .m = m.value_or(groups.rows),
            .n = spec.n,
            .dtype = spec.dtype,
            .fast_accumulation = spec.fast_accumulation};
    require(spec.n < kMostIndices / 2 && (args.strips() + groups.count) * ceil_div(spec.n, 32) < kMostIndices,
            "the product must have fewer than 2^31 tiles, got shape ", d.shape);
    bind_factor(kernel, args.a, a);
    bind_factor(kernel, args.b, b);
    kernel.read(args.tiles, groups.tiles);
    kernel.read(args.starts, groups.starts);
    kernel.read(args.bias, spec.bias);
    kernel.read(args.residual, residual);
    kernel.write(args.d, d);
    kernel.record(builder, name, implementation, refusal);
  };
  const std::string& emulation = a.emulation.empty() ? b.emulation : a.emulation;
  const std::string refusal = builder.target().is_cuda() ? refuse_hopper(builder.target(), a, b, spec.n) : "";
  if (builder.target().is_cuda() && refusal.empty()) {
    record(Kernel<HopperGroupedGemmArgs>{}, "hopper", emulation);
  } else {
    record(Kernel<GroupedGemmArgs>{}, "octavo",
           text(emulation, emulation.empty() || refusal.empty() ? "" : "; ", refusal));
  }
  return d;
}

}  // namespace

Groups Groups::of(Builder& builder, const Tensor& counts, int64_t rows) {
  const int64_t count = counts.elements();
  // Each group that has rows pads them with at most 127.
  const int64_t capacity = greater<int64_t>((rows + (kGroupTile - 1) * lesser(count, rows)) / kGroupTile, 1);
  Groups groups{count, rows, builder.temporary(DType::kInt32, {capacity, sizeof(RowTile) / sizeof(int32_t)}),
                builder.temporary(DType::kInt32, {count + 2})};
  Kernel<LayOutGroupsArgs> kernel;
  *kernel = {.wide = counts.dtype == DType::kInt64, .groups = count, .rows = rows, .capacity = capacity};
  kernel.read(kernel->counts, counts);
  kernel.write(kernel->tiles, groups.tiles);
  kernel.write(kernel->starts, groups.starts);
  kernel.record(builder, "lay_out_groups");
  return groups;
}

Tensor sum_groups(Builder& builder, const Groups& groups, const GroupedOperand& tokens, DType dtype) {
  Tensor sums = builder.temporary(dtype, {groups.count, tokens.columns});
  Kernel<SumGroupsArgs> kernel;
  *kernel = {.tasks = sums.elements(), .columns = tokens.columns, .stride = tokens.tile_sums.columns(), .dtype = dtype};
  kernel.read(kernel->starts, groups.starts);
  kernel.read(kernel->tile_sums, tokens.tile_sums);
  kernel.write(kernel->sums, sums);
  kernel.record(builder, "sum_groups");
  return sums;
}

Tensor multiply_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& tokens,
                     const GroupedFactor& weights, const GroupedSpec& spec) {
  return multiply(builder, name, groups, tokens, weights, {}, spec, {});
}

void clear_spare_rows(Builder& builder, const Groups& groups, const Tensor& matrix) {
  Kernel<ClearSpareArgs> kernel;
  *kernel = {.tasks = lesser<int64_t>(groups.rows, 2048),
             .rows = groups.rows,
             .row_bytes = matrix.columns() * size_of(matrix.dtype)};
  kernel.read(kernel->first, groups.starts.slice(0, groups.count + 1, 1));
  kernel.write(kernel->data, matrix);
  kernel.record(builder, "clear_spare_rows");
}

Tensor multiply_over_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& a,
                          const GroupedFactor& b, int64_t m, const GroupedSpec& spec, const Tensor& residual) {
  if (!residual || spec.dtype == DType::kFloat32) return multiply(builder, name, groups, a, b, m, spec, residual);
  GroupedSpec wide = spec;
  wide.dtype = DType::kFloat32;
  return rescale(builder, multiply(builder, name, groups, a, b, m, wide, {}), {}, {}, {}, residual, spec.dtype);
}

}  // namespace octavo
