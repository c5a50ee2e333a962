// The forward pass of Hopper's attention. With m a query's running maximum and l its running sum, each tile of keys
// does
//   s = q k^T,  p = exp(s - m),  l += sum(p),  o += dropout(p) v,  with l and o rescaled whenever m grows.
//
// The kernel is persistent and warp-specialized. One thread claims work, one loads by TMA, and two consumer warpgroups
// take 64 queries each. A warpgroup starts s for one tile and p v for the tile before, and finds the maxima meanwhile.
// The warpgroups start their products in turns, so that one's exponentials run under the other's wgmma. The tiles of
// all a block's work form one stream, so the tensor cores do not drain between one work and the next.
#pragma once

#include "cuda/sm90/attention/heads.cuh"
#include "cuda/sm90/attention/scores.cuh"

namespace octavo::sm90::attention {

template <class Element, int kQk, int kV, ScoreVariant kVariant>
struct ForwardConfig : VariantTraits<kVariant> {
  using T = Element;
  static constexpr bool kOwnsKeys = false;
  static constexpr __host__ __device__ AttentionTiling tiling() { return AttentionTiling::forward(kQk, kV); }
  static constexpr int kQkSize = kQk, kVSize = kV, kQueries = tiling().own_rows, kKeys = tiling().other_rows;
  static constexpr int kBiasStages = ForwardConfig::kStagesBias ? 2 : 0;
  static constexpr int kQueryStages = kQk == 64 || (kQk == 128 && kBiasStages == 0) ? 2 : 1,
                       kStages = kQk == 64 ? 4 : 2;
  static constexpr int kQBytes = 2 * kQueries * kQk, kKBytes = 2 * kKeys * kQk, kVBytes = 2 * kKeys * kV;

  struct SharedStorage {
    uint8_t q[kQueryStages][kQBytes], k[kStages][kKBytes], v[kStages][kVBytes];
    BiasRing<kBiasStages, kQueries, kKeys> bias;
    Barriers<kQueryStages, kQBytes> q_barriers;
    Barriers<kStages, kKBytes> k_barriers;
    Barriers<kStages, kVBytes> v_barriers;
    Step steps[kStages];  // of k's stages
    WorkQueue queue;
  };
};

struct ForwardArguments {
  HeadMaps maps;
  HopperAttentionArgs args;
  TileScheduler scheduler;
};

// The consumers' loop multiplies by one tile of values before the first, and by one tile of keys after the last, and
// drops both results. Those stages are announced without a load.
template <class C>
__device__ __forceinline__ void load_forward(const ForwardArguments& arguments, typename C::SharedStorage& shared) {
  const auto& [maps, args, scheduler] = arguments;
  PipelineState<C::kQueryStages> q_write;
  PipelineState<C::kStages> k_write, v_write;
  [[maybe_unused]] unsigned bias_tiles = 0;
  shared.v_barriers.expect(v_write, 0);
  v_write.advance();
  for (unsigned turn = 0;; ++turn, q_write.advance()) {
    const Work& work = shared.queue.take(turn);
    shared.q_barriers.wait_empty(q_write);
    if (work.head < 0) break;
    maps.q.load<C::kQueries, C::kQkSize>(shared.q[q_write.stage], work.sequence, work.own, work.head, work.first,
                                         shared.q_barriers.expect(q_write));
    const int group = work.head / (static_cast<int>(args.problem.heads) / static_cast<int>(args.problem.groups));
    // Queries that see no key take one step on the zeros past the end of their sequence.
    Step step{.flags = Step::kPartial | Step::kLast, .first = work.other.length};
    step.set_head<C>(args, work.sequence, work.head);
    const int steps = max(work.tiles, 1);
#pragma unroll 1
    for (int place = 0; place < steps; ++place, k_write.advance(), v_write.advance()) {
      if (place == max(steps - WorkQueue::kStepsAhead, 0)) shared.queue.ask();
      if (work.tiles > 0) {
        const VisibleTile tile = visible_tile<C>(args, work, place);
        step.flags = (tile.partial ? Step::kPartial : 0) | (place + 1 == steps ? Step::kLast : 0);
        step.first = tile.number * C::kKeys;
      }
      shared.k_barriers.wait_empty(k_write);
      shared.steps[k_write.stage] = step;
      maps.k.load<C::kKeys, C::kQkSize>(shared.k[k_write.stage], args.pages, work.first + work.low, work.sequence,
                                        work.seen_keys(false), group, step.first, shared.k_barriers.expect(k_write));
      if constexpr (C::kStagesBias) {
        const int first_key = work.tiles > 0 ? step.first : 0;  // TMA needs an aligned one
        shared.bias.load(bias_tiles++, maps.bias, args.problem, work.sequence, work.own, work.head, work.first,
                         first_key);
      }
      shared.v_barriers.wait_empty(v_write);
      maps.v.load<C::kKeys, C::kVSize>(shared.v[v_write.stage], args.pages, work.first + work.low, work.sequence,
                                       work.seen_keys(false), group, step.first, shared.v_barriers.expect(v_write));
    }
  }
  shared.q_barriers.expect(q_write, 0);
  shared.k_barriers.wait_empty(k_write);
  shared.steps[k_write.stage].flags = Step::kEnd;
  shared.k_barriers.expect(k_write, 0);
}

// The online softmax of a thread's two rows. Each lane of a row keeps its own share of the sum.
template <bool kGeneral>
struct Softmax {
  float maxima[2] = {-kInfinity, -kInfinity}, sums[2] = {};

  // What one tile needs: the shift of its exponents, and the factor that brings earlier results to the new maximum.
  struct Update {
    float shifts[2], rescale[2];
  };

  // Plain scores still lack their scale, so `to_exponent` is log2(e) times that.
  template <int kCount>
  __device__ __forceinline__ Update raise_maxima(const float (&s)[kCount], float to_exponent) {
    float largest[2][2] = {{maxima[0], -kInfinity}, {maxima[1], -kInfinity}};  // in two chains, for their latency
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float& chain = largest[row_of_accumulator(i)][i % 2];
      chain = fmaxf(chain, s[i]);
    }
    Update update;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float maximum = fmaxf(largest[r][0], largest[r][1]);
      maximum = fmaxf(maximum, __shfl_xor_sync(kFullWarp, maximum, 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(kFullWarp, maximum, 2));
      update.shifts[r] = maximum == -kInfinity ? 0 : shift_of(maximum, to_exponent);
      update.rescale[r] = power_of_two((shift_of(maxima[r], to_exponent) - update.shifts[r]) * (kGeneral ? kLog2E : 1));
      maxima[r] = maximum;
      sums[r] *= update.rescale[r];
    }
    return update;
  }

  // Turns scores into exp(s - m). A bias may make them so large that only their exact difference is usable.
  template <int kCount>
  __device__ __forceinline__ void exponentiate(float (&s)[kCount], const Update& update, float to_exponent) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = row_of_accumulator(i);
      s[i] = power_of_two(kGeneral ? (s[i] - update.shifts[r]) * kLog2E : fmaf(s[i], to_exponent, -update.shifts[r]));
      sums[r] += s[i];
    }
  }

  static __device__ __forceinline__ float shift_of(float maximum, float to_exponent) {
    return kGeneral ? maximum : __fmul_rn(maximum, to_exponent);
  }
};

template <class C>
__device__ __forceinline__ void store_output(const HopperAttentionArgs& args, const Work& work,
                                             const float (&o)[C::kVSize / 2], const Softmax<C::kGeneral>& softmax) {
  const AttentionProblem& p = args.problem;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float sum = softmax.sums[r];
    sum += __shfl_xor_sync(kFullWarp, sum, 1);
    sum += __shfl_xor_sync(kFullWarp, sum, 2);
    const int query = work.first + static_cast<int>(threadIdx.x / 32) * kWarpRows + row_in_warp() + 8 * r;
    const bool exists = query < work.own.length;
    // Scores so large that every exponential underflows give NaN, not the zeros of a query that sees no key.
    const float factor = softmax.maxima[r] == -kInfinity ? 0 : __fdividef(C::kMayDrop ? args.dropout.gain : 1, sum);
    auto* row = static_cast<typename C::T*>(args.o) + p.o.at(work.sequence, work.own.start + query, work.head);
    store_row(o, r, factor, row, exists ? static_cast<int>(p.v_size) : 0);
    if (!exists || thread_column() != 0) continue;
    const int64_t at = p.rows.at(work.sequence, work.own.start + query, work.head);
    const float maximum = softmax.maxima[r], shift = softmax.shift_of(maximum, p.scale * kLog2E);
    const float lse = args.lse[at] = C::kGeneral ? fmaf(__log2f(sum), kLn2, shift) : (__log2f(sum) + shift) * kLn2;
    if (C::kGeneral && args.corrections != nullptr) args.corrections[at] = lse_correction(lse, maximum, sum);
    if (args.maxima != nullptr) args.maxima[at] = isnan(sum) ? sum : maximum * (C::kGeneral ? 1 : p.scale);
  }
}

template <class C>
__device__ __forceinline__ void attend(const HopperAttentionArgs& args, typename C::SharedStorage& shared) {
  using T = typename C::T;
  constexpr int kCount = C::kKeys / 2;
  const unsigned warpgroup = warp_uniform(threadIdx.x / 128);
  const unsigned own_barrier = 1 + warpgroup, other_barrier = 2 - warpgroup;
  if (warpgroup == 1) named_barrier_arrive<kConsumerThreads>(other_barrier);
  const SharedOrigin origin(&shared);
  const float to_exponent = args.problem.scale * kLog2E;
  const bool drops = C::drops(args);

  float o[C::kVSize / 2] = {};
  uint32_t p[kCount / 2] = {};
  Softmax<C::kGeneral> softmax;
  PipelineState<C::kQueryStages> q_read;
  PipelineState<C::kStages> read;  // v's stages run one tile behind k's
  unsigned turn = 0, bias_tiles = 0;
  bool starts_work = true, p_starts_work = true;
  for (;; read.advance()) {
    if (starts_work) shared.q_barriers.wait_full(q_read);
    shared.k_barriers.wait_full(read);
    named_barrier_sync<kConsumerThreads>(own_barrier);
    float s[kCount];
    start_dot_products<T, C::kQkSize>(s, origin.tile<C::kQueries>(shared.q[q_read.stage]).down(64 * warpgroup),
                                      origin.tile<C::kKeys>(shared.k[read.stage]));
    shared.v_barriers.wait_full(read);
    start_weighted_rows<T>(o, p, origin.tile<C::kKeys>(shared.v[read.stage]), !p_starts_work);
    named_barrier_arrive<kConsumerThreads>(other_barrier);

    const Step step = shared.steps[read.stage];
    const unsigned flags = warp_uniform(step.flags);
    Scores<C, kCount> scores{args, shared.queue.at(turn), step,
                             static_cast<int>(threadIdx.x / 32) * kWarpRows + row_in_warp(), 0};
    Flags<kCount> visible{}, kept{};
    if ((flags & Step::kPartial) != 0) visible = scores.visible();
    if (drops) kept = scores.kept();
    wgmma_wait<1>();
    wgmma_fence_operand(s);
    shared.k_barriers.release(read.stage);
    if ((flags & Step::kLast) != 0) {
      shared.q_barriers.release(q_read.stage);
      q_read.advance();
    }

    if (C::kGeneral && (flags & Step::kEnd) == 0) {
      scores.bias_tile = shared.bias.wait_full(bias_tiles);
      float unused[scores.kChunk];
#pragma unroll
      for (int i = 0; i < kCount; i += scores.kChunk) scores.finish(s, i, unused);
      shared.bias.release(bias_tiles++);
    }
    if ((flags & Step::kPartial) != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) s[i] = visible.has(i) ? s[i] : -kInfinity;
    }
    const Softmax<C::kGeneral> earlier = softmax;
    if (starts_work) softmax = {};
    const auto update = softmax.raise_maxima(s, to_exponent);
    auto finish_product = [&] {
      wgmma_wait<0>();
      wgmma_fence_operand(o);
      wgmma_fence_operand(p);
    };
    // ptxas moves a wait to the start of its basic block. This branch keeps the next one below the maxima.
    if (starts_work) {
      finish_product();
      if (turn > 0) store_output<C>(args, shared.queue.at(turn - 1), o, earlier);
      if ((flags & Step::kEnd) != 0) return;
    }

    // The exponentials leave most issue slots free, so the rest goes into one basic block with them. At the start of a
    // work o is rescaled for nothing, and then overwritten.
    finish_product();
    shared.v_barriers.release(read.stage);
    softmax.exponentiate(s, update, to_exponent);
    round_pairs<T>(s, p);
#pragma unroll
    for (int i = 0; i < C::kVSize / 2; ++i) o[i] *= update.rescale[row_of_accumulator(i)];
    if (drops) kept.select(p);
    p_starts_work = starts_work;
    starts_work = (flags & Step::kLast) != 0;
    turn += starts_work ? 1 : 0;
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ ForwardArguments arguments) {
#if OCTAVO_SM90A
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    shared.q_barriers.init();
    shared.k_barriers.init();
    shared.v_barriers.init();
    shared.bias.init();
    shared.queue.init();
    SharedOrigin(&shared).check();
  }
  mbarrier_init_fence_and_cluster_sync();

  const unsigned warp = warp_uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    warpgroup_reg_dealloc<40>();
    if (warp == kConsumerWarps && elect_one()) load_forward<C>(arguments, shared);
    if (threadIdx.x == kConsumerThreads + 32) shared.queue.serve(arguments.args, arguments.scheduler);
  } else {
    warpgroup_reg_alloc<232>();
    attend<C>(arguments.args, shared);
  }
#endif
}

template <class T, int kQk, int kV>
void launch_forward(Cuda cuda, const ForwardArguments& arguments) {
  with_variant<AttentionTiling::forward(kQk, kV).can_stage_bias()>(
      arguments.args.variant(), [&]<ScoreVariant kVariant>() {
        using C = ForwardConfig<T, kQk, kV, kVariant>;
        static_assert(sizeof(typename C::SharedStorage) <= 227 * 1024);
        launch_clusters(cuda, reinterpret_cast<const void*>(attention_kernel<C>), bytes_of(arguments),
                        arguments.scheduler.count(), 1, kThreads, sizeof(typename C::SharedStorage));
      });
}

}  // namespace octavo::sm90::attention
