// Blocks that are made of other blocks.
#pragma once

#include <deque>

#include "blocks/block.h"

namespace octavo {

// Each block takes the result of the one before.
class SequentialBlock : public Block {
 public:
  SequentialBlock(Call& call, const Descriptions& blocks, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  std::vector<std::unique_ptr<Block>> blocks_;
};

// x + branch(x).
class ResidualBlock : public Block {
 public:
  ResidualBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override { return bypass(x, &Block::forward); }
  void add_outputs() override { branch_.add_outputs(); }
  LazyMatrix backward(const LazyMatrix& dy) override { return bypass(dy, &Block::backward); }

 private:
  LazyMatrix bypass(const LazyMatrix& input, LazyMatrix (Block::*pass)(const LazyMatrix&));

  SequentialBlock branch_;
  std::deque<SharedMatrix> inputs_;  // one for each pass
};

// The sum of what each branch makes of x.
class SumBlock : public Block {
 public:
  SumBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override { return add_up(x, OCTAVO_FORWARD); }
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override { return add_up(dy, OCTAVO_BACKWARD); }

 private:
  LazyMatrix add_up(const LazyMatrix& input, octavo_pass pass);

  std::deque<SequentialBlock> branches_;
  std::deque<SharedMatrix> inputs_;  // one for each pass
};

// Refuses a branch whose result cannot be added to a tensor of this shape.
void expect_branch_shape(const Block& branch, const Shape& shape);

}  // namespace octavo
