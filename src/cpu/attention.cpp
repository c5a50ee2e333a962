// Attention in tiles of kTile keys by kTile queries, in FP32, skipping the tiles outside the band.
//
// Scores are held as [keys, queries], so the softmax runs down the columns, one query to a lane, and no key or value
// is ever transposed. Forward, with m the running maximum and l the running sum of a query:
//   p = exp(s - m),  l += sum(p),  o += dropout(p)^T * v,  both rescaled whenever m grows.
// Backward, with delta = sum(d_o * o) over a query's channels:
//   p = exp(s - lse),  ds = p * (dropout(v * d_o^T) - delta) * scale,
//   dv += dropout(p) * d_o,  dk += ds * q,  dq += ds^T * k.
#include "kernels/attention.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/simd.h"
#include "cpu/tile.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kTile = 64;
using PerQuery = std::array<float, kTile>;

// Up to kTile consecutive positions of one head.
struct Positions {
  Positions(int64_t batch, int64_t head, int64_t first, int64_t length)
      : batch(batch), head(head), first(first), count(lesser(kTile, length - first)) {}

  [[nodiscard]] int64_t in(const HeadStrides& strides) const { return strides.at(batch, first, head); }

  int64_t batch, head, first, count;
};

void load_head(Tile& tile, DType dtype, const void* data, const HeadStrides& strides, Positions at, int64_t size) {
  tile.load(dtype, data, at.in(strides), strides.position, at.count, size);
}

void store_head(const Tile& tile, DType dtype, void* data, const HeadStrides& strides, Positions at) {
  tile.store(dtype, data, at.in(strides), strides.position);
}

template <class Body>
void for_each_visible_tile(const AttentionProblem& problem, Positions queries, const Body& body) {
  const int64_t begin = greater<int64_t>(problem.band.first_key(queries.first), 0);
  const int64_t end = lesser(problem.band.last_key(queries.first + queries.count - 1) + 1, problem.keys);
  if (begin >= end) return;
  for (int64_t key = begin / kTile * kTile; key < end; key += kTile) {
    body(Positions(queries.batch, problem.group_of(queries.head), key, problem.keys));
  }
}

// k * q^T * scale, and -Inf outside the band.
void score(const AttentionProblem& problem, const Tile& k, const Tile& q_transposed, Positions keys, Positions queries,
           Tile& scores) {
  scores.zeros(keys.count, queries.count);
  scores.add_product(k, q_transposed);
  auto column = [&](int64_t query) { return static_cast<int>(std::clamp<int64_t>(query - queries.first, -1, kTile)); };
  for (int64_t j = 0; j < keys.count; ++j) {
    const int first = column(problem.band.first_query(keys.first + j));
    const int last = column(problem.band.last_query(keys.first + j));
    vectorized(
        [=, s = scores.row(j), scale = problem.scale, count = static_cast<int>(queries.count)](auto /*vectors*/) {
          for (int i = 0; i < count; ++i) s[i] = i < first || i > last ? -kInfinity : s[i] * scale;
        });
  }
}

void draw_factors(const AttentionProblem& problem, const Dropout& dropout, Positions keys, Positions queries,
                  Tile& factors) {
  factors.reshape(keys.count, queries.count);
  const int64_t row = problem.row(queries.batch, queries.head, queries.first);
  for (int64_t j = 0; j < keys.count; j += 4) {
    const std::array rows{factors.row(j), factors.row(j + 1), factors.row(j + 2), factors.row(j + 3)};
    for_each(queries.count, [=, quad = (keys.first + j) / 4](int64_t i) {
      const RandomBits bits = dropout.draw(row + i, quad);
      for (size_t word = 0; word < 4; ++word) rows[word][i] = dropout.factor(bits.word[word]);
    });
  }
}

void apply_factors(const Tile& factors, Tile& tile) {
  for (int64_t j = 0; j < tile.rows(); ++j) {
    for_each(tile.columns(), [to = tile.row(j), by = factors.row(j)](int64_t i) { to[i] *= by[i]; });
  }
}

// s = exp(s - offset) for each query's offset. That is -Inf only where every score is, and those must give 0.
void exponentiate(const float* offsets, Tile& scores) {
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for_each(scores.columns(),
             [=, s = scores.row(j)](int64_t i) { s[i] = exponential(s[i] - greater(offsets[i], -kLargestFloat)); });
  }
}

// Turns scores into unnormalized probabilities, and brings the sums so far to the new maximum.
void advance_softmax(Tile& scores, PerQuery& maxima, PerQuery& sums, Tile& o) {
  const int64_t count = scores.columns();
  PerQuery decay = maxima;
  float* const m = maxima.data();
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for_each(count, [=, s = scores.row(j)](int64_t i) { m[i] = greater(m[i], s[i]); });
  }
  for_each(count, [=, d = decay.data()](int64_t i) { d[i] = exponential(d[i] - greater(m[i], -kLargestFloat)); });
  for (int64_t i = 0; i < count; ++i) {
    sums[i] *= decay[i];
    for_each(o.columns(), [row = o.row(i), factor = decay[i]](int64_t c) { row[c] *= factor; });
  }
  exponentiate(m, scores);
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for_each(count, [l = sums.data(), p = scores.row(j)](int64_t i) { l[i] += p[i]; });
  }
}

void attend(const AttentionArgs& args, Positions queries) {
  const AttentionProblem& problem = args.problem;
  thread_local Tile q, q_transposed, k, v, scores, factors, o;
  load_head(q, problem.dtype, args.q, problem.q, queries, problem.qk_size);
  q_transposed.transpose_of(q);
  o.zeros(queries.count, problem.v_size);
  PerQuery maxima{}, sums{};
  maxima.fill(-kInfinity);
  for_each_visible_tile(problem, queries, [&](Positions keys) {
    load_head(k, problem.dtype, args.k, problem.k, keys, problem.qk_size);
    load_head(v, problem.dtype, args.v, problem.v, keys, problem.v_size);
    score(problem, k, q_transposed, keys, queries, scores);
    advance_softmax(scores, maxima, sums, o);
    if (args.dropout.seed != nullptr) {
      draw_factors(problem, args.dropout, keys, queries, factors);
      apply_factors(factors, scores);
    }
    o.add_transposed_product(scores, v);
  });
  for (int64_t i = 0; i < queries.count; ++i) {
    for_each(o.columns(), [row = o.row(i), sum = sums[i]](int64_t c) { row[c] = sum == 0 ? 0 : row[c] / sum; });
    if (args.lse == nullptr) continue;
    args.lse[problem.row(queries.batch, queries.head, queries.first + i)] = maxima[i] + logf(sums[i]);
  }
  store_head(o, problem.dtype, args.o, problem.o, queries);
}

struct KeyGradients {
  Tile dk, dv;
};

// Writes these queries' gradient, and adds their share to the gradients of their group's tiles of keys.
void attend_backward(const AttentionBackwardArgs& args, Positions queries, std::vector<KeyGradients>& gradients) {
  const AttentionProblem& problem = args.problem;
  thread_local Tile q, q_transposed, o, d_o, d_o_transposed, k, v, p, ds, factors, dq;
  load_head(q, problem.dtype, args.q, problem.q, queries, problem.qk_size);
  load_head(o, problem.dtype, args.o, problem.o, queries, problem.v_size);
  load_head(d_o, problem.dtype, args.d_o, problem.o, queries, problem.v_size);
  q_transposed.transpose_of(q);
  d_o_transposed.transpose_of(d_o);
  dq.zeros(queries.count, problem.qk_size);
  PerQuery deltas{};
  for (int64_t i = 0; i < queries.count; ++i) {
    deltas[i] =
        static_cast<float>(sum_of(problem.v_size, [x = o.row(i), y = d_o.row(i)](int64_t c) { return x[c] * y[c]; }));
  }
  const bool drops = args.dropout.seed != nullptr;
  for_each_visible_tile(problem, queries, [&](Positions keys) {
    load_head(k, problem.dtype, args.k, problem.k, keys, problem.qk_size);
    load_head(v, problem.dtype, args.v, problem.v, keys, problem.v_size);
    score(problem, k, q_transposed, keys, queries, p);
    exponentiate(args.lse + problem.row(queries.batch, queries.head, queries.first), p);
    ds.zeros(keys.count, queries.count);
    ds.add_product(v, d_o_transposed);
    if (drops) {
      draw_factors(problem, args.dropout, keys, queries, factors);
      apply_factors(factors, ds);
    }
    for (int64_t j = 0; j < keys.count; ++j) {
      for_each(queries.count, [d = ds.row(j), weight = p.row(j), delta = deltas.data(),
                               scale = problem.scale](int64_t i) { d[i] = weight[i] * (d[i] - delta[i]) * scale; });
    }
    if (drops) apply_factors(factors, p);
    KeyGradients& sums = gradients[keys.first / kTile];
    sums.dv.add_product(p, d_o);
    sums.dk.add_product(ds, q);
    dq.add_transposed_product(ds, k);
  });
  store_head(dq, problem.dtype, args.dq, problem.dq, queries);
}

// One task sums all that reaches a group's keys, which fixes the order of the sums.
void group_backward(const AttentionBackwardArgs& args, int64_t batch, int64_t group) {
  const AttentionProblem& problem = args.problem;
  std::vector<KeyGradients> gradients(ceil_div(problem.keys, kTile));
  for (int64_t key = 0; key < problem.keys; key += kTile) {
    const Positions keys(batch, group, key, problem.keys);
    gradients[key / kTile].dk.zeros(keys.count, problem.qk_size);
    gradients[key / kTile].dv.zeros(keys.count, problem.v_size);
  }
  const int64_t heads = problem.heads / problem.groups;
  for (int64_t head = group * heads; head < (group + 1) * heads; ++head) {
    for (int64_t query = 0; query < problem.queries; query += kTile) {
      attend_backward(args, Positions(batch, head, query, problem.queries), gradients);
    }
  }
  for (int64_t key = 0; key < problem.keys; key += kTile) {
    const Positions keys(batch, group, key, problem.keys);
    store_head(gradients[key / kTile].dk, problem.dtype, args.dk, problem.dk, keys);
    store_head(gradients[key / kTile].dv, problem.dtype, args.dv, problem.dv, keys);
  }
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const AttentionArgs& args) {
  const AttentionProblem& problem = args.problem;
  const int64_t tiles = ceil_div(problem.queries, cpu::kTile);
  parallel_for(problem.batch * problem.heads * tiles, [&](int64_t task) {
    const int64_t head = task / tiles;
    cpu::attend(args, {head / problem.heads, head % problem.heads, task % tiles * cpu::kTile, problem.queries});
  });
}

void run(Cpu /*cpu*/, const AttentionBackwardArgs& args) {
  const int64_t groups = args.problem.groups;
  parallel_for(args.problem.batch * groups,
               [&](int64_t task) { cpu::group_backward(args, task / groups, task % groups); });
}

}  // namespace octavo
