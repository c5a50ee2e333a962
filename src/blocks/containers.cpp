#include "blocks/containers.h"

#include "blocks/description.h"

namespace octavo {

void expect_branch_shape(const Block& branch, const Shape& shape) {
  require(branch.output_shape() == shape, "a branch must give the shape of what it is added to, ", shape, ", got ",
          branch.output_shape());
}

SequentialBlock::SequentialBlock(Call& call, const Descriptions& blocks, const Shape& shape) : Block(call, "", shape) {
  for (const Description& description : blocks) {
    shape_ = blocks_.emplace_back(make_block(call, description, shape_))->output_shape();
  }
}

LazyMatrix SequentialBlock::forward(const LazyMatrix& x) {
  LazyMatrix result = x;
  for (const auto& block : blocks_) result = block->forward(result);
  return result;
}

void SequentialBlock::add_outputs() {
  for (const auto& block : blocks_) block->add_outputs();
}

LazyMatrix SequentialBlock::backward(const LazyMatrix& dy) {
  LazyMatrix result = dy;
  for (size_t index = blocks_.size(); index-- > 0;) result = blocks_[index]->backward(result);
  return result;
}

ResidualBlock::ResidualBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape), branch_(call, description.branches.front(), shape) {
  expect_branch_shape(branch_, shape);
}

// The gradient of x + branch(x) has the same form, so one function records both passes.
LazyMatrix ResidualBlock::bypass(const LazyMatrix& input, LazyMatrix (Block::*pass)(const LazyMatrix&)) {
  SharedMatrix& shared = inputs_.emplace_back(builder_, input);
  const LazyMatrix result = (branch_.*pass)(shared.share());
  return result.plus(builder_, shared.plain());
}

SumBlock::SumBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape) {
  for (const Descriptions& blocks : description.branches) branches_.emplace_back(call, blocks, shape);
  shape_ = branches_.front().output_shape();
  for (const Block& branch : branches_) expect_branch_shape(branch, shape_);
}

void SumBlock::add_outputs() {
  for (Block& branch : branches_) branch.add_outputs();
}

// Each branch takes the sum so far as its residual, so the additions cost no kernel of their own.
LazyMatrix SumBlock::add_up(const LazyMatrix& input, octavo_pass pass) {
  SharedMatrix& shared = inputs_.emplace_back(builder_, input);
  return LazyMatrix::adding(builder_, [this, &shared, pass](Tensor sum) {
    for (size_t index = 0; index < branches_.size(); ++index) {
      const LazyMatrix term = pass == OCTAVO_FORWARD ? branches_[index].forward(shared.share())
                                                     : branches_[branches_.size() - 1 - index].backward(shared.share());
      sum = term.compute({.residual = sum}).plain;
    }
    return sum;
  });
}

}  // namespace octavo
