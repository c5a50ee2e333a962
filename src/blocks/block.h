// A block is one part of a layer, forward and backward. It reads its inputs and options under its own name: the
// linear layer `fc1` takes `fc1.weight`. Blocks know nothing of their neighbours, so any list of them is a layer.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "blocks/call.h"
#include "blocks/lazy_matrix.h"

namespace octavo {

struct Description;
using Descriptions = std::vector<Description>;  // blocks that run one after another

struct Description {
  std::string kind, name;
  std::vector<Descriptions> branches;
};

// A block is made for the shape of its input. Its matrices have a row for each token and refer to the block.
class Block {
 public:
  Block(Call& call, std::string name, Shape shape)
      : call_(call), builder_(call.builder()), name_(std::move(name)), shape_(std::move(shape)) {}
  virtual ~Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  [[nodiscard]] const Shape& output_shape() const { return shape_; }

  virtual LazyMatrix forward(const LazyMatrix& x) = 0;
  // Declares any outputs besides the result, once that has been computed.
  virtual void add_outputs() {}
  // Hands over the gradients of its own inputs, at the latest when that of x, which it returns, is computed.
  virtual LazyMatrix backward(const LazyMatrix& dy) = 0;

 protected:
  [[nodiscard]] std::string scoped(const std::string& name) const { return within(name_, name); }

  Call& call_;
  Builder& builder_;
  std::string name_;
  Shape shape_;  // of the input, until the constructor makes it that of the output
};

}  // namespace octavo
