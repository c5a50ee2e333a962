// Choosing each token's experts, sorting the choices by expert, and the loss that balances them. All in FP32.
#pragma once

#include "contracts/tasks.h"
#include "formats/element.h"

namespace octavo {

enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct Routing {
  Scoring scoring;
  bool pre_softmax;
  int topk;
  int groups,
      group_topk;  // for group-limited routing, of which a group is a run of experts; both 0 to choose among all
  float factor;
  int group_best;   // how many of a group's best experts add up to its rank
  bool normalizes;  // the chosen scores are divided by their sum, as a softmax's always are
};

// One token. An expert's score is exp(logit - shift) or a function of its logit, and its probability is that over the
// sum for all experts, for the chosen ones, or for none.
struct TokenScores {
  Routing routing;
  int width;
  DType dtype;
  const void* logits;
  int32_t* chosen;

  // Scores, and what divides them.
  struct Shares {
    float shift = 0, total = 1;
  };

  [[nodiscard]] OCTAVO_PORTABLE bool is_softmax() const { return routing.scoring == Scoring::kSoftmax; }
  [[nodiscard]] OCTAVO_PORTABLE bool divides_by_all() const { return is_softmax() && routing.pre_softmax; }
  [[nodiscard]] OCTAVO_PORTABLE bool divides() const { return is_softmax() || routing.normalizes; }
  [[nodiscard]] OCTAVO_PORTABLE float logit(int expert) const { return load_element(dtype, logits, expert); }

  [[nodiscard]] OCTAVO_PORTABLE float share(int expert, Shares shares) const {
    const float x = logit(expert);
    if (routing.scoring == Scoring::kSqrtSoftplus) return sqrtf(x > 20 ? x : log1pf(expf(x))) / shares.total;
    return (is_softmax() ? expf(x - shares.shift) : 1 / (1 + expf(-x))) / shares.total;
  }

  // The derivative of that by the logit, with the total held still.
  [[nodiscard]] OCTAVO_PORTABLE float slope(int expert, Shares shares) const {
    if (is_softmax()) return share(expert, shares);
    const float x = logit(expert), score = share(expert, {});
    if (routing.scoring == Scoring::kSigmoid) return score / (1 + expf(x)) / shares.total;
    return score == 0 ? 0 : 0.5F / (1 + expf(-x)) / score / shares.total;
  }

  // Among the listed experts, or without a list among all.
  [[nodiscard]] OCTAVO_PORTABLE Shares among(const int32_t* list, Team team) const {
    const int count = list != nullptr ? routing.topk : width;
    auto expert = [=](int i) { return list != nullptr ? list[i] : i; };
    float shift = -kInfinity, total = 0;
    for (int i = team.lane; i < count && is_softmax(); i += Team::kSize) shift = fmaxf(shift, logit(expert(i)));
    shift = team.largest(shift);
    for (int i = team.lane; i < count; i += Team::kSize) total += share(expert(i), {shift});
    return {shift, team.sum(total) + (is_softmax() ? 0 : 1e-20F)};
  }

  [[nodiscard]] OCTAVO_PORTABLE Shares of_probs(Shares all, Team team) const {
    if (divides_by_all()) return all;
    return divides() ? among(chosen, team) : Shares{};
  }

  // The slot that holds an expert, or -1.
  [[nodiscard]] OCTAVO_PORTABLE int slot_of(int expert) const {
    for (int slot = 0; slot < routing.topk; ++slot) {
      if (chosen[slot] == expert) return slot;
    }
    return -1;
  }
};

// A value and its index as one number that is never 0 or all ones. NaN ranks first, so that it reaches the result,
// and the lower index wins a tie.
struct Rank {
  static constexpr uint32_t kSign = 0x80000000U, kQuietNan = 0x7FC00000U;

  static OCTAVO_PORTABLE uint64_t of(float value, int index) {
    const uint32_t bits = magnitude_bits(value) > to_bits(kInfinity) ? kQuietNan : to_bits(value + 0.0F);
    return uint64_t{bits >= kSign ? ~bits : bits | kSign} << 32U | ~static_cast<uint32_t>(index);
  }
  static OCTAVO_PORTABLE int index(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }
  static OCTAVO_PORTABLE float value(uint64_t rank) {
    const auto bits = static_cast<uint32_t>(rank >> 32U);
    return from_bits(bits >= kSign ? bits & ~kSign : ~bits);
  }

  // The best of some ranks that is worse than `bound`.
  static OCTAVO_PORTABLE uint64_t next(const uint64_t* ranks, int count, uint64_t bound, Team team) {
    uint64_t best = 0;
    for (int i = team.lane; i < count; i += Team::kSize) best = ranks[i] < bound ? greater(best, ranks[i]) : best;
    return team.largest(best);
  }
};

// A task is a token. Each result but `experts` may be null.
struct RouteArgs {
  int64_t tasks;
  Routing routing;
  int width;
  DType dtype;  // of the logits and of dense_probs
  const void* logits;
  const float* bias;  // or null; it moves the choice, and not the probabilities
  uint64_t* ranks;    // scratch, [tokens, width + groups]
  int32_t* experts;   // [tokens, topk], best first
  float* probs;       // [tokens, topk]
  void* dense_probs;  // [tokens, width], like the next two
  uint8_t* map;
  float* scores;  // over the sum for all experts

  // A group ranks by the sum of its best experts. Those of all but the best groups lose their ranks.
  OCTAVO_PORTABLE void keep_best_groups(uint64_t* own, Team team) const {
    const int size = width / routing.groups;
    for (int group = 0; group < routing.groups; ++group) {
      float sum = 0;
      uint64_t rank = ~uint64_t{0};
      for (int i = 0; i < routing.group_best; ++i) {
        rank = Rank::next(own + int64_t{group} * size, size, rank, team);
        sum += Rank::value(rank);
      }
      if (team.lane == 0) own[width + group] = Rank::of(sum, group);
    }
    team.sync();
    uint64_t last = ~uint64_t{0};
    for (int i = 0; i < routing.group_topk; ++i) last = Rank::next(own + width, routing.groups, last, team);
    for (int expert = team.lane; expert < width; expert += Team::kSize) {
      if (own[width + expert / size] < last) own[expert] = 0;
    }
  }

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    const int64_t first = task * width;
    const TokenScores token{routing, width, dtype, static_cast<const char*>(logits) + first * size_of(dtype),
                            experts + task * routing.topk};
    const TokenScores::Shares all = token.among(nullptr, team);
    uint64_t* own = ranks + task * (width + routing.groups);
    for (int expert = team.lane; expert < width; expert += Team::kSize) {
      float merit = token.logit(expert);
      if (!token.is_softmax()) merit = token.share(expert, {}) + (bias != nullptr ? bias[expert] : 0);
      if (token.divides_by_all() && routing.groups > 0) merit = token.share(expert, all);
      own[expert] = Rank::of(merit, expert);
    }
    team.sync();
    if (routing.groups > 0) keep_best_groups(own, team);
    uint64_t rank = ~uint64_t{0};
    for (int slot = 0; slot < routing.topk; ++slot) {
      rank = Rank::next(own, width, rank, team);
      if (team.lane == 0) token.chosen[slot] = Rank::index(rank);
    }
    team.sync();

    const TokenScores::Shares shares = token.of_probs(all, team);
    for (int slot = team.lane; slot < routing.topk && probs != nullptr; slot += Team::kSize) {
      probs[task * routing.topk + slot] = token.share(token.chosen[slot], shares) * routing.factor;
    }
    for (int expert = team.lane; expert < width; expert += Team::kSize) {
      const bool taken = own[expert] >= rank;
      if (map != nullptr) map[first + expert] = taken ? 1 : 0;
      if (scores != nullptr) scores[first + expert] = token.share(expert, all);
      if (dense_probs == nullptr) continue;
      store_element(dtype, dense_probs, first + expert, taken ? token.share(expert, shares) * routing.factor : 0);
    }
  }
};

// Each of the three given gradients may be null.
struct RouteBackwardArgs {
  int64_t tasks;
  Routing routing;
  int width;
  DType dtype, result_dtype;
  const void* logits;
  const int32_t* experts;
  const float* d_probs;
  const void* d_dense_probs;
  const float* d_scores;
  int64_t d_scores_stride;  // 0 if all tokens have the same
  void* d_logits;

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    const int64_t first = task * width;
    const TokenScores token{routing, width, dtype, static_cast<const char*>(logits) + first * size_of(dtype),
                            const_cast<int32_t*>(experts) + task * routing.topk};
    const TokenScores::Shares all = token.among(nullptr, team), shares = token.of_probs(all, team);
    auto of_slot = [&](int slot) {
      if (d_probs != nullptr) return d_probs[task * routing.topk + slot] * routing.factor;
      return load_element(dtype, d_dense_probs, first + token.chosen[slot]) * routing.factor;
    };
    const bool has_probs = d_probs != nullptr || d_dense_probs != nullptr;
    // What each total passes back to the scores that it sums.
    float through_probs = 0, through_scores = 0;
    for (int slot = team.lane; slot < routing.topk && has_probs && token.divides(); slot += Team::kSize) {
      through_probs += of_slot(slot) * token.share(token.chosen[slot], shares);
    }
    for (int expert = team.lane; expert < width && d_scores != nullptr; expert += Team::kSize) {
      through_scores += d_scores[task * d_scores_stride + expert] * token.share(expert, all);
    }
    through_probs = team.sum(through_probs), through_scores = team.sum(through_scores);

    for (int expert = team.lane; expert < width; expert += Team::kSize) {
      const int slot = token.slot_of(expert);
      float gradient = 0;
      if (has_probs && (slot >= 0 || token.divides_by_all())) {
        gradient = ((slot >= 0 ? of_slot(slot) : 0) - through_probs) * token.slope(expert, shares);
      }
      if (d_scores != nullptr) {
        gradient += (d_scores[task * d_scores_stride + expert] - through_scores) * token.slope(expert, all);
      }
      store_element(result_dtype, d_logits, first + expert, gradient);
    }
  }
};

// The next three sort entries, each a token's choice of an expert, by expert and then by their order.
//
// A task counts one expert in one chunk of entries, and numbers those that it finds.
struct TallyArgs {
  static constexpr int64_t kChunk = 128;
  int64_t tasks, width, entries;
  const int32_t* experts;
  int32_t* numbers;  // [entries]
  int32_t* tallies;  // [width, chunks]

  OCTAVO_PORTABLE void perform(int64_t task) const {
    const int64_t chunk = task / width, first = chunk * kChunk;
    const auto expert = static_cast<int32_t>(task % width);
    const auto count = static_cast<int>(lesser(entries - first, kChunk));
    int32_t found = 0;
    // The numbers are stored apart from the loads, which can then be in flight together.
    for (int top = 0; top < count; top += 32) {
      uint32_t hits = 0;
      OCTAVO_UNROLL
      for (int i = 0; i < 32; ++i) hits |= top + i < count && experts[first + top + i] == expert ? 1U << i : 0;
      for (int64_t entry = first + top; hits != 0; hits >>= 1U, ++entry) {
        if ((hits & 1U) != 0) numbers[entry] = found++;
      }
    }
    tallies[expert * ceil_div(entries, kChunk) + chunk] = found;
  }
};

// A task is a row, of which it gives the sum and the sum before each place.
struct ScanArgs {
  int64_t tasks, columns;
  const int32_t* values;
  int32_t* before;
  int32_t* totals;

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    int64_t total = 0;
    for (int64_t i = team.lane; i - team.lane < columns; i += Team::kSize) {
      const int64_t earlier = team.exclusive_scan(total, i < columns ? values[task * columns + i] : 0);
      if (i < columns) before[task * columns + i] = static_cast<int32_t>(earlier);
    }
    if (team.lane == 0) totals[task] = static_cast<int32_t>(total);
  }
};

// A task is an entry. One past the last expert has no row, and a negative one is lost: see contracts/permute.h.
struct PlaceEntriesArgs {
  int64_t tasks, width;
  const int32_t* experts;
  const int32_t* numbers;
  const int32_t* chunk_starts;
  const int32_t* expert_starts;
  int32_t* positions;  // each entry's row
  int32_t* entries;    // each row's entry

  OCTAVO_PORTABLE void perform(int64_t task) const {
    const int64_t expert = experts[task],
                  chunk = expert * ceil_div(tasks, TallyArgs::kChunk) + task / TallyArgs::kChunk;
    if (expert < 0 || expert >= width) {
      positions[task] = expert < 0 ? static_cast<int32_t>(tasks) : -1;
      return;
    }
    positions[task] = expert_starts[expert] + chunk_starts[chunk] + numbers[task];
    entries[positions[task]] = static_cast<int32_t>(task);
  }
};

// With `values` a vector, result = factor * (values . counts). With a scalar, result = factor * values * counts.
// A negative count gives NaN.
struct WeighCountsArgs {
  int64_t tasks = 1;
  int64_t width;
  bool sums;
  double factor;
  const float* values;
  const void* counts;
  DType counts_dtype;
  float* result;

  [[nodiscard]] OCTAVO_PORTABLE double count(int64_t expert) const {
    if (counts_dtype == DType::kInt32) return static_cast<const int32_t*>(counts)[expert];
    if (counts_dtype == DType::kInt64) return static_cast<double>(static_cast<const int64_t*>(counts)[expert]);
    return load_element(counts_dtype, counts, expert);
  }

  OCTAVO_PORTABLE void perform(int64_t /*task*/, Team team) const {
    double sum = 0;
    for (int64_t expert = team.lane; expert < width; expert += Team::kSize) {
      const double term = count(expert) < 0 ? NAN : factor * values[sums ? expert : 0] * count(expert);
      if (!sums) result[expert] = static_cast<float>(term);
      sum += term;
    }
    sum = team.sum(sum);
    if (sums && team.lane == 0) *result = static_cast<float>(sum);
  }
};

}  // namespace octavo
