// Dropout of single values, and of whole sequences. Both are their own gradient, with the same mask.
#pragma once

#include "blocks/block.h"
#include "ops/attention/sequences.h"

namespace octavo {

// Its name is that of the option that holds its rate, by default `dropout`.
class DropoutBlock : public Block {
 public:
  DropoutBlock(Call& call, const std::string& name, const Shape& shape)
      : Block(call, name, shape), site_(call.dropout(name.empty() ? "dropout" : name)) {}

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override { return forward(dy); }

 private:
  DropoutSite site_;
};

// The rate is the option <name>.drop_path. It finds the sequences as an attention of the same name does.
class DropPathBlock : public Block {
 public:
  DropPathBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override { return forward(dy); }

 private:
  DropoutSite site_;
  Sequences sequences_;
  bool sequence_first_ = false;
};

}  // namespace octavo
