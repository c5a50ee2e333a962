// The backward pass of Hopper's attention. A block owns a tile of keys, and for each tile of queries does
//   p = exp(k q^T - lse),  ds = p * (dropout(v do^T) - delta),  dv += dropout(p) do,  dk += ds q,  dq += ds^T k.
// Keys are the rows of p and ds, so dk and dv stay in registers over all the heads that share the keys.
//
// The kernel is persistent and warp-specialized. One thread claims work, and one loads by TMA. Two consumer warpgroups
// take 64 keys each, and feed dv and dk from registers. For dq they meet: ds goes through shared memory, and each
// computes a piece. Two more threads take turns to add those pieces to global memory.
//
// Heads of 192 and 128 leave few registers beside dk and dv, so there a warpgroup's products run one after the other,
// and the other warpgroup fills the gaps.
//
// Wide heads leave registers for 64 keys only. There each warpgroup takes half the queries for p and ds, which both go
// through shared memory, and half the columns of dv and dk.
#pragma once

#include <cuda/atomic>

#include "cuda/sm90/attention/heads.cuh"
#include "cuda/sm90/attention/scores.cuh"

namespace octavo::sm90::attention {

// Where a step's dq goes. The producer thread tells the adding threads.
struct Addition {
  static constexpr unsigned kSlots = 8;  // more than the steps that those can be apart
  int tile;                              // of the buffers; negative at the end
  uint32_t turn, next_turn;
};

template <class Element, int kQk, int kV, ScoreVariant kVariant>
struct BackwardConfig : VariantTraits<kVariant> {
  using T = Element;
  static constexpr bool kOwnsKeys = true;
  static constexpr __host__ __device__ AttentionTiling tiling() {
    return AttentionTiling::backward(kQk, kV, kVariant == ScoreVariant::kPlain);
  }
  static constexpr int kQkSize = kQk, kVSize = kV, kKeys = tiling().own_rows, kQueries = tiling().other_rows;
  static constexpr bool kWide = kKeys == 64;
  static constexpr bool kSerial = kQk == 192;
  static constexpr int kRounds = kWide ? 2 : 1, kRoundFloats = kQueries * kQk / kRounds;  // of dq
  static constexpr int kBiasStages = BackwardConfig::kStagesBias ? 128 / kQueries : 0;
  static constexpr int kQStages = kQk > 128 || kBiasStages > 0 ? 2 : 3,
                       kDoStages = kQk > 128 ? 1 : (kQk == 64 ? 2 : kQStages);
  static constexpr int kKBytes = 2 * kKeys * kQk, kVBytes = 2 * kKeys * kV;
  static constexpr int kQBytes = 2 * kQueries * kQk, kDoBytes = 2 * kQueries * kV;
  static constexpr int kStatisticsBytes = 2 * kQueries * sizeof(float);

  struct SharedStorage {
    uint8_t k[kKBytes], v[kVBytes], q[kQStages][kQBytes], d_o[kDoStages][kDoBytes];
    // For even and odd steps, since one warpgroup may write while the other's wgmma still reads: ds, and if wide p.
    uint8_t weights[2][kWide ? 2 : 1][2 * kKeys * kQueries];
    float dq[kRoundFloats];
    BiasRing<kBiasStages, kQueries, kKeys> bias;
    alignas(16) float statistics[kQStages][2][kQueries];
    Barriers<1, kKBytes + kVBytes> own_barriers;
    Barriers<kQStages, kQBytes + kStatisticsBytes> q_barriers;
    Barriers<kDoStages, kDoBytes> do_barriers;
    uint64_t dq_full[2], dq_empty;  // a full one for each adding thread
    Addition additions[Addition::kSlots];
    Step steps[kQStages];
    WorkQueue queue;
  };
};

struct BackwardArguments {
  HeadMaps maps;
  HeadMap d_o;
  HopperAttentionBackwardArgs args;
  TileScheduler scheduler;
};

template <class C>
__device__ __forceinline__ void load_backward(const BackwardArguments& arguments, typename C::SharedStorage& shared) {
  const auto& [maps, d_o, args, scheduler] = arguments;
  PipelineState<1> own_write;
  PipelineState<C::kQStages> q_write;
  PipelineState<C::kDoStages> do_write;
  unsigned all_steps = 0;
  for (unsigned turn = 0;; ++turn, own_write.advance()) {
    const Work& work = shared.queue.take(turn);
    shared.own_barriers.wait_empty(own_write);
    if (work.head < 0) break;
    const int first_head = work.head * args.heads_of_work;
    const int group = first_head / (static_cast<int>(args.problem.heads) / static_cast<int>(args.problem.groups));
    const uint32_t own_full = shared.own_barriers.expect(own_write);
    maps.k.load<C::kKeys, C::kQkSize>(shared.k, work.sequence, work.seen_keys(true), group, work.first, own_full);
    maps.v.load<C::kKeys, C::kVSize>(shared.v, work.sequence, work.seen_keys(true), group, work.first, own_full);

    const int steps = work.tiles * args.heads_of_work;
    if (steps <= WorkQueue::kStepsAhead) shared.queue.ask();
#pragma unroll 1
    for (int done = 0; done < steps; ++done, q_write.advance(), do_write.advance()) {
      if (done > 0 && done + WorkQueue::kStepsAhead == steps) shared.queue.ask();
      const unsigned inner = scheduler.heads_first ? args.heads_of_work : work.tiles;
      const int outer_place = done / inner, inner_place = done % inner;
      const int place = scheduler.heads_first ? outer_place : inner_place;
      const VisibleTile tile = visible_tile<C>(args, work, work.forwards ? place : work.tiles - 1 - place);
      shared.q_barriers.wait_empty(q_write);
      Step& step = shared.steps[q_write.stage];
      step.flags = tile.partial ? Step::kPartial : 0;
      step.first = tile.number * C::kQueries;
      step.set_head<C>(args, work.sequence, first_head + (scheduler.heads_first ? inner_place : outer_place));
      const int query_tile = (work.other_slot + tile.number) * static_cast<int>(args.problem.heads) + step.head;
      shared.additions[all_steps++ % Addition::kSlots] = {query_tile, tile.turn,
                                                          static_cast<unsigned>(work.first) / C::kKeys + 1};
      const uint32_t q_full = shared.q_barriers.expect(q_write);
      maps.q.load<C::kQueries, C::kQkSize>(shared.q[q_write.stage], work.sequence, work.other, step.head, step.first,
                                           q_full);
      tma_load_bulk(shared_address(shared.statistics[q_write.stage]),
                    args.buffers.statistics + int64_t{query_tile} * (2 * C::kQueries), C::kStatisticsBytes, q_full);
      shared.do_barriers.wait_empty(do_write);
      d_o.load<C::kQueries, C::kVSize>(shared.d_o[do_write.stage], work.sequence, work.other, step.head, step.first,
                                       shared.do_barriers.expect(do_write));
      if constexpr (C::kStagesBias) {
        shared.bias.load(all_steps - 1, maps.bias, args.problem, work.sequence, work.other, step.head, step.first,
                         work.first);
      }
    }
  }
  for (unsigned adder = 0; adder < 2; ++adder) shared.additions[(all_steps + adder) % Addition::kSlots].tile = -1;
  shared.own_barriers.expect(own_write, 0);
}

// Takes every other addition, so that one can wait to be written while the next one starts.
//
// The first tile of keys that meets a tile of dq stores it, so nothing has to be cleared, and the others wait for that.
// In deterministic mode each waits for the one before it. Work is claimed in that order, so the tile that is waited for
// is always under way.
template <class C>
__device__ __forceinline__ void add_dq(const HopperAttentionBackwardArgs& args, typename C::SharedStorage& shared,
                                       int adder) {
  const int round = adder % C::kRounds;
  for (unsigned number = adder;; number += 2) {
    mbarrier_wait(shared_address(&shared.dq_full[adder]), number / 2 % 2);
    const Addition addition = shared.additions[number / C::kRounds % Addition::kSlots];
    if (addition.tile < 0) break;
    ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_device> turn(
        args.buffers.turns[int64_t{addition.tile} * kDqRounds + round]);
    const bool first = addition.turn == 0;
    if (!first) {
      const uint32_t awaited = args.deterministic ? addition.turn : 1;
      while (turn.load(::cuda::memory_order_acquire) < awaited) {
      }
      tma_global_fence();
    }
    float* sums = args.buffers.dq_sums + (int64_t{addition.tile} * C::kRounds + round) * C::kRoundFloats;
    if (first) {
      tma_store_bulk(sums, shared_address(shared.dq), sizeof(shared.dq));
    } else {
      tma_reduce_add(sums, shared_address(shared.dq), sizeof(shared.dq));
    }
    tma_store_commit();
    tma_store_wait<0>();
    mbarrier_arrive(shared_address(&shared.dq_empty));
    if (first || args.deterministic) {
      tma_store_complete();
      tma_global_fence();
      turn.store(addition.next_turn, ::cuda::memory_order_release);
    }
  }
}

template <class C>
class BackwardConsumer {
 public:
  __device__ BackwardConsumer(const HopperAttentionBackwardArgs& args, typename C::SharedStorage& shared)
      : args_(args), shared_(shared), origin_(&shared), warpgroup_(warp_uniform(threadIdx.x / 128)) {}

  __device__ __forceinline__ void run() {
    for (unsigned turn = 0;; ++turn) {
      shared_.own_barriers.wait_full({0, turn % 2});
      const Work& work = shared_.queue.at(turn);
      if (warp_uniform(work.head) < 0) break;
      KeySums dk = {};
      ValueSums dv = {};
      const int steps = warp_uniform(work.tiles) * args_.heads_of_work;
#pragma unroll 1
      for (int done = 0; done < steps; ++done) {
        if constexpr (C::kSerial) {
          take_serial_step(work, dk, dv);
        } else {
          take_step(work, done > 0, dk, dv);
        }
      }
      shared_.own_barriers.release(0);
      wgmma_wait<0>();
      wgmma_fence_operand(dk);
      wgmma_fence_operand(dv);
      if (!C::kSerial && steps > 0) release_earlier_queries();
      const AttentionProblem& p = args_.problem;
      store(work, dk, p.scale, args_.dk, p.dk, p.qk_size);
      store(work, dv, C::kMayDrop ? args_.dropout.gain : 1, args_.dv, p.dv, p.v_size);
    }
    wait_for_adder();
    arrive_at_adder(0);
    arrive_at_adder(1);
  }

 private:
  using T = typename C::T;
  using KeyTile = TilePlace<C::kKeys>;
  using QueryTile = TilePlace<C::kQueries>;
  static constexpr int kStrip = 64;  // queries whose scores there are registers for
  static constexpr int kCount = C::kKeys * kStrip / kConsumerThreads, kColumns = C::kWide ? C::kQkSize / 2 : C::kQkSize;
  static constexpr int kDqAccumulators = C::kRoundFloats / kConsumerThreads;
  using KeySums = float[kColumns / 2];
  using ValueSums = float[kColumns * C::kVSize / C::kQkSize / 2];
  using Pairs = uint32_t[kCount / 2];

  __device__ __forceinline__ KeyTile key_tile(const uint8_t* data) const { return origin_.tile<C::kKeys>(data); }
  __device__ __forceinline__ QueryTile query_tile(const uint8_t* data) const { return origin_.tile<C::kQueries>(data); }

  // Where the warpgroup's share starts.
  __device__ __forceinline__ unsigned first_key() const { return C::kWide ? 0 : 64 * warpgroup_; }
  __device__ __forceinline__ unsigned first_query() const { return C::kWide ? C::kQueries / 2 * warpgroup_ : 0; }
  __device__ __forceinline__ unsigned first_column() const { return C::kWide ? kColumns * warpgroup_ : 0; }

  // Every wait leaves a later product running, so that the tensor cores have work while the threads compute. The last,
  // that for dk, ends in the next step.
  __device__ __forceinline__ void take_step(const Work& work, bool follows_a_step, KeySums& dk, ValueSums& dv) {
    const QueryTile q = query_tile(shared_.q[q_read_.stage]), d_o = query_tile(shared_.d_o[do_read_.stage]);
    const KeyTile k = key_tile(shared_.k), v = key_tile(shared_.v);
    const Step& step = shared_.steps[q_read_.stage];
    auto& weights = shared_.weights[steps_++ % 2];
    Pairs ds;
#pragma unroll
    for (int strip = 0; strip < C::kQueries; strip += kStrip) {
      const unsigned query = strip + first_query();
      float s[kCount], dp[kCount];
      if (strip == 0) shared_.q_barriers.wait_full(q_read_);
      // A load from shared memory waits for the wgmma that reads there, so these come before the products start.
      const unsigned flags = step.flags;
      Statistics lse, deltas;
      load_statistics(kLse, query, 0, kEarlyLse, lse);
      start_dot_products<T, C::kQkSize>(s, k.down(first_key()), q.down(query));
      auto start_dp = [&] {
        if (strip == 0) shared_.do_barriers.wait_full(do_read_);
        start_dot_products<T, C::kVSize>(dp, v.down(first_key()), d_o.down(query));
      };
      if constexpr (!kTight) start_dp();
      Scores<C, kCount> scores{args_, work, step, static_cast<int>(first_key()) + row_in_warpgroup(),
                               static_cast<int>(query)};
      const bool partial = warp_uniform(flags) != 0;
      Flags<kCount> visible, kept;
      find_flags(scores, partial, visible, kept);
      wgmma_wait<kTight ? 0 : 1>();
      wgmma_fence_operand(s);
      load_statistics(kLse, query, kEarlyLse, kCount, lse);
      if (strip == 0 && follows_a_step) release_earlier_queries();

      Pairs p;
      scores.bias_tile = shared_.bias.wait_full(steps_ - 1);
      exponentiate(scores, partial, visible, kept, lse, s, p);
      if (strip + kStrip == C::kQueries) shared_.bias.release(steps_ - 1);
      if constexpr (kEarlyDeltas) load_statistics(kDeltas, query, 0, kCount, deltas);
      const KeptFlags still_kept(kept);
      if constexpr (kTight) start_dp();
      if constexpr (C::kWide) share(p, query, weights[1]);
      if constexpr (kEarlyDv) start_weighted_rows<T>(dv, p, d_o.down(strip), true);
      wgmma_wait<kEarlyDv ? 1 : 0>();
      wgmma_fence_operand(dp);
      if constexpr (!kEarlyDeltas) load_statistics(kDeltas, query, 0, kCount, deltas);
      differentiate(s, dp, deltas, still_kept, ds);
      if constexpr (!C::kWide && !kEarlyDv) start_weighted_rows<T>(dv, p, d_o.down(strip), true);
      share(ds, query, weights[0]);
      if constexpr (C::kQueries > kStrip) {
        if (strip == 0) start_weighted_rows<T>(dk, ds, q, true);
      }
    }
    tma_store_fence();
    named_barrier_sync<kConsumerThreads>(1);

    float dq[C::kRounds][kDqAccumulators];
    if constexpr (C::kWide) start_weighted_rows<T, false>(dv, key_tile(weights[1]), d_o.across(first_column()), true);
#pragma unroll
    for (int round = 0; round < C::kRounds; ++round) {
      const DqPiece piece = DqPiece::of(2 * round + warpgroup_, C::kQueries);
      start_weighted_rows<T, true>(dq[round], key_tile(weights[0]).across(piece.first_query),
                                   k.across(piece.first_column), false);
    }
    if constexpr (C::kWide) {
      start_weighted_rows<T, false>(dk, key_tile(weights[0]), q.across(first_column()), true);
    } else {
      start_weighted_rows<T>(dk, ds, q.down(C::kQueries - kStrip), true);
    }
    wgmma_wait<C::kRounds>();
    shared_.do_barriers.release(do_read_.stage);
    hand_over(dq[0]);
    if constexpr (C::kRounds == 2) {
      wgmma_wait<1>();
      hand_over(dq[1]);
    }
    q_read_.advance();
    do_read_.advance();
  }

  // For plain scores. Beside dk and dv there are registers for 48 operands of wgmma: s with p or half of dp, or dq.
  __device__ __forceinline__ void take_serial_step(const Work& work, KeySums& dk, ValueSums& dv) {
    const QueryTile q = query_tile(shared_.q[q_read_.stage]), d_o = query_tile(shared_.d_o[do_read_.stage]);
    const KeyTile k = key_tile(shared_.k), v = key_tile(shared_.v);
    const Step& step = shared_.steps[q_read_.stage];
    uint8_t* weights = shared_.weights[steps_++ % 2][0];
    float s[kCount];
    Statistics lse, deltas;
    shared_.q_barriers.wait_full(q_read_);
    const unsigned flags = step.flags;
    load_statistics(kLse, 0, 0, kCount, lse);
    start_dot_products<T, C::kQkSize>(s, k.down(first_key()), q);
    const Scores<C, kCount> scores{args_, work, step, static_cast<int>(first_key()) + row_in_warpgroup(), 0};
    const bool partial = warp_uniform(flags) != 0;
    Flags<kCount> visible, kept;
    find_flags(scores, partial, visible, kept);
    wgmma_wait<0>();
    wgmma_fence_operand(s);

    Pairs p, ds;
    exponentiate(scores, partial, visible, kept, lse, s, p);
    shared_.do_barriers.wait_full(do_read_);
    start_weighted_rows<T>(dv, p, d_o, true);
#pragma unroll
    for (int first = 0; first < kCount; first += kCount / 2) {
      load_statistics(kDeltas, 0, first, first + kCount / 2, deltas);
      if (first == 0) {
        wgmma_wait<0>();
        wgmma_fence_operand(p);
      }
      // The product adds to -delta, which then needs no registers of its own.
      float dp[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) dp[i] = -deltas.of(first + i);
      wgmma_fence_operand(dp);
      start_dot_products<T, C::kVSize>(dp, v.down(first_key()), d_o.down(column_of_accumulator(first)), true);
      wgmma_wait<0>();
      wgmma_fence_operand(dp);
      if (first > 0) shared_.do_barriers.release(do_read_.stage);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) s[first + i] *= dp[i];
    }
    round_pairs<T>(s, ds);
    share(ds, 0, weights);
    tma_store_fence();
    start_weighted_rows<T>(dk, ds, q, true);
    named_barrier_sync<kConsumerThreads>(1);
    wgmma_wait<0>();
    wgmma_fence_operand(ds);
    shared_.q_barriers.release(q_read_.stage);

    float dq[kDqAccumulators];
    const KeyTile half_piece = k.across(2 * DqPiece::kSide + DqPiece::kSide / 2 * warpgroup_);
    start_weighted_rows<T, true>(dq, key_tile(weights), k.across(DqPiece::kSide * warpgroup_).continued_at(half_piece),
                                 false);
    wgmma_wait<0>();
    hand_over(dq);
    q_read_.advance();
    do_read_.advance();
  }

  __device__ __forceinline__ void find_flags(const Scores<C, kCount>& scores, bool partial, Flags<kCount>& visible,
                                             Flags<kCount>& kept) const {
    memset(&visible, 0xFF, sizeof visible);
    if (partial) visible = scores.visible();
    memset(&kept, 0xFF, sizeof kept);
    if (C::drops(args_)) kept = scores.kept();
  }

  // Such heads leave general scores no registers for dp, so it starts after the exponentials, and dv after ds.
  static constexpr bool kTight = C::kGeneral && C::kQkSize == 128;
  using KeptFlags = std::conditional_t<kTight, PackedFlags<kCount>, Flags<kCount>>;
  static constexpr bool kEarlyDv = !kTight && !C::kWide;

  // As many as there are registers for.
  static constexpr int kEarlyLse = C::kQkSize != 128 ? kCount : (C::kMayDrop ? 0 : 8);
  static constexpr bool kEarlyDeltas = C::kQkSize != 128 || !C::kMayDrop;

  enum Statistic : uint8_t { kLse, kDeltas };
  // Those of the columns of a thread's accumulators.
  struct Statistics {
    float4 values[kCount / 8];

    __device__ __forceinline__ float of(int i) const {
      const float4& four = values[i / 8];
      return i % 8 < 4 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
    }
  };
  __device__ __forceinline__ void load_statistics(Statistic kind, unsigned query, int first, int end,
                                                  Statistics& loaded) const {
    const float* of_thread = shared_.statistics[q_read_.stage][kind] + query + 2 * thread_column();
#pragma unroll
    for (int i = first; i < end; i += 8) loaded.values[i / 8] = *reinterpret_cast<const float4*>(of_thread + 2 * i);
  }

  // Gives dropout(p) without its gain, and leaves in `s` p times the derivative of the cap.
  __device__ __forceinline__ void exponentiate(const Scores<C, kCount>& scores, bool partial,
                                               const Flags<kCount>& visible, const Flags<kCount>& kept,
                                               const Statistics& lse, float (&s)[kCount], Pairs& p) const {
    if constexpr (C::kGeneral && !C::kStagesBias) {
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        float derivatives[8];
        scores.finish(s, first, derivatives);
#pragma unroll
        for (int i = first; i < first + 8; ++i) {
          s[i] = power_of_two((s[i] - lse.of(i)) * kLog2E);
        }
        if (partial) {
#pragma unroll
          for (int i = first; i < first + 8; ++i) s[i] = visible.has(i) ? s[i] : 0;
        }
#pragma unroll
        for (int i = first; i < first + 8; i += 2) {
          p[i / 2] = round_pair<T>(s[i], s[i + 1]);
          s[i] *= derivatives[i % 8], s[i + 1] *= derivatives[i % 8 + 1];
        }
      }
    } else {
      const float to_exponent = args_.problem.scale * kLog2E;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float unused[8];
        if (C::kStagesBias && i % 8 == 0) scores.finish(s, i, unused);
        s[i] = power_of_two(C::kStagesBias ? (s[i] - lse.of(i)) * kLog2E : fmaf(s[i], to_exponent, -lse.of(i)));
      }
      if (partial) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) s[i] = visible.has(i) ? s[i] : 0;
      }
      round_pairs<T>(s, p);
    }
    if constexpr (C::kMayDrop) kept.select(p);
  }

  __device__ __forceinline__ void differentiate(const float (&p)[kCount], float (&dp)[kCount], const Statistics& deltas,
                                                const KeptFlags& kept, Pairs& ds) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float delta = deltas.of(i);
      dp[i] = p[i] * (C::kMayDrop ? fmaf(kept.has(i) ? dp[i] : 0, args_.dropout.gain, -delta) : dp[i] - delta);
    }
    round_pairs<T>(dp, ds);
  }

  // Into a tile of keys by queries.
  __device__ __forceinline__ void share(const Pairs& pairs, unsigned query, uint8_t* tile) const {
    const unsigned lane = threadIdx.x % 32, row = first_key() + threadIdx.x / 32 % 4 * kWarpRows + lane % 16;
#pragma unroll
    for (int i = 0; i < kCount / 2; i += 4) {
      const unsigned box = C::kWide ? 0 : query / kBoxColumns, piece = (first_query() + 4 * i) / kPack + lane / 16;
      stmatrix_x4(shared_address(tile) + box * C::kKeys * kRowBytes + swizzled_offset(row, piece), pairs[i],
                  pairs[i + 1], pairs[i + 2], pairs[i + 3]);
    }
  }

  // A warpgroup has a piece of its own, and half of the third if there is one.
  __device__ __forceinline__ void hand_over(float (&dq)[kDqAccumulators]) {
    wgmma_fence_operand(dq);
    wait_for_adder();
    const unsigned first = DqPiece::offset_in_piece(row_in_warpgroup(), thread_column());
#pragma unroll
    for (int i = 0; i < kDqAccumulators; i += 2) {
      const int column = column_of_accumulator(i);
      const unsigned start = column < DqPiece::kSide ? DqPiece::kFloats * warpgroup_
                                                     : 2 * DqPiece::kFloats + DqPiece::kSide / 2 * warpgroup_;
      const unsigned offset = DqPiece::moved(first, 8 * row_of_accumulator(i), column % DqPiece::kSide);
      *reinterpret_cast<float2*>(shared_.dq + start + offset) = {dq[i], dq[i + 1]};
    }
    tma_store_fence();
    arrive_at_adder(additions_++ % 2);
  }

  __device__ __forceinline__ void wait_for_adder() const {
    mbarrier_wait(shared_address(&shared_.dq_empty), (additions_ + 1) % 2);
  }

  __device__ __forceinline__ void arrive_at_adder(unsigned adder) const {
    __syncwarp();
    if (threadIdx.x % 32 < kArrivingLanes) mbarrier_arrive(shared_address(&shared_.dq_full[adder]));
  }

  __device__ __forceinline__ void release_earlier_queries() const {
    shared_.q_barriers.release(q_read_.stage == 0 ? C::kQStages - 1 : q_read_.stage - 1);
  }

  template <class Sums>
  __device__ __forceinline__ void store(const Work& work, const Sums& sums, float factor, void* data,
                                        const HeadStrides& strides, int64_t size) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int key = work.first + static_cast<int>(first_key()) + row_in_warpgroup() + 8 * r;
      T* row = static_cast<T*>(data) + strides.at(work.sequence, work.own.start + key, work.head) + first_column();
      store_row(sums, r, factor, row, key < work.own.length ? static_cast<int>(size - first_column()) : 0);
    }
  }

  const HopperAttentionBackwardArgs& args_;
  typename C::SharedStorage& shared_;
  const SharedOrigin origin_;
  const unsigned warpgroup_;
  PipelineState<C::kQStages> q_read_;
  PipelineState<C::kDoStages> do_read_;
  unsigned steps_ = 0, additions_ = 0;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_kernel(const __grid_constant__ BackwardArguments arguments) {
#if OCTAVO_SM90A
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    shared.own_barriers.init();
    shared.q_barriers.init();
    shared.do_barriers.init();
    shared.bias.init();
    for (uint64_t& full : shared.dq_full) mbarrier_init(shared_address(&full), kConsumerWarps * kArrivingLanes);
    mbarrier_init(shared_address(&shared.dq_empty), 1);
    shared.queue.init();
    SharedOrigin(&shared).check();
  }
  mbarrier_init_fence_and_cluster_sync();

  const unsigned warp = warp_uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    warpgroup_reg_dealloc<24>();
    if (!elect_one()) return;
    if (warp == kConsumerWarps) {
      load_backward<C>(arguments, shared);
    } else if (warp == kConsumerWarps + 1) {
      shared.queue.serve(arguments.args, arguments.scheduler);
    } else {
      add_dq<C>(arguments.args, shared, warp % 2);
    }
  } else {
    warpgroup_reg_alloc<240>();
    BackwardConsumer<C>(arguments.args, shared).run();
  }
#endif
}

template <class T, int kQk, int kV>
void launch_backward(Cuda cuda, const BackwardArguments& arguments) {
  auto launch = [&]<ScoreVariant kVariant>() {
    using C = BackwardConfig<T, kQk, kV, kVariant>;
    static_assert(sizeof(typename C::SharedStorage) <= 227 * 1024);
    launch_clusters(cuda, reinterpret_cast<const void*>(attention_backward_kernel<C>), bytes_of(arguments),
                    arguments.scheduler.count(), 1, kThreads, sizeof(typename C::SharedStorage));
  };
  if constexpr (kQk == 192) {
    launch.template operator()<ScoreVariant::kPlain>();
  } else {
    with_variant<AttentionTiling::backward(kQk, kV, false).can_stage_bias()>(arguments.args.variant(), launch);
  }
}

}  // namespace octavo::sm90::attention
