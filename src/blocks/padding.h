// Keeps Inf and NaN in padded rows out of a branch, whose FP8 scales and weight gradients take in every row.
//
// They become 0 in the branch's input and in the gradient of its result. Finite values stay as they are. The padding is
// that of the attention of the same name. Without any, nothing is done. Where a rank holds only some tokens, the
// lengths and the mask must be of those alone, which the option own_tokens says.
#pragma once

#include <optional>

#include "blocks/attention_spec.h"
#include "blocks/containers.h"

namespace octavo {

// What the rows are to the attention.
enum class Tokens : uint8_t { kQueriesAndKeys, kQueries, kKeys };

class ClearPaddingBlock : public Block {
 public:
  ClearPaddingBlock(Call& call, const Description& description, const Shape& shape,
                    Tokens tokens = Tokens::kQueriesAndKeys);

  LazyMatrix forward(const LazyMatrix& x) override { return branch_->forward(cleared(x)); }
  void add_outputs() override { branch_->add_outputs(); }
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  void find_padding(const Shape& shape);
  LazyMatrix cleared(const LazyMatrix& matrix);

  Tokens tokens_;
  std::optional<SequentialBlock> branch_;
  std::optional<TokenOrder> order_;  // if there is padding
  Shape token_axes_;
  Sequences sequences_;
  AttentionMask mask_;
};

template <Tokens kTokens>
class ClearSidePaddingBlock : public ClearPaddingBlock {
 public:
  ClearSidePaddingBlock(Call& call, const Description& description, const Shape& shape)
      : ClearPaddingBlock(call, description, shape, kTokens) {}
};

}  // namespace octavo
