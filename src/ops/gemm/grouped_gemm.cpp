// The implementations of a grouped GEMM. A new one is an entry in kRanking.
#include "contracts/grouped_gemm.h"

#include <array>

#include "ops/gemm/epilogue.h"
#include "ops/gemm/groups.h"
#include "ops/ranking.h"

namespace octavo {
namespace {

constexpr int64_t kMostIndices = (int64_t{1} << 31) - 1;

struct GroupedProduct {
  std::string name;  // of its step
  Groups groups;
  GroupedFactor a, b;
  std::optional<int64_t> m;  // the rows of each group's result by depth; by rows there is none
  GroupedSpec spec;
  Tensor residual;
};

struct GroupedImplementation {
  std::optional<Refusal> (*refusal)(const Target& target, const GroupedProduct& product);
  Progress (*record)(Builder& builder, const GroupedProduct& product, const std::string& refusal);
};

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

// For kernels that take GroupedGemmArgs. They add a residual only in FP32, and leave another to finish_epilogue().
template <class Args>
Progress record_kernel(Builder& builder, Kernel<Args> kernel, const GroupedProduct& product, const char* implementation,
                       const std::string& refusal) {
  const auto& [name, groups, a, b, m, spec, residual] = product;
  const bool finishes = !residual || spec.dtype == DType::kFloat32;
  const Shape shape{m ? groups.count * *m : groups.rows, spec.n};
  const Tensor d = finishes && spec.destination ? spec.destination
                                                : builder.temporary(finishes ? spec.dtype : DType::kFloat32, shape);
  GroupedGemmArgs& args = *kernel;
  args = {.by_depth = m.has_value(),
          .groups = groups.count,
          .capacity = groups.tiles.shape[0],
          .m = m.value_or(groups.rows),
          .n = spec.n,
          .dtype = d.dtype,
          .fast_accumulation = spec.fast_accumulation};
  require(spec.n < kMostIndices / 2 && (args.strips() + groups.count) * ceil_div(spec.n, 32) < kMostIndices,
          "the product must have fewer than 2^31 tiles, got shape ", d.shape);
  bind_factor(kernel, args.a, a);
  bind_factor(kernel, args.b, b);
  kernel.read(args.tiles, groups.tiles);
  kernel.read(args.starts, groups.starts);
  kernel.read(args.invalid, groups.invalid);
  kernel.read(args.bias, spec.bias);
  if (finishes) kernel.read(args.residual, residual);
  kernel.write(args.d, d);
  kernel.record(builder, name, implementation, refusal);
  return finishes ? Progress{.d = d} : Progress{.accumulators = d};
}

std::optional<Refusal> refuse_hopper(const Target& target, const GroupedProduct& product) {
  const GroupedFactor &a = product.a, &b = product.b;
  const DType left = a.data.dtype, right = b.data.dtype;
  if (!target.is_cuda()) return not_preferred();
  if (target.capability != 90) return refuse("the fast grouped GEMM needs compute capability 9.0");
  if (left == DType::kFloat32) return refuse("the fast grouped GEMM takes no float32");
  if (is_fp8(left) ? right != DType::kE4M3 : right != left) {
    return refuse("the fast grouped GEMM cannot multiply ", left, " by ", right);
  }
  if ((a.strides.block != 0) != (b.strides.block != 0) || !a.scale_inv != !b.scale_inv) {
    return refuse("tensor cores cannot mix two schemes");
  }
  if (product.spec.n % 8 != 0) return refuse("the fast grouped GEMM needs a multiple of 8 columns");
  return std::nullopt;
}

Progress record_hopper(Builder& builder, const GroupedProduct& product, const std::string& refusal) {
  Kernel<HopperGroupedGemmArgs> kernel;
  kernel.update(kernel->tile_counter, builder.zeros(DType::kInt32, {2}));
  return record_kernel(builder, kernel, product, "hopper", refusal);
}

std::optional<Refusal> accept_all(const Target& /*target*/, const GroupedProduct& /*product*/) { return std::nullopt; }

Progress record_portable(Builder& builder, const GroupedProduct& product, const std::string& refusal) {
  return record_kernel(builder, Kernel<GroupedGemmArgs>(), product, "octavo", refusal);
}

constexpr std::array kRanking{GroupedImplementation{refuse_hopper, record_hopper},
                              GroupedImplementation{accept_all, record_portable}};

Tensor multiply(Builder& builder, const GroupedProduct& product) {
  const auto [implementation, refusal] = choose(kRanking, builder.target(), product);
  const std::string emulation = join_reasons(product.a.emulation, product.b.emulation);
  const Progress progress = implementation->record(builder, product, join_reasons(emulation, refusal));
  const Epilogue epilogue{
      .dtype = product.spec.dtype, .residual = product.residual, .destination = product.spec.destination};
  return finish_epilogue(builder, epilogue, progress).d;
}

}  // namespace

Tensor multiply_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& tokens,
                     const GroupedFactor& weights, const GroupedSpec& spec) {
  return multiply(builder, {name, groups, tokens, weights, std::nullopt, spec});
}

Tensor multiply_over_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& a,
                          const GroupedFactor& b, int64_t m, const GroupedSpec& spec, const Tensor& residual) {
  return multiply(builder, {name, groups, a, b, m, spec, residual});
}

}  // namespace octavo
