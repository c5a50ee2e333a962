// A mixture of experts under tensor parallelism: each rank has some rows of every fc1, and those columns of every fc2.
//
// Every rank routes and multiplies all tokens, and gives a term of y and of dx. The terms are summed once for each
// token, after its copies and the shared expert have been added up. The first rank adds the experts' fc2 biases, and
// every rank gets their whole gradient. The loss and the counts are those of all tokens.
// With the option sequence_parallel, x and y hold only this rank's tokens, and so does the router's gradient.
#pragma once

#include "blocks/moe.h"

namespace octavo {

// The group of the options `tensor_parallel.*` if the flag <block>.split_experts is set, and otherwise none.
Group read_expert_split(Call& call, const std::string& block);

// A branch is this rank's part of the shared expert, as linear layers that do not communicate.
class SplitMoeBlock : public Block {
 public:
  SplitMoeBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  // The result records the wait for the tokens of all ranks.
  std::function<Tensor()> gather(const Tensor& own);
  Pending reduce(const Tensor& term);

  Group group_;
  bool scatters_;
  RoutedExperts experts_;
  std::optional<SequentialBlock> shared_expert_;
  std::optional<Router> router_;
};

}  // namespace octavo
