// The light kernels on sequences and on attention's rows. Bad lengths and positions are errors here.
#include "contracts/attention_rows.h"
#include "cpu/items.h"
#include "runtime/error.h"

namespace octavo {
namespace {

constexpr const char* kInvert = "If True keeps a token in it, as in Hugging Face's, pass ~attention_mask.";

Span from_padding(const MeasureArgs& args, int64_t sequence) {
  int32_t length = 0;
  for (int64_t position = 0; position < args.length; ++position) {
    if (args.follows_padding(sequence, position)) {
      fail(OCTAVO_INVALID_ARGUMENT, "the padding mask (attention_mask, or padding", args.side,
           ") must be True only past the end of a sequence, got a token after padding at position ", position,
           " of sequence ", sequence, ". ", kInvert, " For other holes use the mask type arbitrary");
    }
    length += args.is_token(sequence, position) ? 1 : 0;
  }
  return {0, length};
}

Span from_sums(const MeasureArgs& args, int64_t sequence) {
  const Span span = args.from_sums(sequence);
  if (!span.is_bad()) return span;
  auto entries = [&](const int32_t* list) {
    return text(list[sequence], " and ", list[lesser(sequence + 1, args.entries - 1)], " for sequence ", sequence);
  };
  const std::string name = text("cu_seqlens", args.side);
  if (args.offsets == nullptr) {
    fail(OCTAVO_INVALID_ARGUMENT, name, " must start at 0, never fall, and give ", args.packed ? "all" : "each of the",
         " sequences at most ", args.length, " tokens, got ", entries(args.sums));
  }
  fail(OCTAVO_INVALID_ARGUMENT, name, " must start at 0 and never fall, and ", name, "_padded must leave room for each",
       " sequence within the ", args.length, " tokens, got ", entries(args.sums), ", padded ", entries(args.offsets));
}

}  // namespace

void run(Cpu /*cpu*/, const MeasureArgs& args) {
  bool has_token = false;
  for (int64_t b = 0; b < args.batch; ++b) {
    args.spans[b] = args.sums != nullptr ? from_sums(args, b) : from_padding(args, b);
    has_token |= args.spans[b].length > 0;
  }
  require(has_token || !args.needs_a_token, "the padding mask (attention_mask, or padding", args.side,
          ") must be True only for padding, got one that is True throughout. ", kInvert);
}

void run(Cpu /*cpu*/, const TokenAnglesArgs& args) {
  for (int64_t b = 0; b < args.map.batch; ++b) {
    require(args.fits(b), "the rotary angles must cover the ", args.map.span(b).length, " positions from ",
            args.first_position(b), " on of sequence ", b, ", got ", args.positions);
  }
  apply_to_items(args);
}

void run(Cpu /*cpu*/, const DropPathArgs& args) { apply_to_items(args); }
void run(Cpu /*cpu*/, const CopyHeadsArgs& args) { apply_to_items(args); }
void run(Cpu /*cpu*/, const FillPaddingArgs& args) { apply_to_items(args); }
void run(Cpu /*cpu*/, const SinkArgs& args) { apply_to_items(args); }
void run(Cpu /*cpu*/, const CorrectGradientArgs& args) { apply_to_items(args); }

void run(Cpu /*cpu*/, const DeltasArgs& args) {
  const AttentionProblem& problem = args.problem;
  for_each_item(problem.row_count(), [&](int64_t row) {
    const int64_t first = place_of_row(problem, problem.o, row);
    double sum = 0;
    for (int64_t at = first; at < first + problem.v_size; ++at) {
      sum += load_element(problem.dtype, args.o, at) * load_element(problem.dtype, args.d_o, at);
    }
    args.deltas[place_of_row(problem, problem.rows, row)] = static_cast<float>(sum);
  });
}

void run(Cpu /*cpu*/, const PerHeadArgs& args) {
  parallel_for(args.problem.heads, [&](int64_t head) {
    double result = args.neutral();
    for (int64_t token = 0; token < args.count(); ++token)
      result = args.combine<double>(result, args.term(head, token));
    args.results[head] = static_cast<float>(result);
  });
}

}  // namespace octavo
