// Everything that can be planned. docs/reference/c-ops.md lists the inputs, options and outputs of each.
#pragma once

#include <memory>

#include "blocks/call.h"

namespace octavo {

// What names an op in errors and profiles: the label in "sequential:decoder", or else the op itself.
const char* label_of(const char* op);

// The plan for a request, from a bounded cache.
std::shared_ptr<const Plan> make_plan(const std::string& op, std::string_view options, DLDevice device,
                                      std::span<const Input> inputs);

// single_ops.cpp
void plan_quantize(Call& call);
void plan_dequantize(Call& call);
void plan_gemm(Call& call);
void plan_norm(Call& call);
void plan_activation(Call& call);
void plan_combine(Call& call);
void plan_update_scales(Call& call);

// optimizers.cpp
void plan_orthogonalize(Call& call);
void plan_orthogonalize_shard(Call& call);
void plan_update(Call& call);
void plan_update_weights(Call& call);
void plan_l2_norm(Call& call);

// attention.cpp
void plan_rope(Call& call);
void plan_attention(Call& call);
void plan_cached_attention(Call& call);

// layers.cpp
void plan_sequential(Call& call);
void plan_linear(Call& call);
void plan_mlp(Call& call);
void plan_multihead_attention(Call& call);
void plan_transformer_layer(Call& call);
void plan_moe(Call& call);

// weights.cpp
void plan_quantize_weight(Call& call);
void plan_grouped_quantize(Call& call);

// experts.cpp
void plan_grouped_linear(Call& call);
void plan_grouped_mlp(Call& call);
void plan_route(Call& call);
void plan_balance_loss(Call& call);
void plan_permute(Call& call);
void plan_unpermute(Call& call);
void plan_router(Call& call);
void plan_dispatch(Call& call);
void plan_collect(Call& call);

// losses.cpp
void plan_cross_entropy(Call& call);
void plan_linear_cross_entropy(Call& call);

}  // namespace octavo
