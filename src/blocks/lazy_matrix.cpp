#include "blocks/lazy_matrix.h"

namespace octavo {

Operand finish(Builder& builder, const Tensor& x, const Consumer& consumer, const Tensor& bias) {
  const Builder::Scope scope(builder, consumer.name);
  return produce(builder, Source::combination(x, bias, consumer.dropout, consumer.residual), consumer.quantization);
}

LazyMatrix LazyMatrix::of(Builder& builder, const Tensor& x) {
  return {[&builder, x](const Consumer& consumer) { return finish(builder, x, consumer); }};
}

LazyMatrix LazyMatrix::adding(Builder& builder, std::function<Tensor(const Tensor&)> producer) {
  return {[&builder, producer = std::move(producer)](Consumer consumer) {
    // Dropout comes before the sum, so with dropout the producer cannot add.
    const Tensor result = producer(consumer.dropout ? Tensor{} : std::exchange(consumer.residual, {}));
    return finish(builder, result, consumer);
  }};
}

LazyMatrix LazyMatrix::casting(Builder& builder, std::function<Operand(const Quantization&)> producer) {
  return {[&builder, producer = std::move(producer)](const Consumer& consumer) {
    return consumer.changes_values() ? finish(builder, producer({}).plain, consumer) : producer(consumer.quantization);
  }};
}

LazyMatrix LazyMatrix::plus(Builder& builder, const Tensor& term) const {
  return {[&builder, term, compute = compute](const Consumer& consumer) {
    if (consumer.changes_values()) return finish(builder, compute({.residual = term}).plain, consumer);
    return compute({{}, term, consumer.quantization, consumer.name});
  }};
}

LazyMatrix SharedMatrix::share() {
  auto compute = [this](const Consumer& consumer) {
    if (plain_ || consumer.changes_values()) return finish(builder_, plain(), consumer);
    Operand result = source_.compute(consumer);
    plain_ = result.plain;
    return result;
  };
  return {.compute = compute, .recompute = source_.recompute};
}

const Tensor& SharedMatrix::plain() {
  if (!plain_) plain_ = source_.plain();
  return plain_;
}

}  // namespace octavo
