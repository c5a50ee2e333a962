// A task loads one tile in FP32, and quantizes the rows of its transpose and its own.
#include "contracts/grouped_quantize.h"

#include <algorithm>
#include <array>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "cpu/tile.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

void load_tile(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column, Tile& values) {
  const int64_t columns = lesser<int64_t>(kGroupTile, args.columns - column);
  const void* x = args.parts != nullptr ? args.parts[tile.group] : args.x;
  values.zeros(kGroupTile, kGroupTile);
  for (int r = 0; r < tile.rows; ++r) {
    const int64_t entry = args.entries != nullptr ? args.entries[tile.first + r] : tile.first + r;
    float* row = values.row(r);
    load(args.dtype, x, entry / args.slots * args.x_stride + column, columns, row);
    if (args.factors == nullptr) continue;
    for_each(columns, [row, factor = args.factors[entry]](int64_t i) { row[i] *= factor; });
    round_to(args.dtype, columns, row);
  }
}

// Whether a line belongs to a row that is not finite, which INT8 shows by its scale. If so, that is stored.
bool marks_nan(const GroupedCopy& copy, int64_t group, int64_t row) {
  const int64_t index = copy.strides.index(group, row, 0);
  if (is_finite(copy.measured[index])) return false;
  copy.scale_inv[index] = NAN;
  return true;
}

// It leaves the lines rotated, if the copy is.
void quantize_lines(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column, int direction,
                    Tile& lines) {
  const Quantizer& quantizer = args.quantizer;
  const GroupedCopy& copy = args.copies[direction];
  for (int line = 0; line < kGroupTile && quantizer.rotates(); ++line) rotate(lines.row(line), kGroupTile);
  std::array<uint32_t, kGroupTile> amaxes{};
  for (int line = 0; line < kGroupTile; ++line) amaxes[line] = largest_magnitude(lines.row(line), kGroupTile, 0);
  if (args.shares_amax(direction)) amaxes.fill(std::ranges::max(amaxes));
  for (int line = 0; line < kGroupTile; ++line) {
    float scale = args.scale_line(tile, column, direction, line, from_bits(amaxes[line]),
                                  [&](float* amax) { fold_amax(amax, amaxes[line]); });
    if (copy.codes == nullptr) continue;
    if (quantizer.rotates() && marks_nan(copy, tile.group, (direction == 0 ? tile.top : column) + line)) scale = NAN;
    const int64_t place =
        direction == 0 ? (tile.top + line) * args.width + column : (column + line) * args.height + tile.top;
    cast(quantizer.format, lines.row(line), kGroupTile, scale,
         copy.codes + tile.matrix * args.height * args.width + place);
  }
}

void quantize_tile(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column) {
  if (args.skips(tile)) return;
  thread_local Tile values, transposed;
  load_tile(args, tile, column, values);
  if (args.plain != nullptr) {
    values.store(args.dtype, args.plain, (tile.matrix * args.height + tile.top) * args.width + column, args.width);
  }
  if (args.tile_sums != nullptr) {
    float* sums = args.tile_sums + tile.top / kGroupTile * args.width + column;
    std::fill_n(sums, kGroupTile, 0.0F);
    for (int r = 0; r < tile.rows; ++r)
      for_each(kGroupTile, [=, row = values.row(r)](int64_t i) { sums[i] += row[i]; });
  }
  auto wanted = [](const GroupedCopy& copy) { return copy.codes != nullptr || copy.amax != nullptr; };
  if (wanted(args.copies[1])) {
    transposed.transpose_of(values);
    quantize_lines(args, tile, column, 1, transposed);
  }
  if (wanted(args.copies[0]) || args.recorded != nullptr) quantize_lines(args, tile, column, 0, values);
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const GroupedQuantizeArgs& args) {
  if (args.gate.is_shut()) return;
  const int64_t across = args.width / kGroupTile;
  parallel_for(args.matrices * args.height / kGroupTile * across,
               [&](int64_t task) { cpu::quantize_tile(args, args.place(task / across), task % across * kGroupTile); });
}

}  // namespace octavo
