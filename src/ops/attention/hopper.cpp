#include "ops/attention/hopper.h"

#include <algorithm>
#include <numeric>

#include "contracts/hopper_attention.h"
#include "ops/attention/cudnn.h"
#include "ops/attention/rows.h"

namespace octavo {
namespace {

// The kernels count positions and work in 32 bits, and likewise the offsets of sequences in units of 16 bytes.
constexpr int64_t kMostPositions = 1 << 28, kMostWork = 1 << 30, kMostSpan = (int64_t{1} << 33) - 8;

// Each block should get about two works, for the long ones to be evened out by short ones. If whole groups give fewer,
// their heads are shared among several.
int heads_of_work(const Target& target, const AttentionProblem& p, int64_t key_tiles) {
  const int64_t per_group = p.heads / p.groups, wanted = int64_t{15} * target.multiprocessors / 8;
  int64_t parts = 1;
  while (parts < per_group && (per_group % parts != 0 || key_tiles * p.groups * parts < wanted)) ++parts;
  return static_cast<int>(per_group / parts);
}

AttentionTiling backward_tiling(const AttentionProblem& p) {
  return AttentionTiling::backward(p.qk_size, p.v_size, unstaged_variant(p) == ScoreVariant::kPlain);
}

// A page must hold whole boxes of a tile, unless it is a sequence's only one.
Pages pages_of(const AttentionOperands& operands, const Tensor& table) {
  const Shape &k = operands.inputs.k.shape, &v = operands.inputs.v.shape;
  const int64_t tile = AttentionTiling::forward(k[3], v[3]).other_rows;
  return {nullptr, static_cast<int>(table.columns()), static_cast<int>(k[0]), static_cast<int>(k[1]),
          static_cast<int>(table.columns() == 1 ? tile : std::gcd(tile, k[1]))};
}

AttentionProblem problem_over_pages(const AttentionOperands& operands, const Tensor& table) {
  AttentionProblem problem = operands.problem();
  problem.keys *= table.columns();
  problem.k = strides_of(operands.inputs.k, false);
  problem.v = strides_of(operands.inputs.v, false);
  return problem;
}

// Whether TMA can load the bias, and it is the scores' only term.
bool can_stage_bias(const AttentionProblem& p, const Tensor& bias, const AttentionTiling& tiling) {
  if (!p.biased || p.alibi || p.softcap != 0 || !tiling.can_stage_bias()) return false;
  const bool has_rows = p.bias.query > 0 && p.bias.key == 1 && bias.has_aligned_rows();
  return has_rows && p.bias_dtype == p.dtype && p.bias.at(p.batch - 1, p.heads - 1, p.queries, 0) <= kMostSpan;
}

class HopperRecorder : public AttentionRecorder {
 public:
  explicit HopperRecorder(Builder& builder, Tensor table = {}) : builder_(builder), table_(std::move(table)) {}

  void record(const AttentionOperands& operands, octavo_pass pass, const StepLabel& label) override {
    const AttentionProblem p = table_ ? problem_over_pages(operands, table_) : operands.problem();
    if (pass == OCTAVO_FORWARD) {
      begin(operands, p, AttentionTiling::forward(p.qk_size, p.v_size));
      list_tiles(operands);
      forward(operands, label);
    } else {
      begin(operands, p, backward_tiling(p));
      const int64_t key_tiles = operands.keys.lines() * ceil_div(p.keys, inputs_.tiling.own_rows);
      inputs_.heads_of_work = heads_of_work(builder_.target(), p, key_tiles);
      inputs_.deterministic = operands.spec.deterministic;
      list_tiles(operands);
      backward(operands, label);
    }
  }

  [[nodiscard]] bool takes_huge_scores() const override { return true; }
  [[nodiscard]] std::optional<DqSums> dq_sums() const override { return dq_sums_; }

  void bias_gradient(const AttentionOperands& operands, const ScoreStrides& strides, const Tensor& result) {
    begin(operands, operands.problem(), AttentionTiling::bias_gradient());
    const Tensor cells = pack_mask(operands);
    auto kernel = kernel_for<HopperBiasGradientArgs>(operands);
    operands.bind_scores(kernel);
    kernel->bias_batch = static_cast<int>(operands.spec.bias.shape[0]);
    kernel->bias_heads = static_cast<int>(operands.spec.bias.shape[1]);
    kernel->strides = strides;
    kernel->rounds = result.dtype != DType::kFloat32;
    kernel.read(kernel->bits.hidden, bits_);
    kernel.read(kernel->bits.cells, cells);
    kernel.read(kernel->d_o, operands.output_gradient);
    kernel.read(kernel->lse, operands.lse);
    kernel.read(kernel->deltas, operands.deltas);
    kernel.write(kernel->d_bias, result);
    kernel.record(builder_, "attention_bias_gradient", "hopper");
  }

 private:
  void begin(const AttentionOperands& operands, const AttentionProblem& p, const AttentionTiling& tiling) {
    inputs_ = {};
    inputs_.problem = p;
    inputs_.tiling = tiling;
    inputs_.heads_of_work = 1;
    inputs_.stages_bias = can_stage_bias(p, operands.spec.bias, tiling);
    inputs_.scale_over_cap = p.softcap != 0 ? p.scale / p.softcap : 0;
  }

  // A kernel that knows the tiling and the sequences.
  template <class Args>
  Kernel<Args> kernel_for(const AttentionOperands& operands) const {
    Kernel<Args> kernel;
    static_cast<TiledInputs&>(*kernel) = inputs_;
    kernel->mask = operands.spec.mask.layout();
    kernel.read(kernel->query_spans, operands.queries.spans);
    kernel.read(kernel->key_spans, operands.keys.spans);
    return kernel;
  }

  template <class Args>
  Kernel<Args> main_kernel_for(const AttentionOperands& operands, const Tensor& work_counter) const {
    Kernel<Args> kernel = kernel_for<Args>(operands);
    operands.bind_scores(kernel);
    kernel.read(kernel->bits.hidden, bits_);
    kernel.read(kernel->lists, lists_);
    kernel.update(kernel->work_counter, work_counter);
    return kernel;
  }

  // Gives the cells, or nothing without a mask.
  Tensor pack_mask(const AttentionOperands& operands) {
    const Tensor& hidden = operands.spec.mask.hidden;
    if (!hidden) return {};
    auto size = [&](size_t axis) { return static_cast<int>(hidden.shape[axis]); };
    const bool owns_keys = inputs_.tiling.owns_keys;
    const MaskBits bits = inputs_.bits = {size(0), size(1), size(owns_keys ? 3 : 2), size(owns_keys ? 2 : 3)};
    bits_ = builder_.temporary(DType::kInt32, {bits.batch, bits.heads, bits.own, bits.words()});
    Tensor cells = builder_.temporary(DType::kUInt8, {bits.batch, bits.heads, bits.cells_down(), bits.cells_across()});
    auto pack = kernel_for<PackMaskArgs>(operands);
    pack.read(pack->mask.hidden, hidden);
    pack.write(pack->new_hidden, bits_);
    pack.write(pack->new_cells, cells);
    pack.record(builder_, "pack_mask");
    return cells;
  }

  void list_tiles(const AttentionOperands& operands) {
    const Tensor cells = pack_mask(operands);
    if (!cells) return;
    lists_ =
        builder_.temporary(DType::kInt64, {inputs_.own_slots().count(), inputs_.list_heads(), inputs_.list_length()});
    auto list = kernel_for<ListTilesArgs>(operands);
    list.read(list->bits.cells, cells);
    list.write(list->new_lists, lists_);
    list.record(builder_, "list_tiles");
  }

  void forward(const AttentionOperands& operands, const StepLabel& label) {
    auto kernel = main_kernel_for<HopperAttentionArgs>(operands, builder_.zeros(DType::kInt32, {1}));
    if (table_) kernel->pages = pages_of(operands, table_);
    kernel.read(kernel->pages.table, table_);
    kernel.write(kernel->o, operands.output);
    kernel.write(kernel->lse, operands.lse);
    kernel.write(kernel->maxima, operands.maxima);
    kernel.write(kernel->corrections, operands.corrections);
    kernel.record(builder_, label.name, label.implementation, label.refusal);
  }

  void backward(const AttentionOperands& operands, const StepLabel& label) {
    const AttentionTiling& tiling = inputs_.tiling;
    const int64_t tiles = inputs_.other_slots().count() * inputs_.problem.heads;
    const Tensor statistics = builder_.temporary(DType::kFloat32, {tiles, 2, tiling.other_rows});
    const Tensor dq_sums = builder_.temporary(DType::kFloat32, {tiles, tiling.other_rows, tiling.qk_size});
    const Tensor turns = builder_.temporary(DType::kInt32, {tiles, kDqRounds});
    auto write_buffers = [&](auto& kernel) {
      kernel.write(kernel->buffers.dq_sums, dq_sums);
      kernel.write(kernel->buffers.turns, turns);
    };
    auto open = kernel_for<OpenAttentionBackwardArgs>(operands);
    open.read(open->o, operands.output);
    open.read(open->d_o, operands.output_gradient);
    open.read(open->lse, operands.lse);
    open.write(open->buffers.statistics, statistics);
    // Clearing it here spares the host a launch.
    const Tensor work_counter = builder_.temporary(DType::kInt32, {1});
    open.write(open->work_counter, work_counter);
    write_buffers(open);
    open.record(builder_, "attention_statistics");

    const auto& [dq, dk, dv] = operands.gradients;
    const bool partial = inputs_.work_heads() > inputs_.problem.groups;
    auto written = [&](const Tensor& gradient) {
      const Shape& shape = gradient.shape;
      return partial ? builder_.temporary(gradient.dtype, {shape[0], shape[1], inputs_.work_heads(), shape[3]})
                     : gradient;
    };
    const Tensor new_dk = written(dk), new_dv = written(dv);
    auto kernel = main_kernel_for<HopperAttentionBackwardArgs>(operands, work_counter);
    kernel->problem.dk = strides_of(new_dk, operands.keys.packed);
    kernel->problem.dv = strides_of(new_dv, operands.keys.packed);
    kernel.read(kernel->d_o, operands.output_gradient);
    kernel.read(const_cast<const float*&>(kernel->buffers.statistics), statistics);
    write_buffers(kernel);
    kernel.write(kernel->dk, new_dk);
    kernel.write(kernel->dv, new_dv);
    kernel.record(builder_, label.name, label.implementation, label.refusal);

    if (partial) {
      auto sum = kernel_for<SumPartialsArgs>(operands);
      sum.read(sum->partial_dk, new_dk);
      sum.read(sum->partial_dv, new_dv);
      sum.write(sum->dk, dk);
      sum.write(sum->dv, dv);
      sum.record(builder_, "sum_dk_dv");
    }
    // A layer's casting kernel counts a tile's place in 32 bits.
    if (operands.spec.takes_dq_sums && tiles * tiling.other_rows <= INT32_MAX) {
      dq_sums_ = {dq_sums, turns, operands.queries, operands.keys, tiling.other_rows, inputs_.problem.scale};
      return;
    }
    auto round = kernel_for<RoundDqArgs>(operands);
    round.read(round->dq_sums, dq_sums);
    round.read(round->turns, turns);
    round.write(round->dq, dq);
    round.record(builder_, "round_dq");
  }

  Builder& builder_;
  Tensor table_;          // of pages, or absent
  TiledInputs inputs_{};  // of the pass that is being recorded, without addresses
  Tensor bits_, lists_;
  std::optional<DqSums> dq_sums_;
};

bool is_too_large(const AttentionProblem& p) {
  const int64_t longest = std::max(p.queries, p.keys);
  if (longest > kMostPositions || p.batch > kMostWork) return true;
  const int64_t slots = p.is_packed() ? longest / 64 + p.batch : p.batch * ceil_div(longest, 64);
  auto spans_too_much = [&](const HeadStrides& strides, int64_t length, int64_t heads) {
    return strides.at(p.batch - 1, length > 1 ? length : 0, heads - 1) > kMostSpan;
  };
  const bool far_bias = p.biased && std::max(p.bias.query, p.bias.key) > kMostPositions;
  return slots > kMostWork / p.heads || far_bias || spans_too_much(p.q, p.queries, p.heads) ||
         spans_too_much(p.o, p.queries, p.heads) || spans_too_much(p.k, p.keys, p.groups) ||
         spans_too_much(p.v, p.keys, p.groups);
}

// From benchmarks/attention.py. The backward kernel may have to pad heads of 136 to 192 up to 256.
// It also gives the sums of dq a whole tile for each packed sequence,
// however short.
bool is_behind_cudnn(const AttentionProblem& p) {
  const int64_t widest = std::max(p.qk_size, p.v_size);
  const bool between_sizes = widest > 128 && widest <= 192;
  const bool mostly_padding = p.is_packed() && p.batch * p.heads >= 8192 && p.queries < 32 * p.batch;
  return (between_sizes && backward_tiling(p).qk_size == 256) || mostly_padding;
}

}  // namespace

// cuDNN comes next, and gives the same reasons for the dtype and the heads.
std::optional<Refusal> hopper_refusal(const AttentionFacts& facts, octavo_pass /*pass*/) {
  const AttentionProblem& p = facts.problem;
  if (facts.capability != 90 || p.dtype == DType::kFloat32 || !facts.aligned) return not_preferred();
  if (p.qk_size % 8 != 0 || p.v_size % 8 != 0 || std::max(p.qk_size, p.v_size) > 256) return not_preferred();
  if (p.batch == 0 || p.queries == 0 || p.keys == 0) return not_preferred();
  if (is_too_large(p))
    return refuse("Hopper's attention takes at most 2^28 positions, 2^30 tiles and tensors of 2^33 elements");
  return {};
}

// cuDNN's dropout is never preferred: on an H100 the masks of queries two apart correlate by 0.75. Nor is its
// bias, which may leave a row no key or only very negative scores.
std::optional<Refusal> hopper_first_refusal(const AttentionFacts& facts, octavo_pass pass) {
  const AttentionProblem& p = facts.problem;
  const bool cudnn_suits = p.dropout == 0 && !p.biased && !facts.masked && !cudnn_refusal(facts, pass);
  if (cudnn_suits && pass == OCTAVO_BACKWARD && is_behind_cudnn(p)) return not_preferred();
  return hopper_refusal(facts, pass);
}

std::unique_ptr<AttentionRecorder> hopper_recorder(Builder& builder, const AttentionFacts& /*facts*/) {
  return std::make_unique<HopperRecorder>(builder);
}

void record_hopper_bias_gradient(Builder& builder, const AttentionOperands& operands, const ScoreStrides& strides,
                                 const Tensor& result) {
  HopperRecorder(builder).bias_gradient(operands, strides, result);
}

bool hopper_takes_pages(const Target& target, const AttentionOperands& operands, const Tensor& table) {
  const auto& [q, k, v] = operands.inputs;
  const AttentionFacts facts{.capability = target.capability,
                             .problem = problem_over_pages(operands, table),
                             .aligned = is_aligned(operands.output)};
  const bool is_small = std::max(k.elements(), v.elements()) <= kMostSpan && k.shape[0] <= kMostWork;
  // TMA's swizzle repeats every 8 rows.
  return is_small && !hopper_refusal(facts, OCTAVO_FORWARD) && pages_of(operands, table).box_rows % 8 == 0;
}

void record_over_pages(Builder& builder, const AttentionOperands& operands, const Tensor& table) {
  HopperRecorder(builder, table).record(operands, OCTAVO_FORWARD, {"prompt_attention", "hopper"});
}

}  // namespace octavo
