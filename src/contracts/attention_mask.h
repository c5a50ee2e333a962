// Boolean masks of attention, in which True hides a key.
#pragma once

#include "formats/portable.h"

namespace octavo {

// Strides of [batch, heads, queries, keys], which are 0 along an axis that is broadcast.
struct ScoreStrides {
  int64_t batch, head, query, key;

  [[nodiscard]] OCTAVO_PORTABLE int64_t at(int64_t b, int64_t h, int64_t i, int64_t j) const {
    return b * batch + h * head + i * query + j * key;
  }
};

// The columns of one row that hold one of the two values.
struct Columns {
  int32_t first = INT32_MAX, last = -1;

  OCTAVO_PORTABLE void add(const Columns& other) {
    first = lesser(first, other.first);
    last = greater(last, other.last);
  }
  [[nodiscard]] OCTAVO_PORTABLE bool are_run_of(int64_t count) const { return int64_t{last} - first + 1 == count; }
};

// The summary of one row.
struct MaskRow {
  Columns hidden, visible;
  int32_t hidden_count = 0;

  OCTAVO_PORTABLE void add(int64_t first, int32_t count, bool hides) {
    const Columns run{static_cast<int32_t>(first), static_cast<int32_t>(first + count - 1)};
    if (hides) {
      hidden.add(run);
      hidden_count += count;
    } else {
      visible.add(run);
    }
  }
  OCTAVO_PORTABLE void add(const MaskRow& other) {
    hidden.add(other.hidden);
    visible.add(other.visible);
    hidden_count += other.hidden_count;
  }

  // False only if the columns from `low` to `high` are all hidden.
  [[nodiscard]] OCTAVO_PORTABLE bool may_show(int64_t low, int64_t high, int64_t columns) const {
    return columns == 1 ? hidden_count == 0 : visible.first <= high && visible.last >= low;
  }
  // False only if they are all visible.
  [[nodiscard]] OCTAVO_PORTABLE bool may_hide(int64_t low, int64_t high, int64_t columns) const {
    if (low > high || hidden_count == 0) return false;
    if (columns == 1) return true;
    if (hidden.last < low || hidden.first > high) return false;
    return !(visible.are_run_of(columns - hidden_count) && visible.first <= low && visible.last >= high);
  }
};

struct Mask {
  const uint8_t* hidden;  // null if there is no mask
  ScoreStrides strides;
  int64_t rows, columns;     // its sizes along queries and keys; 1 is broadcast
  bool by_token;             // rows and columns count the tokens of a packed line, not positions within each sequence
  const MaskRow* summaries;  // contracts/mask_inspection.h writes them
  ScoreStrides summary_strides;

  [[nodiscard]] OCTAVO_PORTABLE const MaskRow& summary(int64_t b, int64_t head, int64_t row) const {
    return summaries[summary_strides.at(b, head, lesser(row, rows - 1), 0)];
  }
  [[nodiscard]] OCTAVO_PORTABLE bool covers(int64_t row, int64_t column) const {
    return (rows == 1 || row < rows) && (columns == 1 || column < columns);
  }
  // Lengths live on the device, so a sequence may outgrow its mask. That is refused elsewhere, and not read here.
  [[nodiscard]] OCTAVO_PORTABLE bool hides(int64_t b, int64_t head, int64_t row, int64_t column) const {
    return hidden != nullptr && (!covers(row, column) || hidden[strides.at(b, head, row, column)] != 0);
  }
  // Whether it hides the same keys from every head and query, as a padding mask does.
  [[nodiscard]] OCTAVO_PORTABLE bool is_per_key() const { return rows == 1 && columns > 1 && strides.head == 0; }
};

}  // namespace octavo
