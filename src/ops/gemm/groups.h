// Grouped operands and their products: one launch for all groups, whose sizes stay on the device.
#pragma once

#include <string>
#include <vector>

#include "contracts/grouped_quantize.h"
#include "ops/quantize/produce.h"

namespace octavo {

// How the rows of a matrix fall into groups. contracts/groups.h describes the two tables.
struct Groups {
  int64_t count = 0, rows = 0;
  Tensor tiles, starts;
  Tensor invalid;  // int32 [1]: whether the counts were bad, in which case all results are NaN

  // `counts` is a dense vector of int32 or int64.
  static Groups of(Builder& builder, const Tensor& counts, int64_t rows);
};

// One side of a grouped product.
struct GroupedFactor {
  Tensor data;  // [matrices, rows, depth], dense along one of the last two axes
  Tensor scale_inv;
  ScaleStrides strides;
  std::string emulation;  // why the data is decoded already, if it is
};

// Tokens or weights in every form. Forms that nothing reads are never computed.
struct GroupedOperand {
  int64_t columns = 0;  // without padding
  Tensor plain;         // [matrices, rows, columns]
  Tensor tile_sums;
  GroupedFactor rowwise, columnwise;  // views of `plain` if there is no quantizer
  Tensor amaxes;                      // of each group under one scale for each, for a later pass to cast again
};

// What spares a cast of weights some of its work.
struct Shortcuts {
  const Groups* used = nullptr;  // a weight whose group has no rows there may be left unwritten
  Tensor amaxes;                 // those of an earlier cast of the same values
};

// Has row r be row entries[r] / slots of the source, times factors[entries[r]] if those are given.
struct Gather {
  Tensor entries, factors;
  int slots = 1;
};

// In these the quantization's scale and amax are those of the first group, with the others kSlots apart.
GroupedOperand produce_tokens(Builder& builder, const Groups& groups, const Source& source,
                              const Quantization& quantization, const Gather& gather = {});
// From one stack of `count` matrices, or from as many parts. They are dense, and the plain form has `dtype`.
GroupedOperand produce_weights(Builder& builder, const std::vector<Tensor>& parts, int64_t count,
                               const Quantization& quantization, DType dtype, const Shortcuts& shortcuts = {});

// Whether the products take this quantizer's codes. They take the others' values, decoded to BF16.
bool keeps_codes(const Quantizer& quantizer);
// The plain values that the row-wise copy stands for. Weights have no `groups`; `used` is as in Shortcuts.
Tensor decode(Builder& builder, const GroupedOperand& operand, const Groups* groups, DType dtype,
              const Groups* used = nullptr);
// The column sums of each group of tokens.
Tensor sum_groups(Builder& builder, const Groups& groups, const GroupedOperand& tokens, DType dtype);

struct GroupedSpec {
  DType dtype;
  int64_t n;    // the result's columns
  Tensor bias;  // FP32 [groups, n], for multiply_rows()
  bool fast_accumulation = false;
  Tensor destination;  // dense and aligned, if the result is not to be a new tensor
};

// Each group's tokens times its weights^T, as [rows, n]. The spare rows are left unwritten.
Tensor multiply_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& tokens,
                     const GroupedFactor& weights, const GroupedSpec& spec);
// Writes zeros there, or after bad counts NaN in every row.
void clear_spare_rows(Builder& builder, const Groups& groups, const Tensor& matrix);
// Fills a dense matrix with NaN if the int32 `invalid` is not 0.
void mark_invalid(Builder& builder, const Tensor& invalid, const Tensor& matrix);
// a * b^T over each group's tokens, plus `residual` if that is given, as [groups * m, n].
Tensor multiply_over_rows(Builder& builder, const std::string& name, const Groups& groups, const GroupedFactor& a,
                          const GroupedFactor& b, int64_t m, const GroupedSpec& spec, const Tensor& residual);

}  // namespace octavo
