// Attention in tiles of kTile keys by kTile queries, in FP32, skipping the tiles outside the band.
//
// Scores are held as [keys, queries], so the softmax runs down the columns, one query to a lane, and no key or value
// is ever transposed. Forward, with m the running maximum and l the running sum of a query:
//   p = exp(s - m),  l += sum(p),  o += dropout(p)^T * v,  both rescaled whenever m grows.
// Backward, with delta = sum(d_o * o) over a query's channels:
//   p = exp(s - lse),  ds = p * (dropout(v * d_o^T) - delta) * scale,
//   dv += dropout(p) * d_o,  dk += ds * q,  dq += ds^T * k,  where ds also takes the derivative of a cap.
#include "contracts/attention.h"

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

// Up to kTile consecutive positions of one head, numbered within their sequence.
struct Positions {
  Positions(int64_t batch, Span span, int64_t head, int64_t first)
      : batch(batch), start(span.start), head(head), first(first), count(lesser(kTile, span.length - first)) {}

  [[nodiscard]] int64_t in(const HeadStrides& strides) const { return strides.at(batch, start + first, head); }

  int64_t batch, start, head, first, count;
};

void load_head(Tile& tile, DType dtype, const void* data, const HeadStrides& strides, Positions at, int64_t size) {
  tile.load(dtype, data, at.in(strides), strides.position, at.count, size);
}

void store_head(const Tile& tile, DType dtype, void* data, const HeadStrides& strides, Positions at) {
  tile.store(dtype, data, at.in(strides), strides.position);
}

PerQuery load_rows(const AttentionProblem& problem, const float* data, Positions queries) {
  PerQuery values{};
  for (int64_t i = 0; i < queries.count; ++i) values[i] = data[queries.in(problem.rows) + i * problem.rows.position];
  return values;
}

template <class Body>
void for_each_visible_tile(const AttentionProblem& problem, const Sequence& sequence, Positions queries,
                           const Body& body) {
  const int64_t begin = greater<int64_t>(sequence.band.first_key(queries.first), 0);
  const int64_t end =
      lesser<int64_t>(sequence.band.last_key(queries.first + queries.count - 1) + 1, sequence.keys.length);
  if (begin >= end) return;
  for (int64_t key = begin / kTile * kTile; key < end; key += kTile) {
    body(Positions(sequence.index, sequence.keys, problem.group_of(queries.head), key));
  }
}

void cap_scores(float softcap, Tile& scores, Tile& derivatives) {
  derivatives.reshape(scores.rows(), scores.columns());
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for (int64_t i = 0; i < scores.columns(); ++i) {
      float& s = scores.row(j)[i];
      if (s != -kInfinity) s = capped(s, softcap);
      derivatives.row(j)[i] = cap_derivative(s, softcap);
    }
  }
}

// cap(k * q^T * scale) with its terms, and -Inf outside the band. `derivatives` are those of a cap, if there is one.
void score(const AttentionInputs& inputs, const Sequence& sequence, const Tile& k, const Tile& q_transposed,
           Positions keys, Positions queries, Tile& scores, Tile& derivatives) {
  const AttentionProblem& problem = inputs.problem;
  scores.zeros(keys.count, queries.count);
  scores.add_product(k, q_transposed);
  auto column = [&](int64_t query) { return static_cast<int>(std::clamp<int64_t>(query - queries.first, -1, kTile)); };
  for (int64_t j = 0; j < keys.count; ++j) {
    const int first = column(sequence.band.first_query(keys.first + j));
    const int last = column(sequence.band.last_query(keys.first + j));
    vectorized(
        [=, s = scores.row(j), scale = problem.scale, count = static_cast<int>(queries.count)](auto /*vectors*/) {
          for (int i = 0; i < count; ++i) s[i] = i < first || i > last ? -kInfinity : s[i] * scale;
        });
  }
  if (problem.softcap != 0) cap_scores(problem.softcap, scores, derivatives);
  if (!inputs.has_terms()) return;
  const float slope = inputs.slope(sequence.index, queries.head);
  for (int64_t i = 0; i < queries.count; ++i) {
    for (int64_t j = 0; j < keys.count; ++j) {
      float& s = scores.row(j)[i];
      s = with_term(s, inputs.term(sequence, queries.head, slope, queries.first + i, keys.first + j));
    }
  }
}

void draw_factors(const Dropout& dropout, Positions keys, Positions queries, Tile& factors) {
  factors.reshape(keys.count, queries.count);
  const ScoreDropout mask = dropout.of_head(queries.batch, queries.head);
  for (int64_t j = 0; j < keys.count; ++j) {
    for_each(queries.count, [=, row = factors.row(j)](int64_t i) {
      row[i] = dropout.factor(mask.bits(queries.first + i, keys.first + j));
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
void online_softmax(Tile& scores, PerQuery& maxima, PerQuery& row_sums, Tile& o) {
  const int64_t count = scores.columns();
  PerQuery rescale = maxima;
  float* const m = maxima.data();
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for_each(count, [=, s = scores.row(j)](int64_t i) { m[i] = greater(m[i], s[i]); });
  }
  for_each(count, [=, d = rescale.data()](int64_t i) { d[i] = exponential(d[i] - greater(m[i], -kLargestFloat)); });
  for (int64_t i = 0; i < count; ++i) {
    row_sums[i] *= rescale[i];
    for_each(o.columns(), [row = o.row(i), factor = rescale[i]](int64_t c) { row[c] *= factor; });
  }
  exponentiate(m, scores);
  for (int64_t j = 0; j < scores.rows(); ++j) {
    for_each(count, [l = row_sums.data(), p = scores.row(j)](int64_t i) { l[i] += p[i]; });
  }
}

void attend(const AttentionArgs& args, const Sequence& sequence, Positions queries) {
  const AttentionProblem& problem = args.problem;
  thread_local Tile q, q_transposed, k, v, scores, factors, o;
  load_head(q, problem.dtype, args.q, problem.q, queries, problem.qk_size);
  q_transposed.transpose_of(q);
  o.zeros(queries.count, problem.v_size);
  PerQuery maxima{}, row_sums{};
  maxima.fill(-kInfinity);
  for_each_visible_tile(problem, sequence, queries, [&](Positions keys) {
    load_head(k, problem.dtype, args.k, problem.k, keys, problem.qk_size);
    load_head(v, problem.dtype, args.v, problem.v, keys, problem.v_size);
    score(args, sequence, k, q_transposed, keys, queries, scores, factors);
    online_softmax(scores, maxima, row_sums, o);
    if (args.dropout.seed != nullptr) {
      draw_factors(args.dropout, keys, queries, factors);
      apply_factors(factors, scores);
    }
    o.add_transposed_product(scores, v);
  });
  for (int64_t i = 0; i < queries.count; ++i) {
    for_each(o.columns(), [row = o.row(i), sum = row_sums[i]](int64_t c) { row[c] = sum == 0 ? 0 : row[c] / sum; });
    const int64_t row = args.row(sequence, queries.head, queries.first + i);
    args.lse[row] = maxima[i] + logf(row_sums[i]);
    if (args.corrections != nullptr) args.corrections[row] = lse_correction(args.lse[row], maxima[i], row_sums[i]);
    if (args.maxima != nullptr) args.maxima[row] = std::isnan(row_sums[i]) ? row_sums[i] : maxima[i];
  }
  store_head(o, problem.dtype, args.o, problem.o, queries);
}

// What the backward pass knows of a tile of queries and a tile of keys.
struct TilePair {
  Tile q, d_o, k, p, ds, cap_derivatives;
};

// Calls use(keys, meeting) for each visible tile of keys, with p after dropout and ds multiplied by `factor`.
template <class Use>
void differentiate(const GradientInputs& args, const Sequence& sequence, Positions queries, float factor,
                   const Use& use) {
  const AttentionProblem& problem = args.problem;
  thread_local TilePair pair;
  thread_local Tile q_transposed, d_o_transposed, v, factors;
  Tile &p = pair.p, &ds = pair.ds;
  load_head(pair.q, problem.dtype, args.q, problem.q, queries, problem.qk_size);
  load_head(pair.d_o, problem.dtype, args.d_o, problem.o, queries, problem.v_size);
  q_transposed.transpose_of(pair.q);
  d_o_transposed.transpose_of(pair.d_o);
  const PerQuery lse = load_rows(problem, args.lse, queries), deltas = load_rows(problem, args.deltas, queries);
  const bool drops = args.dropout.seed != nullptr;
  for_each_visible_tile(problem, sequence, queries, [&](Positions keys) {
    load_head(pair.k, problem.dtype, args.k, problem.k, keys, problem.qk_size);
    load_head(v, problem.dtype, args.v, problem.v, keys, problem.v_size);
    score(args, sequence, pair.k, q_transposed, keys, queries, p, pair.cap_derivatives);
    exponentiate(lse.data(), p);
    ds.zeros(keys.count, queries.count);
    ds.add_product(v, d_o_transposed);
    if (drops) {
      draw_factors(args.dropout, keys, queries, factors);
      apply_factors(factors, ds);
    }
    for (int64_t j = 0; j < keys.count; ++j) {
      for_each(queries.count, [d = ds.row(j), weight = p.row(j), delta = deltas.data(), factor](int64_t i) {
        d[i] = weight[i] * (d[i] - delta[i]) * factor;
      });
    }
    if (drops) apply_factors(factors, p);
    use(keys, pair);
  });
}

// One task sums all that reaches a group's keys, which fixes the order of the sums.
void group_backward(const AttentionBackwardArgs& args, const Sequence& sequence, int64_t group) {
  const AttentionProblem& problem = args.problem;
  const int64_t tiles = ceil_div(sequence.keys.length, kTile);
  auto keys_of = [&](int64_t tile) { return Positions(sequence.index, sequence.keys, group, tile * kTile); };
  std::vector<Tile> dk(tiles), dv(tiles);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    dk[tile].zeros(keys_of(tile).count, problem.qk_size);
    dv[tile].zeros(keys_of(tile).count, problem.v_size);
  }
  Tile dq;
  const int64_t heads = sequence.queries.length > 0 ? problem.heads / problem.groups : 0;
  for (int64_t head = group * heads; head < (group + 1) * heads; ++head) {
    for (int64_t query = 0; query < sequence.queries.length; query += kTile) {
      const Positions queries(sequence.index, sequence.queries, head, query);
      dq.zeros(queries.count, problem.qk_size);
      differentiate(args, sequence, queries, problem.scale, [&](Positions keys, TilePair& pair) {
        if (problem.softcap != 0) apply_factors(pair.cap_derivatives, pair.ds);
        dv[keys.first / kTile].add_product(pair.p, pair.d_o);
        dk[keys.first / kTile].add_product(pair.ds, pair.q);
        dq.add_transposed_product(pair.ds, pair.k);
      });
      store_head(dq, problem.dtype, args.dq, problem.dq, queries);
    }
  }
  for (int64_t tile = 0; tile < tiles; ++tile) {
    store_head(dk[tile], problem.dtype, args.dk, problem.dk, keys_of(tile));
    store_head(dv[tile], problem.dtype, args.dv, problem.dv, keys_of(tile));
  }
}

// One task owns a tile of the bias's queries.
void bias_backward(const BiasGradientArgs& args, int64_t own_b, int64_t own_head, int64_t first) {
  auto at = [&](int64_t i, int64_t key) -> float& {
    return args.d_bias[args.strides.at(own_b, own_head, first + i, key)];
  };
  for (int64_t i = 0; i < lesser(kTile, args.problem.queries - first); ++i) {
    for (int64_t key = 0; key < args.problem.keys; ++key) at(i, key) = 0;
  }
  args.for_each_sharer(own_b, own_head, [&](const Sequence& sequence, int64_t head) {
    const Positions queries(sequence.index, sequence.queries, head, first);
    if (queries.count <= 0) return;
    differentiate(args, sequence, queries, args.problem.bias_scale, [&](Positions keys, const TilePair& pair) {
      for (int64_t i = 0; i < queries.count; ++i) {
        for (int64_t j = 0; j < keys.count; ++j) at(i, keys.first + j) += pair.ds.row(j)[i];
      }
    });
  });
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const AttentionArgs& args) {
  std::vector<std::array<int64_t, 2>> tiles;  // a sequence and its first query
  for (int64_t b = 0; b < args.problem.batch; ++b) {
    for (int64_t query = 0; query < args.sequence(b).queries.length; query += cpu::kTile) tiles.push_back({b, query});
  }
  const auto count = static_cast<int64_t>(tiles.size());
  parallel_for(args.problem.heads * count, [&](int64_t task) {
    const auto [b, query] = tiles[task % count];
    const Sequence sequence = args.sequence(b);
    cpu::attend(args, sequence, {b, sequence.queries, task / count, query});
  });
}

void run(Cpu /*cpu*/, const AttentionBackwardArgs& args) {
  const int64_t groups = args.problem.groups;
  parallel_for(args.problem.batch * groups,
               [&](int64_t task) { cpu::group_backward(args, args.sequence(task / groups), task % groups); });
}

void run(Cpu /*cpu*/, const BiasGradientArgs& args) {
  const int64_t tiles = ceil_div(args.problem.queries, cpu::kTile);
  parallel_for(args.bias_batch * args.bias_heads * tiles, [&](int64_t task) {
    const int64_t head = task / tiles;
    cpu::bias_backward(args, head / args.bias_heads, head % args.bias_heads, task % tiles * cpu::kTile);
  });
}

}  // namespace octavo
