#include "ops/attention/rows.h"

#include <algorithm>
#include <limits>
#include <map>

#include "runtime/error.h"

namespace octavo {
namespace {

// How far into its buffer the tensor reaches, in elements.
int64_t end_of(const Tensor& tensor) {
  if (tensor.elements() == 0) return 0;
  int64_t last = tensor.offset;
  for (size_t axis = 0; axis < tensor.rank(); ++axis) last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return last + 1;
}

bool is_whole_chunks(const Tensor& heads) {
  return heads.has_aligned_rows() && heads.columns() * size_of(heads.dtype) % CopyHeadsArgs::kChunkBytes == 0;
}

}  // namespace

HeadStrides strides_of(const Tensor& heads, bool packed) {
  return {packed ? 0 : heads.strides[0], heads.strides[1], heads.strides[2]};
}

bool is_aligned(const Tensor& heads) { return heads.has_aligned_rows() && std::ranges::count(heads.strides, 0) == 0; }

Tensor laid_out_like(Builder& builder, const Tensor& heads) {
  Tensor result = heads;
  result.offset = 0;
  result.buffer = builder.temporary(heads.dtype, {end_of(result)}).buffer;
  return result;
}

Heads laid_out_like(Builder& builder, const Heads& heads) {
  Heads result = heads;
  const std::array parts{&result.q, &result.k, &result.v};
  std::map<int, int64_t> ends;
  for (const Tensor* part : parts) ends[part->buffer] = std::max(ends[part->buffer], end_of(*part));
  std::map<int, int> new_buffers;
  for (const auto& [buffer, end] : ends) new_buffers[buffer] = builder.temporary(heads.q.dtype, {end}).buffer;
  for (Tensor* part : parts) part->buffer = new_buffers.at(part->buffer);
  return result;
}

void copy_heads(Builder& builder, std::initializer_list<HeadCopy> copies) {
  Kernel<CopyHeadsArgs> kernel;
  CopyHeadsArgs::Part* part = kernel->parts;
  for (const auto& [from, to, sequences, mask, padding, keeps_finite] : copies) {
    if (from.buffer == to.buffer || to.elements() == 0) continue;
    const Shape& shape = to.shape;
    require(shape[2] * shape[3] <= std::numeric_limits<int32_t>::max(), "a token must have fewer than 2^31 channels");
    *part = {.map = {nullptr, sequences.spans ? sequences.batch : shape[0], shape[1], sequences.packed},
             .dtype = to.dtype,
             .from_strides = strides_of(from, false),
             .to_strides = strides_of(to, false),
             .heads = shape[2],
             .size = shape[3],
             .padding = padding,
             .keeps_finite = keeps_finite,
             .in_chunks = builder.target().is_cuda() && padding == 0 && is_whole_chunks(from) && is_whole_chunks(to)};
    if (mask.layout().is_per_key()) mask.bind(kernel, part->mask);
    kernel.read(part->map.spans, sequences.spans);
    kernel.read(part->from, from);
    kernel.write(part->to, to);
    ++part;
  }
  kernel.record(builder, "copy_heads");
}

void fill_padding(Builder& builder, const Sequences& own, const Sequences& other,
                  std::initializer_list<std::pair<Tensor, float>> parts) {
  if (!own.spans) return;
  Kernel<FillPaddingArgs> kernel;
  own.bind(kernel);
  kernel.read(kernel->other_spans, other.spans);
  FillPaddingArgs::Part* part = kernel->parts;
  for (const auto& [heads, value] : parts) {
    if (!heads) continue;
    *part = {nullptr, heads.dtype, strides_of(heads, own.packed), heads.shape[2], heads.shape[3], value};
    kernel.write(part->data, heads);
    ++part;
  }
  kernel.record(builder, "fill_padding");
}

void fill_padding_with_zeros(Builder& builder, const AttentionSpec& spec, const Heads& heads) {
  const auto& [q, k, v] = heads;
  if (spec.has_same_lengths()) return fill_padding(builder, spec.queries, spec.keys, {{q, 0}, {k, 0}, {v, 0}});
  fill_padding(builder, spec.queries, spec.keys, {{q, 0}});
  fill_padding(builder, spec.keys, spec.queries, {{k, 0}, {v, 0}});
}

}  // namespace octavo
