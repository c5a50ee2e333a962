#include "blocks/side_ports.h"

#include "ops/copy.h"

namespace octavo {
namespace {

Tensor read_term(Call& call, const std::string& name, const Shape& shape) {
  require(call.has(name), "input ", name, " is required");
  return call.optional(name, shape);
}

}  // namespace

BiasBlock::BiasBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape), bias_(read_term(call, scoped("bias"), {shape.back()})) {}

LazyMatrix BiasBlock::forward(const LazyMatrix& x) {
  return {[this, plain = x.plain()](const Consumer& consumer) { return finish(builder_, plain, consumer, bias_); }};
}

LazyMatrix BiasBlock::backward(const LazyMatrix& dy) {
  const Operand gradient = dy.compute({.name = name_});
  const Tensor bias = call_.input(scoped("bias"));
  const Builder::Scope scope(builder_, name_);
  call_.gradient(bias, sum_rows(builder_, gradient.tile_sums, bias.dtype));
  return LazyMatrix::of(builder_, gradient.plain);
}

AddBlock::AddBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape), residual_(call.matrix(read_term(call, scoped("residual"), shape))) {}

LazyMatrix AddBlock::forward(const LazyMatrix& x) { return x.plus(builder_, residual_); }

LazyMatrix AddBlock::backward(const LazyMatrix& dy) {
  const Tensor gradient = dy.plain();
  call_.gradient(call_.input(scoped("residual")), gradient);
  return LazyMatrix::of(builder_, gradient);
}

OutputBlock::OutputBlock(Call& call, const std::string& name, const Shape& shape) : Block(call, name, shape) {
  require(!name.empty(), "a block of the kind output must have a name");
}

LazyMatrix OutputBlock::backward(const LazyMatrix& dy) {
  return dy.plus(builder_, call_.output_gradient(name_, shape_));
}

}  // namespace octavo
