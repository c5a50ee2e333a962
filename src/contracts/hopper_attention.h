// Octavo's attention for compute capability 9.0, in BF16 and FP16. It computes what contracts/attention.h says.
//
// A thread block owns a tile of one side, the queries in the forward pass and the keys in the backward pass, and walks
// over the tiles of the other side. Tiles start at the beginning of their sequence.
#pragma once

#include "contracts/attention.h"
#include "contracts/attention_gradient.h"

namespace octavo {

// Heads are padded with zeros up to one of the sizes that there are kernels for.
struct AttentionTiling {
  bool owns_keys;
  int qk_size, v_size;
  int own_rows, other_rows;

  static constexpr AttentionTiling forward(int64_t qk, int64_t v) {
    if (qk <= 64 && v <= 64) return {false, 64, 64, 128, 128};
    if (qk <= 192 && v <= 128) return {false, qk <= 128 ? 128 : 192, 128, 128, 128};
    return {false, 256, 256, 128, 64};
  }
  // Heads of 192 leave registers for plain scores only.
  static constexpr AttentionTiling backward(int64_t qk, int64_t v, bool plain_scores) {
    if (qk <= 64 && v <= 64) return {true, 64, 64, 128, 128};
    if (qk <= 128 && v <= 128) return {true, 128, 128, 128, 64};
    if (qk <= 192 && v <= 128 && plain_scores) return {true, 192, 128, 128, 64};
    return {true, 256, 256, 64, 64};
  }
  // A block owns a tile of the bias, and takes heads of any size 64 columns at a time.
  static constexpr AttentionTiling bias_gradient() { return {false, 64, 64, 128, 128}; }

  // Whether shared memory has room for tiles of a bias.
  [[nodiscard]] constexpr bool can_stage_bias() const { return qk_size <= 128; }
};

// Numbers the tiles of all sequences, with no count of the earlier ones': packed sequence b takes the slots from
// start / rows + b on, which leaves it enough. Some slots stay empty.
struct TileSlots {
  TokenMap map;
  int rows;

  [[nodiscard]] OCTAVO_PORTABLE int per_line() const {
    const auto length = static_cast<int>(map.length);
    return map.packed ? length / rows + static_cast<int>(map.batch) : (length + rows - 1) / rows;
  }
  [[nodiscard]] OCTAVO_PORTABLE int64_t count() const { return map.lines() * per_line(); }
  [[nodiscard]] OCTAVO_PORTABLE int first_of(int sequence) const {
    return map.packed ? map.spans[sequence].start / rows + sequence : sequence * per_line();
  }
  [[nodiscard]] OCTAVO_PORTABLE int sequence_of(int slot) const {
    if (!map.packed) return slot / per_line();
    return static_cast<int>(map.last_up_to(slot, [&](int64_t b) { return first_of(static_cast<int>(b)); }));
  }
};

// A boolean mask as bits, in rows of the own side. Along an axis that the mask broadcasts, a cell repeats its one
// value.
struct MaskBits {
  static constexpr int kCell = 64;
  enum : uint8_t { kShows = 1, kHides = 2 };
  int batch, heads, own, other;  // the mask's sizes
  const uint32_t* hidden;        // [batch, heads, own, words()]; null if there is no mask
  const uint8_t* cells;          // [batch, heads, cells_down(), cells_across()]: what each square of kCell does

  [[nodiscard]] OCTAVO_PORTABLE int cells_down() const { return (own + kCell - 1) / kCell; }
  [[nodiscard]] OCTAVO_PORTABLE int cells_across() const { return (other + kCell - 1) / kCell; }
  [[nodiscard]] OCTAVO_PORTABLE int words() const { return cells_across() * (kCell / 32); }
  [[nodiscard]] OCTAVO_PORTABLE int64_t matrix(int sequence, int head) const {
    return int64_t{batch > 1 ? sequence : 0} * heads + (heads > 1 ? head : 0);
  }
};

// A tile of the other side that is not hidden whole.
struct alignas(8) VisibleTile {
  uint32_t number : 31;
  uint32_t partial : 1;  // whether some of its scores may be hidden
  uint32_t turn;         // 1 + the last earlier own tile of the sequence that meets it, or 0
};

// Keys and values in the pages of a cache, each of which is a line of k and v. Only for the forward pass.
struct Pages {
  const int32_t* table;  // [batch, width]: each sequence's pages in order; null if there is no cache
  int width, count, size;
  int box_rows;  // of a tile, that lie in one page
};

enum class ScoreVariant : uint8_t {
  kPlain,    // a positive multiple of the products, which is only masked
  kDropout,  // the same, with dropout
  kGeneral,
  kStagedBias,  // general scores whose only term is a bias, which TMA loads
};

OCTAVO_PORTABLE constexpr bool is_general(ScoreVariant variant) { return variant >= ScoreVariant::kGeneral; }

OCTAVO_PORTABLE ScoreVariant unstaged_variant(const AttentionProblem& p) {
  if (!(p.scale > 0) || p.softcap != 0 || p.biased || p.alibi) return ScoreVariant::kGeneral;
  return p.dropout > 0 ? ScoreVariant::kDropout : ScoreVariant::kPlain;
}

struct TiledInputs : AttentionInputs {
  AttentionTiling tiling;
  int heads_of_work;  // the query heads that a block takes together: 1 in the forward pass, and else a share of a group
  bool deterministic;
  bool stages_bias;
  float scale_over_cap;
  Pages pages;
  MaskBits bits;
  // With a mask, [own slots, list_heads(), list_length()]. The first entry of each list holds the count of the rest.
  const VisibleTile* lists;
  uint32_t* work_counter;  // starts at 0

  [[nodiscard]] OCTAVO_PORTABLE TileSlots own_slots() const {
    return {tiling.owns_keys ? key_map() : query_map(), tiling.own_rows};
  }
  [[nodiscard]] OCTAVO_PORTABLE TileSlots other_slots() const {
    return {tiling.owns_keys ? query_map() : key_map(), tiling.other_rows};
  }
  [[nodiscard]] OCTAVO_PORTABLE int work_heads() const { return static_cast<int>(problem.heads) / heads_of_work; }
  [[nodiscard]] OCTAVO_PORTABLE int list_heads() const { return bits.heads > 1 ? work_heads() : 1; }
  [[nodiscard]] OCTAVO_PORTABLE int list_length() const {
    return 1 + (static_cast<int>(other_slots().map.length) + tiling.other_rows - 1) / tiling.other_rows;
  }
  [[nodiscard]] OCTAVO_PORTABLE ScoreVariant variant() const {
    return stages_bias ? ScoreVariant::kStagedBias : unstaged_variant(problem);
  }
};

struct PackMaskArgs : TiledInputs {
  uint32_t* new_hidden;
  uint8_t* new_cells;
};

struct ListTilesArgs : TiledInputs {
  VisibleTile* new_lists;
};

struct HopperAttentionArgs : TiledInputs {
  void* o;
  float* lse;
  float* maxima;       // or null
  float* corrections;  // or null, as it is without a bias
};

// The backward pass is three kernels, which keep these for each slot of queries and each head, in an order of their
// own.
struct QueryTileBuffers {
  float* statistics;  // [2, other_rows]: the lse and the deltas
  float* dq_sums;     // [other_rows, qk_size], as DqPiece says
  uint32_t* turns;    // [kDqRounds]: 1 + the last tile of keys that has written them, or else the first; 0 for none

  // Where a query's statistic lies, such that one load of 16 bytes gives a thread those of four of its columns.
  static OCTAVO_PORTABLE int place_of_statistic(int query) {
    return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
  }
};

// Writes the statistics, and clears the turns.
struct OpenAttentionBackwardArgs : TiledInputs {
  const void* o;
  const void* d_o;
  const float* lse;
  QueryTileBuffers buffers;
};

// dk and dv have work_heads() heads, with the problem's strides. Where those are more than the groups, they are
// partial.
struct HopperAttentionBackwardArgs : TiledInputs {
  const void* d_o;
  QueryTileBuffers buffers;
  void* dk;
  void* dv;
};

// Adds up dk and dv if they are partial.
struct SumPartialsArgs : TiledInputs {
  const void* partial_dk;  // dense [lines, keys, work_heads(), size]
  const void* partial_dv;
  void* dk;
  void* dv;
};

// Scales and rounds the sums, unless the producer of contracts/attention_gradient.h reads them.
struct RoundDqArgs : TiledInputs {
  const float* dq_sums;
  const uint32_t* turns;
  void* dq;
};

// What BiasGradientArgs says. Its sequences are not packed.
struct HopperBiasGradientArgs : TiledInputs {
  const void* d_o;
  const float* lse;
  const float* deltas;
  int bias_batch, bias_heads;
  ScoreStrides strides;
  bool rounds;  // to the heads' dtype, into aligned rows; or else it is FP32
  void* d_bias;
};

// Tells the producer of contracts/attention_gradient.h where each token's sums and angles are.
struct PlaceTokensArgs {
  TileSlots slots;  // of the queries
  const Span* key_spans;
  bool sequence_first;   // the rows are ordered by position and then by line
  bool angles_by_token;  // or else by position
  TokenPlace* places;

  [[nodiscard]] OCTAVO_PORTABLE TokenPlace of_row(int64_t row) const {
    const TokenMap& map = slots.map;
    const int64_t token = sequence_first ? row % map.batch * map.length + row / map.batch : row;
    const auto [sequence, index] = map.locate(token);
    const bool attends = index >= 0 && (key_spans == nullptr || key_spans[sequence].length > 0);
    const int64_t query = attends ? int64_t{slots.first_of(static_cast<int>(sequence))} * slots.rows + index : -1;
    return {static_cast<int32_t>(query), static_cast<int32_t>(angles_by_token ? token : token % map.length)};
  }
};

void run(Cuda, const PackMaskArgs& args);
void run(Cuda, const ListTilesArgs& args);
void run(Cuda, const HopperAttentionArgs& args);
void run(Cuda, const OpenAttentionBackwardArgs& args);
void run(Cuda, const HopperAttentionBackwardArgs& args);
void run(Cuda, const SumPartialsArgs& args);
void run(Cuda, const RoundDqArgs& args);
void run(Cuda, const HopperBiasGradientArgs& args);
void run(Cuda, const PlaceTokensArgs& args);

}  // namespace octavo
