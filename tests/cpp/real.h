// FP64 numbers that remember how they were computed, so that a reference states only its forward pass.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace octavo::tests {

class Real {
 public:
  Real(double constant = 0) : value_(constant) {}
  static Real variable(double value) {
    Real result(value);
    result.node_ = nodes_++;
    return result;
  }

  [[nodiscard]] double value() const { return value_; }
  [[nodiscard]] double gradient() const { return gradients_.at(node_); }

  // Adds a * b to a variable that nothing has used yet.
  void add_product(Real a, Real b) {
    value_ += a.value_ * b.value_;
    depend_on(a, b.value_);
    depend_on(b, a.value_);
  }

  // Takes this number's gradient by every variable, and forgets how all were computed.
  void differentiate() const {
    gradients_.assign(nodes_, 0);
    gradients_.at(node_) = 1;
    for (auto edge = edges_.rbegin(); edge != edges_.rend(); ++edge) {
      gradients_[edge->argument] += gradients_[edge->result] * edge->slope;
    }
    edges_.clear();
    nodes_ = 1;
  }

  friend Real operator+(Real a, Real b) { return derived(a.value_ + b.value_, a, 1, b, 1); }
  friend Real operator-(Real a, Real b) { return derived(a.value_ - b.value_, a, 1, b, -1); }
  friend Real operator*(Real a, Real b) { return derived(a.value_ * b.value_, a, b.value_, b, a.value_); }
  friend Real operator/(Real a, Real b) {
    return derived(a.value_ / b.value_, a, 1 / b.value_, b, -a.value_ / b.value_ / b.value_);
  }
  friend Real exp(Real a) { return derived(std::exp(a.value_), a, std::exp(a.value_)); }
  friend Real sqrt(Real a) { return derived(std::sqrt(a.value_), a, 0.5 / std::sqrt(a.value_)); }
  friend Real tanh(Real a) { return derived(std::tanh(a.value_), a, std::pow(std::cosh(a.value_), -2)); }

 private:
  struct Edge {
    uint32_t result, argument;
    double slope;
  };

  void depend_on(Real argument, double slope) const {
    if (argument.node_ != 0) edges_.push_back({node_, argument.node_, slope});
  }
  static Real derived(double value, Real a, double by_a, Real b = 0, double by_b = 0) {
    const Real result = variable(value);
    result.depend_on(a, by_a);
    result.depend_on(b, by_b);
    return result;
  }

  static inline uint32_t nodes_ = 1;
  static inline std::vector<Edge> edges_;
  static inline std::vector<double> gradients_;

  double value_;
  uint32_t node_ = 0;  // 0 for a constant
};

using Reals = std::vector<Real>;

}  // namespace octavo::tests
