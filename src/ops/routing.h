// Routing tokens to experts: the choice, its order, the moves there and back, and the loss that balances it.
#pragma once

#include "contracts/routing.h"
#include "plan/builder.h"

namespace octavo {

// The results of RouteArgs, or their gradients. Those that nothing reads are never computed.
struct Routes {
  Tensor experts, probs, dense_probs, map, scores;
};

// The logits are a dense matrix. The bias is FP32, or absent.
Routes route(Builder& builder, const Tensor& logits, const Tensor& bias, const Routing& routing);
// `gradients` has the experts that were chosen. Its scores may be one row for all tokens.
Tensor route_backward(Builder& builder, const Tensor& logits, const Routing& routing, const Routes& gradients,
                      DType dtype);

// All are int32.
struct Sorted {
  Tensor positions;  // like the experts: each entry's row
  Tensor entries;    // each row's entry
  Tensor counts;     // the rows of each expert
};

// An entry of `width` or more gets no row, and a negative one is lost. Both leave a spare row at the end.
// If the experts are equal runs of `ranks`, each cut into equal `chunks`, the rows go by chunk, by rank and by expert.
Sorted sort_by_expert(Builder& builder, const Tensor& experts, int64_t width, int64_t ranks = 1, int64_t chunks = 1);

// The FP32 scalar factor * (the column sums of scores) . counts, and the gradient of each row of scores.
Tensor balance_loss(Builder& builder, const Tensor& scores, const Tensor& counts, double factor);
Tensor balance_loss_backward(Builder& builder, const Tensor& d_loss, const Tensor& counts, double factor);

// In these the positions and the FP32 probs, which may be absent, are [tokens, slots].
// A matrix of `rows` with the tokens' copies, and zeros where there is none. A position past them makes it all NaN.
Tensor spread(Builder& builder, const Tensor& tokens, const Tensor& positions, const Tensor& probs, int64_t rows);
// The sum of each token's copies, plus the residual if there is one.
Tensor merge(Builder& builder, const Tensor& rows, const Tensor& positions, const Tensor& probs,
             const Tensor& residual = {});
// The gradient of that by the probs.
Tensor probs_gradient(Builder& builder, const Tensor& dy, const Tensor& rows, const Tensor& positions);

}  // namespace octavo
