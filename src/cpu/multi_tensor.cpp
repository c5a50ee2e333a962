#include "cpu/multi_tensor.h"

#include <array>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kRun = 1024;

double sum_squares(const RowNormsArgs::Entry& entry, int64_t part) {
  const int64_t row = part / entry.parts, begin = part % entry.parts * entry.part_length();
  const int64_t end = lesser(begin + entry.part_length(), entry.length);
  std::array<float, kRun> values;
  double sum = 0;
  for (int64_t start = begin; start < end; start += kRun) {
    const int64_t count = lesser(kRun, end - start);
    load(entry.dtype, entry.data, row * entry.length + start, count, values.data());
    sum += sum_of(count, [x = values.data()](int64_t i) { return static_cast<double>(x[i]) * x[i]; });
  }
  return sum;
}

// One block of one entry, decoded. An absent part is zeros.
template <Rule kRule>
class Block {
 public:
  Block(const UpdateSettings& args, const UpdateEntry& entry, const Update<kRule>& update, int64_t start)
      : args_(args),
        entry_(entry),
        update_(update),
        start_(start),
        count_(lesser(UpdateArgs::kBlock, entry.elements - start)) {}

  void step() {
    read(kGradient), read(kFirst), read(kSecond);
    const bool has_master = entry_.data[kMaster] != nullptr, has_remainder = has_master && args_.has_remainder();
    if (Update<kRule>::kReadsParam) read(has_master && !has_remainder ? kMaster : kParam);
    float* param = values_[has_master && !has_remainder ? kMaster : kParam];
    auto* remainders = has_remainder ? static_cast<uint16_t*>(entry_.data[kMaster]) + start_ : nullptr;
    if (has_remainder) for_each(count_, [=](int64_t i) { param[i] = join_remainder(param[i], remainders[i]); });
    if (args_.follow_param && has_master && !has_remainder && entry_.data[kParam] != nullptr) follow_param();
    if (args_.overflow != nullptr && !is_finite(from_bits(largest_magnitude(values_[kGradient], count_, 0)))) {
      __atomic_store_n(args_.overflow, 1, __ATOMIC_RELAXED);
    }
    vectorized([update = update_, param, all = values_, count = count_](auto /*vectors*/) {
      const Update<kRule> own = update;  // which no store can change
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) own(all[kGradient][i], param[i], all[kFirst][i], all[kSecond][i]);
    });
    if (has_remainder) {
      for_each(count_, [=](int64_t i) {
        remainders[i] = is_finite(param[i]) ? static_cast<uint16_t>(to_bits(param[i])) : 0;
        param[i] = without_remainder(param[i]);
      });
    }
    if (entry_.data[kParam] != nullptr) store(args_.dtypes[kParam], entry_.data[kParam], start_, count_, param);
    if (!has_remainder) write(kMaster);
    write(kFirst), write(kSecond);
  }

 private:
  [[nodiscard]] float* scale_inv(Part part) const {
    float* all = part >= kMaster ? entry_.scale_invs[part - kMaster] : nullptr;
    return all != nullptr ? all + start_ / UpdateArgs::kBlock : nullptr;
  }

  void read(Part part) {
    if (entry_.data[part] == nullptr) return;
    load(args_.dtypes[part], entry_.data[part], start_, count_, values_[part]);
    if (const float* by = scale_inv(part)) for_each(count_, [x = values_[part], by = *by](int64_t i) { x[i] *= by; });
  }

  void round_like_param(const float* values, float* rounded) const {
    std::array<float, UpdateArgs::kBlock> codes;
    store(args_.dtypes[kParam], codes.data(), 0, count_, values);
    load(args_.dtypes[kParam], codes.data(), 0, count_, rounded);
  }

  void follow_param() {
    read(kParam);
    float* master = values_[kMaster];
    std::array<float, UpdateArgs::kBlock> lower, upper;
    float *least = lower.data(), *most = least;
    if (const float* by = scale_inv(kMaster)) {
      most = upper.data();
      for_each(count_, [=, by = *by](int64_t i) {
        const float slack = master_slack(master[i], by);
        least[i] = master[i] - slack, most[i] = master[i] + slack;
      });
      round_like_param(least, least), round_like_param(most, most);
    } else {
      round_like_param(master, least);
    }
    for_each(count_,
             [=, param = values_[kParam]](int64_t i) { master[i] = followed(master[i], param[i], least[i], most[i]); });
  }

  void write(Part part) {
    if (entry_.data[part] == nullptr) return;
    const DType dtype = args_.dtypes[part];
    float* x = values_[part];
    if (kRule == Rule::kAdam && dtype != DType::kFloat32) {
      const Narrowing narrowing(dtype);
      if (float* by = scale_inv(part)) {
        *by = narrowing.scale_inv(largest_magnitude(x, count_, 0));
        for_each(count_, [=, scale = 1 / *by](int64_t i) { x[i] = narrowing.scaled(part, x[i], scale); });
      }
      for_each(count_, [=, update = update_, start = start_](int64_t i) {
        x[i] = narrowing.round(x[i], update.noise(part, start + i));
      });
    }
    if (dtype == DType::kE4M3) return cast(dtype, x, count_, 1, static_cast<uint8_t*>(entry_.data[part]) + start_);
    store(dtype, entry_.data[part], start_, count_, x);
  }

  const UpdateSettings& args_;
  const UpdateEntry& entry_;
  const Update<kRule>& update_;
  int64_t start_, count_;
  float values_[kParts][UpdateArgs::kBlock] = {};
};

}  // namespace

// Never inlined, since the compiler might fuse other operations in each copy.
[[gnu::noinline]] void update_range(const UpdateSettings& settings, const UpdateEntry& entry, int64_t begin,
                                    int64_t end) {
  with_rule(settings.rule, [&]<Rule kRule>() {
    const Update<kRule> update(settings, entry);
    for (int64_t start = begin; start < end; start += UpdateArgs::kBlock) {
      Block<kRule>(settings, entry, update, start).step();
    }
  });
}

}  // namespace cpu

void run(Cpu /*cpu*/, const RowNormsArgs& args) {
  using Entry = RowNormsArgs::Entry;
  parallel_for(args.parts, [&](int64_t part) {
    const Entry& entry = find_entry(args.entries, args.count, &Entry::first_part, part);
    args.sums[part] = cpu::sum_squares(entry, part - entry.first_part);
  });
  for (int64_t row = 0; row < args.rows; ++row) {
    const Entry& entry = find_entry(args.entries, args.count, &Entry::first_row, row);
    const double* sums = args.sums + entry.first_part + (row - entry.first_row) * entry.parts;
    args.norms[row] = static_cast<float>(std::sqrt(cpu::sum_of(entry.parts, [=](int64_t i) { return sums[i]; })));
  }
}

void run(Cpu /*cpu*/, const UpdateArgs& args) {
  if (args.skips()) return;
  parallel_for(args.chunks, [&](int64_t chunk) {
    const auto& entry = find_entry(args.entries, args.count, &UpdateEntry::first_chunk, chunk);
    const int64_t begin = (chunk - entry.first_chunk) * UpdateArgs::kChunk;
    cpu::update_range(args, entry, begin, lesser(begin + UpdateArgs::kChunk, entry.elements));
  });
}

}  // namespace octavo
