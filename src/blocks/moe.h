// A mixture of experts: the router <name>.router sends each token to some of the MLPs <name>.experts, and their results
// are summed by its probabilities. A branch, if there is one, is the shared expert, which sees every token.
#pragma once

#include <optional>

#include "blocks/containers.h"
#include "blocks/experts.h"
#include "blocks/router.h"

namespace octavo {

class MoeBlock : public Block {
 public:
  MoeBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  GroupedMlp experts_;
  std::optional<SequentialBlock> shared_expert_;
  std::optional<Router> router_;
  Tensor rows_;  // the experts' results, in sorted order
};

}  // namespace octavo
