// A task updates a row of tiles, which is contiguous, and casts each while it is still in the cache.
#include "contracts/update_weights.h"

#include <cstring>
#include <memory>
#include <span>

#include "cpu/multi_tensor.h"
#include "cpu/rows.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kTile = kTileRows;
using Entry = UpdateWeightsArgs::Entry;

// Its place is given within the entry.
class Tile {
 public:
  Tile(DType dtype, const Entry& entry, int64_t row, int64_t column)
      : entry_(entry), row_(entry.first_row + row), column_(column) {
    for (int64_t r = 0; r < kTile; ++r) {
      load(dtype, entry.data[kParam], (row + r) * entry.columns + column, kTile, &values_[r * kTile]);
    }
  }

  [[nodiscard]] uint32_t amax() const { return largest_magnitude(values_, kTile * kTile, 0); }

  void store_codes(float scale) {
    cast(DType::kE4M3, values_, kTile * kTile, scale, codes_);
    for (int64_t line = 0; line < kTile; ++line) {
      std::memcpy(entry_.codes[0] + (row_ + line) * entry_.columns + column_, &codes_[line * kTile], kTile);
      uint8_t* to = entry_.transposed(row_ / entry_.rows, row_, column_ + line);
      for (int64_t r = 0; r < kTile; ++r) to[r] = codes_[r * kTile + line];
    }
  }

 private:
  const Entry& entry_;
  int64_t row_, column_;  // in the weight
  float values_[kTile * kTile];
  uint8_t codes_[kTile * kTile];
};

uint64_t sum_terms(DType dtype, const Entry& entry, int64_t row) {
  const int64_t row_words = entry.columns * size_of(dtype) / 8, first = (entry.first_row + row) * row_words;
  const std::byte* bytes = element(entry.data[kParam], dtype, row * entry.columns);
  uint64_t sum = 0;
  for (int64_t index = 0; index < kTile * row_words; ++index) {
    uint64_t word = 0;
    std::memcpy(&word, bytes + 8 * index, sizeof word);
    sum += Entry::term(word, first + index);
  }
  return sum;
}

void update_tiles(const UpdateWeightsArgs& args, const Entry& entry, int64_t row) {
  update_range(args, entry, row * entry.columns, (row + kTile) * entry.columns);
  __atomic_fetch_add(entry.sum, sum_terms(args.dtypes[kParam], entry, row), __ATOMIC_RELAXED);
  const int64_t matrix = (entry.first_row + row) / entry.rows;
  for (int64_t column = 0; column < entry.columns; column += kTile) {
    const auto tile = std::make_unique<Tile>(args.dtypes[kParam], entry, row, column);
    const uint32_t amax = tile->amax();
    const float scale = args.tile_scale(entry, matrix, from_bits(amax));
    if (args.by_tiles) {
      entry.store_tile_scale(matrix, entry.first_row + row, column, scale);
    } else {
      fold_amax(entry.measured + matrix, amax);
    }
    tile->store_codes(scale);
  }
}

void close_tiles(const UpdateWeightsArgs& args, const Entry& entry, int64_t row) {
  const int64_t matrix = (entry.first_row + row) / entry.rows;
  if (row % entry.rows == 0) args.publish(entry, matrix, entry.first_row + row);
  if (!args.casts_again(entry, matrix)) return;
  for (int64_t column = 0; column < entry.columns; column += kTile) {
    std::make_unique<Tile>(args.dtypes[kParam], entry, row, column)->store_codes(args.right_scale(entry, matrix));
  }
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const UpdateWeightsArgs& args) {
  if (args.skips() && !args.closes) return;
  for (const cpu::Entry& entry : std::span(args.entries, args.count)) {
    parallel_for(entry.elements / entry.columns / kTileRows, [&](int64_t task) {
      (args.closes ? cpu::close_tiles : cpu::update_tiles)(args, entry, task * kTileRows);
    });
  }
}

void run(Cpu /*cpu*/, const ScaleCheckArgs& args) {
  if (*args.present != *args.earlier) return;
  for (int64_t matrix = 0; matrix < args.matrices; ++matrix) {
    args.compare(matrix);
    if (args.recorded != nullptr) cpu::fold_amax(args.recorded + matrix * kSlots, to_bits(args.amaxes[matrix]));
  }
}

}  // namespace octavo
