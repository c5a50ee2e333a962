// Expert parallelism: each rank of <name>.expert_parallel holds an equal run of the experts, and has tokens of its own.
//
// The op `router` has chosen, and the caller has read how many rows will arrive. The rows travel in chunks of experts,
// so that one chunk's products run beside the transfers of the others. A branch is the shared expert. Its first
// products run beside the first transfer, and its last beside the last.
#pragma once

#include <optional>

#include "blocks/containers.h"
#include "blocks/experts.h"
#include "ops/comm/dispatch.h"
#include "ops/routing.h"

namespace octavo {

// The inputs `positions`, int32 [tokens, slots], and `arrivals`, int32 [chunks, capacity], of the block of this name.
Tensor read_positions(Call& call, const std::string& block);
Tensor read_arrivals(Call& call, const std::string& block);
Dispatch read_dispatch(Call& call, const std::string& block, const Tensor& positions);

class RemoteExpertsBlock : public Block {
 public:
  RemoteExpertsBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  // The residual plus the shared expert's term, if there is one.
  static Tensor plus_shared(const LazyMatrix& term, const Tensor& residual);

  GroupedMlp mlp_;
  Tensor positions_, arrivals_;
  Dispatch dispatch_;
  std::optional<SequentialBlock> shared_expert_;
  Tensor probs_;
  std::vector<Sorted> chunks_;  // their arrivals, by expert
  Tensor results_;              // of this rank's copies
};

}  // namespace octavo
