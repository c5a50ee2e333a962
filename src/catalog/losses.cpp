// The losses as the C API offers them: `target` holds an id per row, and the output `loss` is FP32.
// With the options `tensor_parallel.*`, each rank of that group has an equal part of the vocabulary.
#include <algorithm>
#include <limits>

#include "catalog/catalog.h"
#include "ops/copy.h"
#include "ops/cross_entropy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

constexpr int64_t kChunkLogits = int64_t{1} << 27;
constexpr int64_t kMaxChunks = 256;  // bounds the size of a plan

struct Loss {
  CrossEntropy op;
  Shape shape;
  Group group;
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
  const CrossEntropySpec spec{.vocabulary = count_elements({vocabulary, group.ranks}),
                              .ignored_id = options.integer("ignore_index", Limits::min(), Limits::max(), -100),
                              .smoothing = static_cast<float>(options.real("label_smoothing", 0, 1, 0)),
                              .mean = options.flag("mean"),
                              .group = group};
  return {{call.builder(), spec, dense(call.builder(), target, target.dtype).reshape({x.rows()})},
          spec.mean ? Shape{} : shape,
          group};
}

// Returns the gradient of the loss.
Tensor finish_forward(Call& call, Loss& loss) {
  call.output("loss", loss.op.loss(), loss.shape);
  call.builder().begin_backward();
  return call.builder().output_gradient("loss", DType::kFloat32, loss.shape);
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

Factor plain(const Tensor& matrix) { return over_columns({matrix.shape[0], matrix.shape[1], matrix}); }
Factor transposed(const Tensor& matrix) { return over_rows({matrix.shape[0], matrix.shape[1], matrix}); }

// The operands of logits = x * weight^T + bias, in the compute dtype. Each pass makes its own, so no copy is saved.
struct Head {
  Head(Call& call, int64_t vocabulary)
      : builder(call.builder()),
        x(call.matrix(call.input("x"))),
        weight(call.matrix(call.input("weight"))),
        bias(call.optional("bias", {vocabulary})) {}

  [[nodiscard]] Tensor logits(Span tokens, Span words) const {
    return gemm(builder, "fprop", plain(tokens.of(x)), plain(words.of(weight)),
                {.dtype = x.dtype, .bias = words.of(bias)});
  }

  Builder& builder;
  Tensor x, weight, bias;
};

// A gradient that is gathered over the chunks: either each gives some of its rows, or each adds to all, in FP32.
class Gathered {
 public:
  Gathered(Builder& builder, std::string name, const Tensor& input, bool by_rows)
      : builder_(builder), name_(std::move(name)), by_rows_(by_rows) {
    if (by_rows) result_ = builder.temporary(input.dtype, {input.rows(), input.columns()});
  }

  void add_product(Span rows, const Factor& a, const Factor& b) {
    if (by_rows_) {
      copy(builder_, gemm(builder_, name_, a, b, {.dtype = result_.dtype}), rows.of(result_));
    } else {
      result_ = gemm(builder_, name_, a, b, {.dtype = DType::kFloat32, .residual = result_});
    }
  }

  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  Builder& builder_;
  std::string name_;
  bool by_rows_;
  Tensor result_;
};

}  // namespace

void plan_cross_entropy(Call& call) {
  const Tensor x = call.principal("x");
  Loss loss = read_loss(call, x, x.columns());
  loss.op.forward(call.matrix(x), 0);
  const Tensor dy = finish_forward(call, loss);
  call.gradient(x, loss.op.backward(dy, call.matrix(x), 0, 0));
}

// The cross entropy of x * weight^T + bias. Each pass computes the logits a chunk at a time, and keeps none.
void plan_linear_cross_entropy(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  const Tensor weight = call.operand("weight");
  require(weight.rank() == 2 && weight.columns() == x.columns(), "weight must have shape [vocabulary, ", x.columns(),
          "] to fit the input, got ", weight.shape);
  const Span all_tokens{0, x.rows()};
  const Span all_words{0, weight.rows()};
  Loss loss = read_loss(call, x, all_words.count);
  const int64_t chunk_logits = call.options().integer("chunk_logits", 1, kMaxElements, kChunkLogits);
  const int64_t logits = count_elements({all_tokens.count, all_words.count});
  const int64_t chunks = std::clamp<int64_t>(ceil_div(logits, chunk_logits), 1, kMaxChunks);

  const Head forward(call, all_words.count);
  for (const Span tokens : cut(all_tokens.count, chunks)) {
    loss.op.forward(forward.logits(tokens, all_words), tokens.first);
  }
  const Tensor dy = finish_forward(call, loss);

  // With each row's statistics known, either axis can be cut. Cutting the longer leaves the FP32 sums to the smaller
  // gradient: those of a large vocabulary's weight would take more memory than all the logits.
  const bool by_tokens = all_tokens.count >= all_words.count;
  const std::vector<Span> spans = cut(by_tokens ? all_tokens.count : all_words.count, chunks);
  const Head head(call, all_words.count);
  Gathered dx(builder, "dgrad", x, by_tokens);
  Gathered dweight(builder, "wgrad", weight, !by_tokens);
  const Tensor bias_parts = builder.temporary(DType::kFloat32, {by_tokens ? std::ssize(spans) : 1, all_words.count});
  for (int64_t chunk = 0; chunk < std::ssize(spans); ++chunk) {
    const Span tokens = by_tokens ? spans[chunk] : all_tokens;
    const Span words = by_tokens ? all_words : spans[chunk];
    const Tensor dlogits = loss.op.backward(dy, head.logits(tokens, words), tokens.first, words.first);
    dx.add_product(tokens, plain(dlogits), transposed(words.of(head.weight)));
    dweight.add_product(words, transposed(dlogits), transposed(tokens.of(head.x)));
    const Tensor sums = sum_rows(builder, produce(builder, Source::of(dlogits)).tile_sums, DType::kFloat32);
    copy(builder, sums, words.of(bias_parts.slice(0, by_tokens ? chunk : 0, 1).reshape({all_words.count})));
  }
  // The sum travels in x's dtype, while the other gradients are finished.
  std::optional<Pending> sum;
  if (loss.group) sum = all_sum(builder, loss.group, dense(builder, dx.result(), x.dtype));
  call.gradient(weight, dweight.result());
  if (head.bias) call.gradient(call.input("bias"), sum_rows(builder, bias_parts, call.input("bias").dtype));
  call.gradient(x, sum ? sum->wait() : dx.result());
}

}  // namespace octavo
