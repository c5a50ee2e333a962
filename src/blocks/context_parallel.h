// Attention over sequences that are spread over the group of the options `context_parallel.*`, as contracts/shards.h
// says. Lengths and offsets are those of the whole sequences. The option context_parallel.exchange is one of:
//
//   p2p         keys and values go round a ring, and a rank attends to one rank's while the next travel
//   all_gather  they all travel at once, while a rank attends to its own; under a window each chunk then takes
//               just the keys that it sees
//   a2a         the ranks trade their tokens of all heads for all tokens of some heads
//
// The first two take their dropout masks from the input context_parallel.seeds, int64 [max(ranks, 2), 2].
#pragma once

#include "blocks/call.h"
#include "ops/attention/attention.h"
#include "ops/comm/collectives.h"

namespace octavo {

// How the tokens of one attention are spread. Without the options, it leaves everything as it is.
class ContextParallel {
 public:
  explicit ContextParallel(Call& call) : call_(call), group_(Group::read(call.options(), "context_parallel")) {}

  // The lines of all ranks together.
  [[nodiscard]] Sequences whole(Sequences lines) const;
  // Takes the sequences that were read for those lines. `sums` names the input with the queries' lengths.
  void cut(const std::string& sums, const Sequences& queries, const Sequences& keys);
  // This rank's rows of what checked_angles() gives for the whole.
  [[nodiscard]] Tensor own_angles(const Tensor& angles) const;

 private:
  friend class SpreadAttention;

  // Between dense [ranks, lines, positions, ...] and [lines, ranks * positions, ...]; or with `own`, this rank's part.
  void deal(const Tensor& from, const Tensor& to, bool to_whole, bool own) const;
  // One or both of the chunks that a rank has of each sequence.
  [[nodiscard]] Sequences chunks(int64_t rank, bool first, bool second) const;

  Call& call_;
  Group group_;
  Sequences sequences_, slots_;
};

// Attention on this rank's tokens, with the interface of the op.
class SpreadAttention {
 public:
  SpreadAttention(const ContextParallel& context, AttentionSpec spec, Heads inputs, Tensor output, Heads gradients);

  Tensor forward();
  Attention::Gradients backward(const Tensor& output_gradient);

 private:
  enum class Mode : uint8_t { kNone, kRing, kAllGather, kWindow, kAllToAll };

  // The attention of this rank's queries, or their second chunks, to one rank's keys, or their first chunks.
  struct Piece {
    int64_t step, source;
    AttentionSpec spec;

    [[nodiscard]] Tensor queries(const Tensor& heads) const;
    [[nodiscard]] Heads heads(const Tensor& q, const Tensor& key_values) const;
  };

  [[nodiscard]] Tensor key_values();  // k beside v
  void give_key_values(const Tensor& gradient);
  [[nodiscard]] Piece piece(int64_t step) const;
  // Calls body(piece, q, k beside v) for each rank's keys, starting with this one's.
  template <class Body>
  void for_each_piece(const Body& body);
  void fold(const Tensor& sums, const Tensor& part, const Tensor& part_lse = {});
  void forward_in_pieces();
  Attention::Gradients backward_in_pieces(const Tensor& output_gradient);

  // Those of all ranks, in the order of the sequences.
  [[nodiscard]] Tensor all_key_values();
  // The attention of this rank's first or second chunk to the keys in its window.
  [[nodiscard]] Attention window(int64_t half, const Tensor& key_values, const Tensor& d_key_values) const;
  void forward_in_windows();
  Attention::Gradients backward_in_windows(const Tensor& output_gradient);

  [[nodiscard]] Tensor some_heads(const Tensor& like) const;
  // Each of `from` becomes its fellow in `to`: some heads of all tokens, or the reverse.
  void trade(const std::vector<Tensor>& from, const std::vector<Tensor>& to, bool to_whole);
  [[nodiscard]] Tensor own_sinks(const Tensor& sinks) const;
  void forward_by_heads();
  Attention::Gradients backward_by_heads(const Tensor& output_gradient);

  const ContextParallel& context_;
  Builder& builder_;
  Group group_;
  Mode mode_ = Mode::kNone;
  AttentionSpec spec_;
  AttentionMask unapplied_mask_;
  Heads inputs_, gradients_, traded_gradients_;
  Tensor output_, lse_, seeds_;
  std::array<Tensor, 2> window_lses_;
  std::optional<Attention> attention_;  // of whole sequences
};

}  // namespace octavo
