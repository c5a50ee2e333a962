// Kernels that work on many dense tensors in one launch: the optimizers' updates, and norms. A tensor may start at any
// element.
#pragma once

#include "formats/minifloat.h"
#include "runtime/device.h"

namespace octavo {

// The last of the first `count` entries whose `field` is at most `value`.
template <class Entry>
OCTAVO_PORTABLE const Entry& find_entry(const Entry* entries, int count, int64_t Entry::* field, int64_t value) {
  int low = 0;
  while (count - low > 1) {
    const int middle = (low + count) / 2;
    if (entries[middle].*field <= value) {
      low = middle;
    } else {
      count = middle;
    }
  }
  return entries[low];
}

// The L2 norm of each row of each matrix. Rows are cut into parts by their length alone, and the squares are summed in
// FP64, where none can overflow or vanish.
struct RowNormsArgs {
  static constexpr int kEntries = 96;  // as many as fit in a kernel's parameters
  struct Entry {
    const void* data;
    int64_t length, first_row, first_part;
    int parts;  // of each row
    DType dtype;

    [[nodiscard]] OCTAVO_PORTABLE int64_t part_length() const { return round_up(ceil_div(length, parts), 8); }
  };
  Entry entries[kEntries];
  int count;
  int64_t rows, parts;
  double* sums;  // scratch, for each part
  float* norms;
};

enum class Rule : uint8_t {
  kAdam,      // with the moments kFirst and kSecond
  kSgd,       // with momentum in kFirst, if that is given
  kMomentum,  // Muon's average of gradients, in kFirst. kParam receives the direction to orthogonalize.
  kScale,     // kParam receives the gradient
};

enum Part : uint8_t { kGradient, kParam, kMaster, kFirst, kSecond, kParts };

// A number that is fixed in the plan, or read when it runs.
struct Setting {
  const float* pointer;
  float value;

  [[nodiscard]] OCTAVO_PORTABLE float get() const { return pointer != nullptr ? *pointer : value; }
};

// One step of a rule, in FP32. A master stands in for its parameter, which receives the result. With
// `follow_param`, an element of the parameter that is no rounding of its master was written since, and replaces it.
//
// Adam's state in FP16 or E4M3 has a scale_inv for each block of 256 elements. A BF16 master is a remainder: the signed
// difference between the bits of the FP32 value and those of its BF16 parameter.
struct UpdateSettings {
  Rule rule;
  DType dtypes[kParts];
  bool late_decay;  // whether the decay skips the moments, as in AdamW
  bool nesterov, bias_correction, follow_param;
  Setting lr, weight_decay, beta1, beta2, eps, dampening, gain;
  const int32_t* step;      // from 1
  const float* grad_scale;  // divides the gradients
  const float* found_inf;   // if not 0, nothing is written
  int32_t* overflow;        // set to 1 if a gradient is not finite

  [[nodiscard]] OCTAVO_PORTABLE bool skips() const { return found_inf != nullptr && *found_inf != 0; }
  [[nodiscard]] OCTAVO_PORTABLE bool has_remainder() const { return dtypes[kMaster] == DType::kBFloat16; }
};

struct UpdateEntry {
  void* data[kParts];  // null where a part is absent
  float* scale_invs[kParts - kMaster];
  const int32_t* missed;  // how many of Adam's steps left this parameter out; null for none
  int64_t elements, first_chunk;
};

struct UpdateArgs : UpdateSettings {
  static constexpr int kEntries = 44;  // as many as fit in a kernel's parameters
  static constexpr int64_t kBlock = 256, kChunk = 64 * kBlock;
  using Entry = UpdateEntry;
  Entry entries[kEntries];
  int count;
  int64_t chunks;
};
static_assert(sizeof(UpdateArgs) <= 4096);

template <Rule kRule>
class Update {
 public:
  static constexpr bool kReadsParam = kRule == Rule::kAdam || kRule == Rule::kSgd;

  OCTAVO_PORTABLE Update(const UpdateSettings& args, const UpdateEntry& entry)
      : gain_(args.gain.get() / (args.grad_scale != nullptr ? *args.grad_scale : 1.0F)),
        rate_(args.lr.get()),
        early_decay_(args.late_decay ? 0.0F : args.weight_decay.get()),
        shrink_(args.late_decay ? rate_ * args.weight_decay.get() : 0.0F),
        beta1_(args.beta1.get()),
        beta2_(args.beta2.get()),
        eps_(args.eps.get()),
        share_(1 - (kRule == Rule::kSgd ? args.dampening.get() : beta1_)),
        nesterov_(args.nesterov) {
    if constexpr (kRule == Rule::kAdam) {
      step_ = static_cast<uint32_t>(*args.step);
      if (entry.missed != nullptr) step_ -= static_cast<uint32_t>(*entry.missed);
      if (!args.bias_correction) return;
      rate_ /= -expm1f(static_cast<float>(step_) * logf(beta1_));
      correction_ = 1 / sqrtf(-expm1f(static_cast<float>(step_) * logf(beta2_)));
    }
  }

  // The fused operations of Adam and SGD are spelled out, so that all their CUDA kernels give the same bits.
  OCTAVO_PORTABLE void operator()(float gradient, float& param, float& first, float& second) const {
    float g = gradient * gain_;
    if constexpr (kReadsParam) g = multiply_add(early_decay_, param, g);
    first = multiply_add(beta1_, first, share_ * g);
    if constexpr (kRule == Rule::kAdam) {
      second = multiply_add(beta2_, second, (1 - beta2_) * g * g);
      param -= multiply_add(shrink_, param, rate_ * direction(first, second));
    } else if constexpr (kRule == Rule::kSgd) {
      param -= multiply_add(shrink_, param, rate_ * (nesterov_ ? multiply_add(beta1_, first, g) : first));
    } else if constexpr (kRule == Rule::kMomentum) {
      param = nesterov_ ? beta1_ * first + share_ * g : first;
    } else {
      param = g;
    }
  }

  // Random bits that depend on the step and the place alone, so a resumed run repeats them.
  [[nodiscard]] OCTAVO_PORTABLE uint32_t noise(Part part, int64_t index) const {
    uint32_t bits = static_cast<uint32_t>(index) * 0x9E3779B1U + step_ * 0x85EBCA77U;
    bits = (bits ^ (bits >> 15U)) * 0x2C1B3C6DU;
    return (bits ^ (bits >> 13U)) * (0x297A2D39U + 0x3C6EF372U * part);
  }

 private:
  static OCTAVO_PORTABLE float multiply_add(float a, float b, float c) {
#ifdef __CUDA_ARCH__
    return fmaf(a, b, c);
#else
    return a * b + c;  // fmaf is a slow call where the processor lacks it
#endif
  }

  // On the device within a few last places, since exact roots and quotients would cost more than the memory traffic.
  [[nodiscard]] OCTAVO_PORTABLE float direction(float first, float second) const {
#ifdef __CUDA_ARCH__
    float root;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(second));
    return __fdividef(first, root * correction_ + eps_);
#else
    return first / (sqrtf(second) * correction_ + eps_);
#endif
  }

  float gain_, rate_, early_decay_, shrink_, beta1_, beta2_, eps_, share_, correction_ = 1;
  bool nesterov_;
  uint32_t step_ = 0;
};

// How Adam's state is narrowed. It is rounded at random, since a step's change is often below half of the last place:
// rounded to nearest, a second moment with beta 0.999 would never decay.
class Narrowing {
 public:
  OCTAVO_PORTABLE explicit Narrowing(DType dtype)
      : dropped_(dtype == DType::kBFloat16 ? 16 : (dtype == DType::kFloat16 ? 13 : 20)) {}

  // The power of two that brings an amax, even if rounded up, below 2^15 in FP16 or 2^8 in E4M3. Decoded values never
  // give a larger one, so saving and loading them loses nothing.
  [[nodiscard]] OCTAVO_PORTABLE float scale_inv(uint32_t amax_bits) const {
    const uint32_t exponent = lesser((amax_bits + (1U << dropped_) - 1) >> 23U, 255U), top = dropped_ == 13 ? 14 : 7;
    return from_bits((greater(exponent, top + 1) - top) << 23U);
  }

  // A second moment that became 0 beside a first that did not would make a huge step.
  [[nodiscard]] OCTAVO_PORTABLE float scaled(Part part, float value, float scale) const {
    const float smallest = dropped_ == 13 ? 0x1p-24F : 0x1p-9F;
    return part == kSecond && value > 0 ? greater(value * scale, smallest) : value * scale;
  }

  [[nodiscard]] OCTAVO_PORTABLE float round(float value, uint32_t noise) const {
    return is_finite(value) ? from_bits((to_bits(value) + (noise >> (32 - dropped_))) & (~0U << dropped_)) : value;
  }

 private:
  uint32_t dropped_;  // of FP32's bits
};

// How far a master in FP16 may lie from the value that its parameter was rounded from: one last place.
OCTAVO_PORTABLE float master_slack(float master, float scale_inv) {
  return greater(fabsf(master) * 0x1p-10F, scale_inv * 0x1p-24F);
}

// `least` and `most` are the master less and plus its slack, rounded to the parameter's dtype.
OCTAVO_PORTABLE float followed(float master, float param, float least, float most) {
  return least <= param && param <= most ? master : param;
}

// A zero that was written over the parameter has no bits to borrow from: the old remainder would make it a NaN.
OCTAVO_PORTABLE float join_remainder(float param, uint32_t remainder) {
  const auto difference = static_cast<int16_t>(remainder);
  const bool is_stale = magnitude_bits(param) == 0 && difference < 0;
  return is_stale ? param : from_bits(to_bits(param) + static_cast<uint32_t>(difference));
}

// The parameter of a master whose low half is the remainder. Ties round away from zero, which keeps that in range.
OCTAVO_PORTABLE float without_remainder(float master) {
  return is_finite(master) ? from_bits((to_bits(master) + 0x8000U) & 0xFFFF0000U) : master;
}

void run(Cpu, const RowNormsArgs& args);
void run(Cuda, const RowNormsArgs& args);
void run(Cpu, const UpdateArgs& args);
void run(Cuda, const UpdateArgs& args);

// Calls body.operator()<kRule>().
template <class Body>
void with_rule(Rule rule, const Body& body) {
  if (rule == Rule::kAdam) return body.template operator()<Rule::kAdam>();
  if (rule == Rule::kSgd) return body.template operator()<Rule::kSgd>();
  if (rule == Rule::kMomentum) return body.template operator()<Rule::kMomentum>();
  body.template operator()<Rule::kScale>();
}

}  // namespace octavo
