// Newton-Schulz and the optimizers' updates as the C API offers them. docs/optimizers.md lists their arguments.
#include <algorithm>

#include "blocks/recipe.h"
#include "catalog/catalog.h"
#include "ops/copy.h"
#include "ops/optim/multi_tensor.h"
#include "ops/optim/newton_schulz.h"
#include "ops/optim/update_weights.h"

namespace octavo {
namespace {

constexpr int64_t kMostSteps = 99, kMostWeightParts = int64_t{1} << 20;

struct CoefficientSet {
  std::vector<Polynomial> steps;
  bool repeats_last;  // past the end; the others start again
};

// docs/optimizers.md credits their authors.
CoefficientSet read_coefficient_set(Options& options) {
  const CoefficientSet quintic{{{4.0848, -6.8946, 2.9270},
                                {3.9505, -6.3029, 2.6377},
                                {3.7418, -5.5913, 2.3037},
                                {2.8769, -3.1427, 1.2046},
                                {2.8366, -3.0525, 1.2012}}};
  const CoefficientSet polar_express{{{8.2051, -22.9019, 16.4607},
                                      {4.0664, -2.8612, 0.5184},
                                      {3.9096, -2.8234, 0.5250},
                                      {3.2856, -2.4153, 0.4853},
                                      {2.2779, -1.6198, 0.3985},
                                      {1.8726, -1.2307, 0.3585},
                                      {1.8564, -1.2132, 0.3568},
                                      {1.8750, -1.2500, 0.3750}},
                                     true};
  const CoefficientSet cans{{{8.4703, -25.1081, 18.6293},
                             {4.1828, -3.1087, 0.5806},
                             {3.9619, -2.9541, 0.5630},
                             {3.2866, -2.4647, 0.5074},
                             {2.2737, -1.6447, 0.4162}},
                            true};
  const CoefficientSet aol{
      {{4.0098, -7.0585, 2.4635}, {3.4585, -5.5479, 2.5959}, {2.7573, -3.2939, 1.4254}, {2.7215, -3.0494, 1.3169}}};
  const CoefficientSet simple{{{3.4445, -4.7750, 2.0315}}};
  return options.choice<CoefficientSet>(
      "coefficients",
      {{"simple", simple}, {"quintic", quintic}, {"polar_express", polar_express}, {"cans", cans}, {"aol", aol}},
      quintic);
}

Iteration read_iteration(Options& options) {
  const auto count = static_cast<size_t>(options.integer("steps", 1, kMostSteps, 5));
  const double safety = options.real("safety", 1, 2, 1);
  const CoefficientSet set = options.has("a.0") ? CoefficientSet{} : read_coefficient_set(options);
  Iteration iteration{.accurate = options.flag("accurate"),
                      .eps = static_cast<float>(options.real("eps", 0, kLargestFloat, 0))};
  for (size_t step = 0; step < count; ++step) {
    auto given = [&](char letter) { return options.real(text(letter, '.', step), -1e6, 1e6); };
    const size_t known = set.steps.size();
    const auto [a, b, c] = known == 0 ? Polynomial{given('a'), given('b'), given('c')}
                                      : set.steps[set.repeats_last ? std::min(step, known - 1) : step % known];
    iteration.steps.push_back({a / safety, b / std::pow(safety, 3), c / std::pow(safety, 5)});
  }
  return iteration;
}

// As [batch, rows, columns].
Tensor read_matrices(Call& call, const Tensor& x) {
  require(x.rank() >= 2, "x must have at least two axes, got shape ", x.shape);
  const int64_t batch = count_elements(Shape(x.shape.begin(), x.shape.end() - 2));
  return dense(call.builder(), x, x.dtype).reshape({batch, x.shape[x.rank() - 2], x.columns()});
}

// The input of this name if there is one, so that it can change from run to run, or else the option.
template <class Args>
void read_setting(Call& call, Kernel<Args>& kernel, Setting& setting, const std::string& name, double most,
                  std::optional<double> fallback = {}) {
  kernel.read(setting.pointer, call.state(name, DType::kFloat32, {1}));
  const double least = name == "gain" ? -most : 0;
  if (!call.has(name)) setting.value = static_cast<float>(call.options().real(name, least, most, fallback));
}

template <class Args>
Kernel<Args> read_rule(Call& call, Rule rule) {
  Options& options = call.options();
  Kernel<Args> kernel;
  UpdateSettings& args = *kernel;
  args.rule = rule;
  read_setting(call, kernel, args.gain, "gain", kLargestFloat, 1);
  if (rule == Rule::kScale) {
    kernel.update(args.overflow, call.state("overflow", DType::kInt32, {1}));
    return kernel;
  }
  kernel.read(args.grad_scale, call.state("grad_scale", DType::kFloat32, {1}));
  kernel.read(args.found_inf, call.state("found_inf", DType::kFloat32, {1}));
  if (rule != Rule::kMomentum) {
    read_setting(call, kernel, args.lr, "lr", kLargestFloat);
    read_setting(call, kernel, args.weight_decay, "weight_decay", kLargestFloat, 0);
    args.late_decay = options.flag("late_decay", rule == Rule::kAdam);
    args.follow_param = options.flag("follow_param");
  }
  if (rule == Rule::kAdam) {
    read_setting(call, kernel, args.beta1, "beta1", 1, 0.9);
    read_setting(call, kernel, args.beta2, "beta2", 1, 0.999);
    read_setting(call, kernel, args.eps, "eps", kLargestFloat, 1e-8);
    args.bias_correction = options.flag("bias_correction", true);
    require(call.has("step"), "input step is required");
    kernel.read(args.step, call.state("step", DType::kInt32, {1}));
  } else if (call.has("first.0")) {
    read_setting(call, kernel, args.beta1, "momentum", kLargestFloat);
    if (rule == Rule::kSgd) read_setting(call, kernel, args.dampening, "dampening", 1, 0);
    args.nesterov = options.flag("nesterov");
  }
  return kernel;
}

UpdateTensors read_tensors(Call& call, Rule rule, size_t number, bool aligned = false) {
  constexpr std::array kNames{"gradient", "param", "master", "first", "second"};
  const bool adam = rule == Rule::kAdam;
  auto name_of_part = [&](size_t part) { return text(kNames.at(part), '.', number); };
  const bool has_master = (adam || rule == Rule::kSgd) && call.has(name_of_part(kMaster));
  const std::array<bool, kParts> present{true, !has_master || call.has(name_of_part(kParam)), has_master,
                                         rule == Rule::kSgd ? call.has("first.0") : rule != Rule::kScale, adam};
  const Shape shape = call.floats(name_of_part(kGradient)).shape;
  UpdateTensors tensors;
  if (adam) tensors.missed = call.state(text("missed.", number), DType::kInt32, {1});
  for (size_t part = 0; part < kParts; ++part) {
    if (!present.at(part)) continue;
    const std::string name = name_of_part(part);
    DType dtype = call.input(name).dtype;
    const bool fp8 = adam && part >= kFirst && (dtype == DType::kE4M3 || dtype == DType::kUInt8);
    if (!fp8) dtype = part == kMaster && !adam ? DType::kFloat32 : call.floats(name).dtype;
    tensors.parts.at(part) = aligned ? call.exact(name, dtype, shape) : call.state(name, dtype, shape);
    if (fp8 || (adam && part >= kMaster && dtype == DType::kFloat16)) {
      const Shape blocks{ceil_div(count_elements(shape), UpdateArgs::kBlock)};
      tensors.scale_invs.at(part) = call.exact(name + ".scale_inv", DType::kFloat32, blocks);
    }
  }
  require(tensors.parts[kMaster].dtype != DType::kBFloat16 || tensors.parts[kParam].dtype == DType::kBFloat16,
          name_of_part(kMaster), " is a remainder, as it is bfloat16, and needs a bfloat16 ", name_of_part(kParam));
  return tensors;
}

void check_part(const std::string& name, const UpdateTensors& part, const Tensor& first, size_t rank, bool grouped) {
  const Tensor& param = part.parts[kParam];
  require(param.rank() == rank, name, " must have ", rank, " axes, got shape ", param.shape);
  require(param.elements() > 0 && param.shape[rank - 2] % kTileRows == 0 && param.columns() % kTileRows == 0, name,
          " must have matrices whose sides are positive multiples of ", kTileRows, ", got shape ", param.shape);
  require(param.dtype == first.dtype && (grouped ? param.shape == first.shape : param.columns() == first.columns()),
          name, " must have the dtype and the ", grouped ? "shape" : "columns", " of its weight's first part, ",
          first.dtype, " and ", first.shape, ", got ", param.dtype, " and ", param.shape);
  require(std::ranges::none_of(part.scale_invs, [](const Tensor& each) { return static_cast<bool>(each); }),
          "the state of ", name, " must be float32 or bfloat16");
}

// Its parts are the tensors from `next` on.
UpdatedWeight read_weight(Call& call, Rule rule, const Quantizer& quantizer, size_t number, size_t& next) {
  const int64_t parts = call.options().integer(text("parts.", number), 1, kMostWeightParts, 1);
  const Tensor first = call.floats(text("param.", next));
  const bool grouped = call.options().flag("grouped"), stacked = grouped && parts == 1 && first.rank() == 3;
  UpdatedWeight weight{.experts = stacked ? first.shape[0] : (grouped ? parts : 0)};
  for (const size_t end = next + parts; next < end; ++next) {
    const std::string name = text("param.", next);
    require(call.has(name), "input ", name, " is required");
    check_part(name, weight.parts.emplace_back(read_tensors(call, rule, next, true)), first, stacked ? 3 : 2, grouped);
  }
  if (quantizer.scheme != Scheme::kTensor) return weight;
  const int64_t matrices = grouped ? weight.experts : 1;
  const Tensor scaling = call.state(text("scaling.", number), DType::kFloat32, {2, matrices * kSlots});
  weight.is_delayed = static_cast<bool>(scaling);
  weight.expected = scaling ? scaling.slice(1, static_cast<int64_t>(Slot::kWeight), 1)
                            : call.state(text("last_scale.", number), DType::kFloat32, {matrices});
  return weight;
}

}  // namespace

void plan_orthogonalize(Call& call) {
  const Tensor x = call.principal("x");
  const Tensor matrices = read_matrices(call, x);
  call.output("y", orthogonalize(call.builder(), matrices, read_iteration(call.options()), call.dtype()), x.shape);
}

// The work between two collectives. Stage 0 gives this shard's norms, and stage 1 takes the whole matrices'. From then
// on a stage gives a state and this shard's share of the Gram matrices, whose sum the next takes, until one gives y.
void plan_orthogonalize_shard(Call& call) {
  Builder& builder = call.builder();
  const Tensor input = call.principal("x");
  const Tensor x = read_matrices(call, input);
  const bool tall = call.options().choice<bool>("split", {{"rows", true}, {"columns", false}});
  NewtonSchulz steps(builder, read_iteration(call.options()), x.shape, tall, true);
  const auto stage = static_cast<size_t>(call.options().integer("stage", 0, static_cast<int64_t>(steps.runs()) + 1));
  const Shape batch{x.shape[0]};
  if (stage == 0) {
    return call.output("norms", row_norms(builder, {x.reshape({x.shape[0], x.shape[1] * x.shape[2]})}), batch);
  }
  Tensor state;
  if (stage == 1) {
    state = steps.normalize(x, call.exact("norms", DType::kFloat32, batch));
  } else {
    const Tensor gram = steps.unpack(call.exact("gram", DType::kFloat32, steps.triangle_shape()));
    state = steps.advance(stage - 2, call.exact("state", steps.state_dtype(), steps.state_shape()), gram, call.dtype());
  }
  if (stage > steps.runs()) return call.output("y", state, input.shape);
  call.output("next_state", state, state.shape);
  call.output("next_gram", steps.pack(steps.gram(state)), steps.triangle_shape());
}

void plan_update(Call& call) {
  const Rule rule = call.options().choice<Rule>(
      "rule", {{"adam", Rule::kAdam}, {"sgd", Rule::kSgd}, {"momentum", Rule::kMomentum}, {"scale", Rule::kScale}});
  std::vector<UpdateTensors> tensors{read_tensors(call, rule, 0)};
  while (call.has(text("gradient.", tensors.size()))) tensors.push_back(read_tensors(call, rule, tensors.size()));
  update(call.builder(), "update", read_rule<UpdateArgs>(call, rule), tensors);
}

void plan_update_weights(Call& call) {
  const Rule rule = call.options().choice<Rule>("rule", {{"adam", Rule::kAdam}, {"sgd", Rule::kSgd}});
  const std::optional<Quantizer> quantizer = read_quantizer(call.options(), "");
  require(quantizer && quantizer->format == DType::kE4M3, "option format must be e4m3");
  require(quantizer->scheme == Scheme::kTensor || (quantizer->scheme == Scheme::kBlock && quantizer->square),
          "option scheme must be tensor, or block with the flag square");
  std::vector<UpdatedWeight> weights;
  for (size_t next = 0; weights.empty() || call.has(text("gradient.", next));) {
    weights.push_back(read_weight(call, rule, *quantizer, weights.size(), next));
  }
  const std::vector<WrittenCopies> results =
      update_weights(call.builder(), read_rule<UpdateWeightsArgs>(call, rule), *quantizer, weights);
  for (size_t number = 0; number < results.size(); ++number) {
    const WrittenCopies& copies = results[number];
    auto output = [&](const char* name, const char* suffix, const Tensor& tensor) {
      if (tensor) call.output(text(name, '.', number, suffix), tensor, tensor.shape);
    };
    for (size_t copy = 0; copy < 2; ++copy) {
      const char* name = copy == 0 ? "rowwise" : "columnwise";
      output(name, "", copies.codes.at(copy));
      output(name, quantizer->has_blocks() && weights[number].experts == 0 ? ".block_scales" : ".scale_inv",
             copies.scales.at(copy));
    }
    output("checksum", "", copies.checksum);
    output("scale", "", copies.used.scale);
    output("amax", "", copies.used.amax);
  }
}

void plan_l2_norm(Call& call) {
  Builder& builder = call.builder();
  std::vector<Tensor> rows;
  for (std::string name = "x.0"; rows.empty() || call.has(name); name = text("x.", rows.size())) {
    const Tensor x = call.floats(name);
    builder.allow_any_address(x);
    rows.push_back(dense(builder, x, x.dtype).reshape({1, x.elements()}));
  }
  const Tensor norms = row_norms(builder, rows);
  call.output("norm", row_norms(builder, {norms.reshape({1, norms.elements()})}), {1});
  call.output("norms", norms, norms.shape);
}

}  // namespace octavo
