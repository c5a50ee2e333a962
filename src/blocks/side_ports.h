// Blocks that take a further input into a layer, or give a further output.
#pragma once

#include <optional>

#include "blocks/block.h"

namespace octavo {

// x + the input <name>.bias, which has a value for each feature.
class BiasBlock : public Block {
 public:
  BiasBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  Tensor bias_;
};

// x + the input <name>.residual, which has x's shape.
class AddBlock : public Block {
 public:
  AddBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  Tensor residual_;
};

// Passes x on, and also gives it as the output <name>.
class OutputBlock : public Block {
 public:
  OutputBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override { return x_.emplace(builder_, x).share(); }
  void add_outputs() override { call_.output(name_, x_->plain(), shape_); }
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  std::optional<SharedMatrix> x_;
};

}  // namespace octavo
