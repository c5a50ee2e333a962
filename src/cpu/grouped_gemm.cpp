// A task owns 128 columns of a strip. It decodes its factors to FP32, a block of the summed axis at a time.
#include "contracts/grouped_gemm.h"

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "cpu/tile.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

// Rows of a factor, from place k of the summed axis on, in the orientation in which they are stored.
void load_block(Tile& tile, const GroupedMatrices& factor, int64_t matrix, int64_t row, int64_t rows, int64_t k,
                int64_t depth) {
  const int64_t first = matrix * factor.matrix_stride;
  if (factor.transposed) {
    return tile.load(factor.dtype, factor.data, first + k * factor.stride + row, factor.stride, depth, rows);
  }
  tile.load(factor.dtype, factor.data, first + row * factor.stride + k, factor.stride, rows, depth);
}

void apply_block_scales(Tile& tile, const GroupedMatrices& factor, int64_t group, int64_t row, int64_t k) {
  for (int64_t r = 0; r < tile.rows() && factor.has_blocks(); ++r) {
    const float scale = factor.block_scale(group, row + r, k);
    for_each(tile.columns(), [scale, values = tile.row(r)](int64_t i) { values[i] *= scale; });
  }
}

void multiply_strip(const GroupedGemmArgs& args, const Strip& strip, int64_t column) {
  if (strip.rows == 0) return;
  const int64_t columns = lesser<int64_t>(kGroupTile, args.n - column);
  thread_local Tile a, b, b_transposed, sums;
  sums.zeros(strip.rows, columns);
  for (int64_t k = strip.start; k < strip.end; k += kGroupTile) {
    const int64_t depth = lesser<int64_t>(kGroupTile, strip.end - k);
    load_block(a, args.a, 0, strip.a_row, strip.rows, k, depth);
    apply_block_scales(a, args.a, strip.group, strip.a_row, k);
    load_block(args.b.transposed ? b_transposed : b, args.b, strip.b_matrix, column, columns, k, depth);
    apply_block_scales(b, args.b, strip.group, column, k);
    if (!args.b.transposed) b_transposed.transpose_of(b);
    if (args.a.transposed) {
      sums.add_transposed_product(a, b_transposed);
    } else {
      sums.add_product(a, b_transposed);
    }
  }
  for (int64_t r = 0; r < strip.rows; ++r) {
    float* values = sums.row(r);
    for (int64_t c = 0; c < columns; ++c) values[c] = args.finish(strip, r, column + c, values[c]);
  }
  sums.store(args.dtype, args.d, strip.d_row * args.n + column, args.n);
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const GroupedGemmArgs& args) {
  const int64_t across = ceil_div(args.n, kGroupTile);
  parallel_for(args.strips() * across,
               [&](int64_t task) { cpu::multiply_strip(args, args.strip(task / across), task % across * kGroupTile); });
}

}  // namespace octavo
