// The losses as the C API offers them: `target` holds an id per row, and the output `loss` is FP32.
// With the options `tensor_parallel.*`, each rank of that group has an equal part of the vocabulary.
#include <algorithm>
#include <limits>

#include "blocks/weight.h"
#include "catalog/catalog.h"
#include "ops/copy.h"
#include "ops/cross_entropy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

constexpr int64_t kChunkLogits = int64_t{1} << 27;
constexpr double kLargestSoftcap = 1e30;  // its inverse is a normal FP32 number too
constexpr int64_t kMaxChunks = 256;       // bounds the size of a plan

struct Loss {
  CrossEntropy op;
  Shape shape;
  Group group;
  bool reduces;
};

// The loss of the rows of `x`.
Loss read_loss(Call& call, const Tensor& x, int64_t vocabulary) {
  const Tensor target = call.input("target");
  if (target.dtype != DType::kInt64 && target.dtype != DType::kInt32) {
    fail(OCTAVO_INVALID_DTYPE, "target must have dtype int64 or int32, got ", target.dtype);
  }
  const Shape shape(x.shape.begin(), x.shape.end() - 1);
  require(target.shape == shape, "target must have shape ", shape, ", got ", target.shape);
  require(vocabulary > 0, "the vocabulary must have at least one entry, got 0");
  if (target.is_dense()) call.builder().allow_any_address(target);
  using Limits = std::numeric_limits<int64_t>;
  Options& options = call.options();
  const Group group = Group::read(options, "tensor_parallel");
  const bool mean = options.flag("mean"), sum = options.flag("sum");
  require(!mean || !sum, "options mean and sum cannot be combined");
  const double softcap = options.real("softcap", 0, kLargestSoftcap, 0);
  require(softcap == 0 || softcap >= 1 / kLargestSoftcap, "option softcap must be 0 or at least ", 1 / kLargestSoftcap,
          ", got ", softcap);
  const CrossEntropySpec spec{.vocabulary = count_elements({vocabulary, group.ranks}),
                              .ignored_id = options.integer("ignore_index", Limits::min(), Limits::max(), -100),
                              .smoothing = static_cast<float>(options.real("label_smoothing", 0, 1, 0)),
                              .softcap = static_cast<float>(softcap),
                              .reduction = mean ? Reduction::kMean : (sum ? Reduction::kSum : Reduction::kNone),
                              .group = group};
  return {{call.builder(), spec, dense(call.builder(), target, target.dtype).reshape({x.rows()})},
          mean || sum ? Shape{} : shape,
          group,
          mean || sum};
}

// Returns the gradients of the rows' losses.
Tensor finish_forward(Call& call, Loss& loss) {
  call.output("loss", loss.op.loss(), loss.shape);
  call.builder().begin_backward();
  return loss.op.row_gradients(call.builder().output_gradient("loss", DType::kFloat32, loss.shape));
}

struct Span {
  int64_t first, count;

  [[nodiscard]] Tensor of(const Tensor& tensor) const { return tensor ? tensor.slice(0, first, count) : tensor; }
};

// Cuts `size` into at most `chunks` spans, and at least one. Each starts aligned, and a large one at a GEMM's tile.
std::vector<Span> cut(int64_t size, int64_t chunks) {
  const int64_t even = ceil_div(size, chunks);
  const int64_t step = round_up(even, even > 256 ? 256 : 16);
  std::vector<Span> spans{{0, std::min(step, size)}};
  for (int64_t first = step; first < size; first += step) spans.push_back({first, std::min(step, size - first)});
  return spans;
}

// A gradient that is gathered over the chunks: either each gives some of its rows, or each adds to all.
class Gathered {
 public:
  Gathered(Builder& builder, std::string name, const Tensor& input, DType dtype, bool by_rows,
           bool fast_accumulation = false)
      : builder_(builder),
        name_(std::move(name)),
        by_rows_(by_rows),
        fast_accumulation_(fast_accumulation),
        result_(builder.temporary(dtype, {input.rows(), input.columns()})) {}

  void add_product(Span rows, const Factor& a, const Factor& b) {
    gemm(builder_, name_, a, b,
         {.dtype = result_.dtype,
          .residual = std::exchange(started_, true) && !by_rows_ ? result_ : Tensor{},
          .fast_accumulation = fast_accumulation_,
          .destination = by_rows_ ? rows.of(result_) : result_});
  }

  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  Builder& builder_;
  std::string name_;
  bool by_rows_, fast_accumulation_, started_ = false;
  Tensor result_;
};

// The cross entropy of the logits x * weight^T + bias, of which one chunk exists at a time.
class Head {
 public:
  explicit Head(Call& call)
      : call_(call),
        builder_(call.builder()),
        x_(call.principal("x")),
        weight_(call.operand("weight")),
        tokens_{0, x_.rows()},
        words_{0, count_words(x_, weight_)},
        loss_(read_loss(call, x_, words_.count)) {}

  void plan() { loss_.reduces ? plan_total() : plan_each_token(); }

 private:
  static int64_t count_words(const Tensor& x, const Tensor& weight) {
    require(weight.rank() == 2 && weight.columns() == x.columns(), "weight must have shape [vocabulary, ", x.columns(),
            "] to fit the input, got ", weight.shape);
    return weight.rows();
  }

  [[nodiscard]] int64_t count_chunks(int64_t default_logits) const;
  [[nodiscard]] int64_t logits_for_total(const Recipe& recipe) const;
  [[nodiscard]] Tensor bias() const { return call_.optional("bias", {words_.count}); }
  void hand_over(const Tensor& dx, const Tensor& dweight, const Tensor& bias_parts, const Multiplier& multiplier = {});
  void plan_total();
  void plan_each_token();

  Call& call_;
  Builder& builder_;
  Tensor x_, weight_;
  Span tokens_, words_;
  Loss loss_;
};

int64_t Head::count_chunks(int64_t default_logits) const {
  const int64_t each = call_.options().integer("chunk_logits", 1, kMaxElements, default_logits);
  return std::clamp<int64_t>(ceil_div(count_elements({tokens_.count, words_.count}), each), 1, kMaxChunks);
}

// Each chunk of tokens rewrites the FP32 sums of the weight's gradient, so a chunk may take as much memory as those.
// A single chunk needs no sums, and may take theirs too.
int64_t Head::logits_for_total(const Recipe& recipe) const {
  if (!call_.wants_gradient("weight")) return kChunkLogits;
  const int64_t bytes_per_logit = size_of(call_.dtype()) + (recipe.quantizes() ? 2 : 0);
  const int64_t logits = weight_.elements() * size_of(DType::kFloat32) / bytes_per_logit;
  const bool all_fit = count_elements({tokens_.count, words_.count}) <= 2 * logits;
  return std::clamp(all_fit ? 2 * logits : logits, kChunkLogits, kMaxElements);
}

void Head::hand_over(const Tensor& dx, const Tensor& dweight, const Tensor& bias_parts, const Multiplier& multiplier) {
  auto finished = [&](const Tensor& gradient, DType dtype) {
    if (!multiplier.scale) return dense(builder_, gradient, dtype);
    Tensor result = builder_.temporary(dtype, gradient.shape);
    copy(builder_, gradient, result, multiplier);
    return result;
  };
  // The sum travels in x's dtype, while the other gradients are finished.
  const Tensor own = finished(dx, x_.dtype);
  std::optional<Pending> sum;
  if (loss_.group) sum = all_sum(builder_, loss_.group, own);
  call_.gradient(weight_, finished(dweight, weight_.dtype));
  if (call_.has("bias")) {
    const Tensor bias = call_.input("bias");
    call_.gradient(bias, finished(sum_rows(builder_, bias_parts, DType::kFloat32), bias.dtype));
  }
  call_.gradient(x_, sum ? sum->wait() : own);
}

// The gradients of a mean or a sum are known but for one factor. So the forward pass makes them while it has the
// logits, and the backward pass multiplies them by that factor.
void Head::plan_total() {
  const DType dtype = call_.dtype();
  const Recipe recipe(call_.options());
  const Tensor scaling = recipe.quantizes() ? call_.state("scaling", DType::kFloat32, {2, kSlots}) : Tensor{};
  const std::vector<Span> spans = cut(tokens_.count, count_chunks(logits_for_total(recipe)));
  Weight weight(call_, "weight", x_.columns());
  require(!weight.transposed(), "option transposed_weights is not for a loss");
  const Factor forward_weight = weight.forward(recipe.quantization(Slot::kWeight, scaling));
  const Factor backward_weight = weight.backward(recipe);
  const Tensor x = call_.matrix(x_), bias = this->bias();

  // No loss scale is known yet. The logits' gradients are at most 1, so this one puts them at the top of FP16's range.
  // Their sums would leave that range, and are kept in FP32.
  const float gain = dtype == DType::kFloat16 ? 0x1p15F : 1;
  const bool narrow = spans.size() == 1 && dtype == DType::kBFloat16 && weight_.dtype == dtype;
  Gathered dx(builder_, "dgrad", x_, DType::kFloat32, true, recipe.fast_dgrad);
  Gathered dweight(builder_, "wgrad", weight_, narrow ? dtype : DType::kFloat32, false, recipe.fast_wgrad);
  const Tensor bias_parts = builder_.temporary(DType::kFloat32, {std::ssize(spans), words_.count});
  for (int64_t chunk = 0; chunk < std::ssize(spans); ++chunk) {
    const Span tokens = spans[chunk];
    const Operand input = produce(builder_, Source::of(tokens.of(x)), recipe.quantization(Slot::kInput, scaling));
    const Tensor logits = gemm(builder_, "fprop", over_columns(input), forward_weight,
                               {.dtype = dtype, .bias = bias, .fast_accumulation = recipe.fast_fprop});
    loss_.op.forward(logits, tokens.first, gain);
    // Without that factor they would mislead a delayed scale, so they are measured.
    const RoundingSite rounding = recipe.rounds_stochastically() ? call_.rounding() : RoundingSite{};
    const Operand dlogits = produce(builder_, Source::of(logits), recipe.quantization(Slot::kGradient, {}, rounding));
    dx.add_product(tokens, over_columns(dlogits), backward_weight);
    dweight.add_product(words_, recipe.wgrad_gradient(builder_, dlogits, dtype),
                        recipe.wgrad_input(builder_, input, dtype));
    copy(builder_, sum_rows(builder_, dlogits.tile_sums, DType::kFloat32),
         bias_parts.slice(0, chunk, 1).reshape({words_.count}));
  }
  hand_over(dx.result(), dweight.result(), bias_parts, {1 / gain, finish_forward(call_, loss_)});
}

// Each token's loss has a gradient of its own, so the backward pass computes the logits again.
void Head::plan_each_token() {
  // Each pass makes its own operands in the compute dtype, so that no copy is saved.
  Tensor x = call_.matrix(x_), weight = call_.matrix(weight_), bias = this->bias();
  auto logits_of = [&](Span tokens, Span words) {
    return gemm(builder_, "fprop", over_columns(tokens.of(x)), over_columns(words.of(weight)),
                {.dtype = x.dtype, .bias = words.of(bias)});
  };
  const int64_t chunks = count_chunks(kChunkLogits);
  for (const Span tokens : cut(tokens_.count, chunks)) loss_.op.forward(logits_of(tokens, words_), tokens.first);
  const Tensor dy = finish_forward(call_, loss_);

  x = call_.matrix(x_);
  weight = call_.matrix(weight_);
  bias = this->bias();
  // With each row's statistics known, either axis can be cut. Cutting the longer leaves the FP32 sums to the smaller
  // gradient: those of a large vocabulary's weight would take more memory than all the logits.
  const bool by_tokens = tokens_.count >= words_.count;
  const std::vector<Span> spans = cut(by_tokens ? tokens_.count : words_.count, chunks);
  Gathered dx(builder_, "dgrad", x_, by_tokens ? x_.dtype : DType::kFloat32, by_tokens);
  Gathered dweight(builder_, "wgrad", weight_, by_tokens ? DType::kFloat32 : weight_.dtype, !by_tokens);
  const Tensor bias_parts = builder_.temporary(DType::kFloat32, {by_tokens ? std::ssize(spans) : 1, words_.count});
  for (int64_t chunk = 0; chunk < std::ssize(spans); ++chunk) {
    const Span tokens = by_tokens ? spans[chunk] : tokens_;
    const Span words = by_tokens ? words_ : spans[chunk];
    const Tensor logits = logits_of(tokens, words);
    loss_.op.backward(logits, logits, tokens.first, words.first, dy);
    dx.add_product(tokens, over_columns(logits), over_rows(words.of(weight)));
    dweight.add_product(words, over_rows(logits), over_rows(tokens.of(x)));
    const Tensor sums = sum_rows(builder_, produce(builder_, Source::of(logits)).tile_sums, DType::kFloat32);
    copy(builder_, sums, words.of(bias_parts.slice(0, by_tokens ? chunk : 0, 1).reshape({words_.count})));
  }
  hand_over(dx.result(), dweight.result(), bias_parts);
}

}  // namespace

void plan_cross_entropy(Call& call) {
  const Tensor x = call.principal("x");
  Loss loss = read_loss(call, x, x.columns());
  loss.op.forward(call.matrix(x), 0);
  const Tensor dy = finish_forward(call, loss);
  const Tensor logits = call.matrix(x), dx = call.builder().temporary(logits.dtype, logits.shape);
  loss.op.backward(logits, dx, 0, 0, dy);
  call.gradient(x, dx);
}

void plan_linear_cross_entropy(Call& call) { Head(call).plan(); }

}  // namespace octavo
