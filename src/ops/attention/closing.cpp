#include "ops/attention/closing.h"

#include <bit>

#include "contracts/hopper_attention.h"

namespace octavo {
namespace {

Tensor place_tokens(Builder& builder, const PackedHeads& gradients, const DqSums& dq) {
  Tensor places = builder.temporary(DType::kInt64, {gradients.matrix.rows()});
  Kernel<PlaceTokensArgs> kernel;
  kernel->slots = {{nullptr, dq.queries.batch, dq.queries.length, dq.queries.packed}, dq.tile_queries};
  kernel->sequence_first = gradients.sequence_first;
  kernel->angles_by_token = gradients.query_angles.rank() == 3;
  kernel.read(kernel->slots.map.spans, dq.queries.spans);
  kernel.read(kernel->key_spans, dq.keys.spans);
  kernel.write(kernel->places, places);
  kernel.record(builder, "place_tokens");
  return places;
}

}  // namespace

bool can_close(const PackedHeads& gradients) {
  const Tensor &of_queries = gradients.query_angles, &of_keys = gradients.key_angles;
  auto fits = [&](const Tensor& angles) {
    return angles.shape == of_queries.shape && angles.columns() % 16 == 0 && angles.has_aligned_rows();
  };
  const bool can_turn = !of_queries || (fits(of_queries) && fits(of_keys));
  return can_turn && std::has_single_bit(static_cast<uint64_t>(gradients.size));
}

Source closing_source(Builder& builder, const PackedHeads& gradients, const DqSums& dq) {
  const int64_t runs = gradients.interleaved ? gradients.groups : 1;
  const AttentionGradientShape shape{
      .heads = static_cast<int>(gradients.heads),
      .size = static_cast<int>(gradients.size),
      .run_queries = static_cast<int>(gradients.heads / runs),
      .run_keys = static_cast<int>(gradients.groups / runs),
      .tile_shift = std::countr_zero(static_cast<unsigned>(dq.tile_queries)),
      .tile_floats = static_cast<int>(dq.sums.strides[0]),
      .scale = dq.scale,
      .width = static_cast<int>(gradients.query_angles ? gradients.query_angles.columns() : 0),
      .rope_scale = gradients.rope_scale,
      .rope_interleaved = gradients.rope_interleaved};
  return {.producer = Producer::kAttentionGradient,
          .x = gradients.matrix,
          .attention = {shape, dq.sums, dq.turns, place_tokens(builder, gradients, dq), gradients.query_angles,
                        gradients.key_angles}};
}

}  // namespace octavo
