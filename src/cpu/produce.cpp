// The elementwise kernel. A task takes kTileRows rows by kWidth columns: it produces one row at a time in FP32,
// rounds it to the compute dtype, and hands it to a writer for each sink.
#include "contracts/produce.h"

#include <array>
#include <bit>
#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/error.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kWidth = 256;
using Row = std::array<float, kWidth>;

struct Region {
  int64_t row, rows, column, columns;
};

// A sink, and the scale that it casts with.
struct Destination {
  Sink sink;
  float scale;

  [[nodiscard]] bool is_wanted() const {
    return sink.plain != nullptr || sink.casts() || sink.tile_sums != nullptr || sink.amax != nullptr;
  }
};

// Stores one region of a sink in every form that is wanted.
class Writer {
 public:
  Writer(const ProduceArgs& args, const Destination& to, Region region)
      : sink_(to.sink), scale_(to.scale), dtype_(args.dtype), padded_rows_(padded(args.rows)), region_(region) {
    if (sink_.columnwise != nullptr) words_.resize(padded(region.rows) / 4 * kWordStride);
  }

  void put(int64_t r, float* values) {
    const int64_t count = region_.columns;
    if (sink_.plain != nullptr) {
      store(dtype_, sink_.plain, (region_.row + r) * sink_.columns + region_.column, count, values);
    }
    if (sink_.amax == nullptr && sink_.tile_sums == nullptr && !sink_.casts()) return;
    round_to(dtype_, count, values);
    if (sink_.amax != nullptr) amax_ = largest_magnitude(values, count, amax_);
    if (sink_.tile_sums != nullptr) for_each(count, [=, sums = sums_.data()](int64_t i) { sums[i] += values[i]; });
    if (!sink_.casts()) return;
    uint8_t* codes = sink_.rowwise != nullptr ? rowwise(r) : codes_.data();
    cast(sink_.format, values, count, scale_, codes);
    if (sink_.columnwise == nullptr) return;
    for_each(count, [=, words = &words_[r / 4 * kWordStride], shift = static_cast<uint32_t>(r % 4 * 8)](int64_t i) {
      words[i] |= uint32_t{codes[i]} << shift;
    });
  }

  void finish() {
    if (sink_.amax != nullptr) fold_amax(sink_.amax, amax_);
    if (sink_.tile_sums != nullptr) {
      store(DType::kFloat32, sink_.tile_sums, region_.row / kTileRows * sink_.columns + region_.column, region_.columns,
            sums_.data());
    }
    const int64_t rows = padded(region_.rows);
    if (sink_.rowwise != nullptr) {
      for (int64_t r = region_.rows; r < rows; ++r) memset(rowwise(r), 0, region_.columns);
    }
    if (sink_.columnwise == nullptr) return;
    for (int64_t c = 0; c < region_.columns; ++c) {
      uint8_t* to = sink_.columnwise + (region_.column + c) * padded_rows_ + region_.row;
      const uint32_t* from = &words_[c];
      for (int64_t quad = 0; quad < rows / 4; ++quad) memcpy(to + quad * 4, from + quad * kWordStride, 4);
    }
  }

 private:
  static constexpr int64_t kWordStride = kWidth + 16;  // not a power of two, which would crowd a few cache sets
  static_assert(std::endian::native == std::endian::little);

  static int64_t padded(int64_t size) { return round_up(size, kQuantizedPadding); }
  uint8_t* rowwise(int64_t r) { return sink_.rowwise + (region_.row + r) * padded(sink_.columns) + region_.column; }

  Sink sink_;
  float scale_;
  DType dtype_;
  int64_t padded_rows_;
  Region region_;
  uint32_t amax_ = 0;
  Row sums_{};
  std::array<uint8_t, kWidth> codes_{};
  std::vector<uint32_t> words_;  // a column's codes from four rows in each, so that the transposition moves words
};

// Produces the rows of one region.
class Source {
 public:
  Source(const ProduceArgs& args, Region region) : args_(args), region_(region) {
    if (args.bias != nullptr) load(args.dtype, args.bias, region.column, region.columns, bias_.data());
    if (args.producer != Producer::kNorm) return;
    load(args.dtype, args.gamma, region.column, region.columns, gain_.data());
    for (float& gain : gain_) gain += args.gamma_offset;
  }

  void produce(int64_t r) {
    const int64_t row = region_.row + r;
    const RowPart part = args_.part_of(row);
    read(part.x, (row - part.first_row) * args_.x_stride, result);
    switch (args_.producer) {
      case Producer::kCopy:
        return;
      case Producer::kAttentionGradient:
        fail(OCTAVO_FAILED, "the CPU keeps no sums of attention");
      case Producer::kCombine:
        return combine(row);
      case Producer::kNorm:
        return norm(row);
      case Producer::kActivation:
      case Producer::kActivationGradient:
        if (args_.activation.gated) read(args_.x, row * args_.x_stride + args_.columns, linear);
        return with_curve(args_.activation.curve, [&]<Curve kCurve>() {
          return args_.producer == Producer::kActivation ? activation<kCurve>() : activation_gradient<kCurve>(row);
        });
    }
  }

  Row result{};
  Row linear{};     // of a gated activation: b, and then its gradient
  Row activated{};  // f(x), made again beside its gradient

 private:
  void read(const void* data, int64_t row_start, Row& to) const {
    load(args_.dtype, data, row_start + region_.column, region_.columns, to.data());
  }

  void combine(int64_t row) {
    float* x = result.data();
    if (args_.bias != nullptr) for_each(region_.columns, [=, bias = bias_.data()](int64_t i) { x[i] += bias[i]; });
    if (args_.dropout.seed != nullptr) {
      for_each(ceil_div(region_.columns, 4), [=, dropout = args_.dropout, first = region_.column / 4](int64_t quad) {
        const RandomBits bits = dropout.draw(row, first + quad);
        for (int64_t word = 0; word < 4; ++word) x[quad * 4 + word] *= dropout.factor(bits.word[word]);
      });
    }
    if (args_.other == nullptr) return;
    read(args_.other, row * args_.other_stride, other_);
    for_each(region_.columns, [=, residual = other_.data()](int64_t i) { x[i] += residual[i]; });
  }

  void norm(int64_t row) {
    const float mean = args_.mean != nullptr ? args_.mean[row] : 0;
    const float rstd = args_.rstd[row];
    for_each(region_.columns, [=, x = result.data(), gain = gain_.data(), bias = bias_.data()](int64_t i) {
      x[i] = normalize(x[i], mean, rstd, gain[i], bias[i]);
    });
  }

  template <Curve kCurve>
  void activation() {
    const Activation f = args_.activation;
    float* a = result.data();
    if (f.gated) {
      for_each(region_.columns, [=, b = linear.data()](int64_t i) { a[i] = activate<kCurve>(f, a[i], b[i]).value; });
    } else {
      for_each(region_.columns, [=](int64_t i) { a[i] = activate<kCurve>(f, a[i]).value; });
    }
  }

  template <Curve kCurve>
  void activation_gradient(int64_t row) {
    read(args_.other, row * args_.other_stride, other_);
    const Activation f = args_.activation;
    const float* dy = other_.data();
    float* a = result.data();
    float* y = activated.data();
    if (f.gated) {
      for_each(region_.columns, [=, b = linear.data()](int64_t i) {
        const Activated at = activate<kCurve>(f, a[i], b[i]);
        y[i] = at.value;
        a[i] = dy[i] * at.by_a;
        b[i] = dy[i] * at.by_b;
      });
    } else {
      for_each(region_.columns, [=](int64_t i) {
        const Activated at = activate<kCurve>(f, a[i]);
        y[i] = at.value;
        a[i] = dy[i] * at.by_a;
      });
    }
  }

  const ProduceArgs& args_;
  Region region_;
  Row other_{}, gain_{}, bias_{};
};

void produce_region(const ProduceArgs& args, const std::array<Destination, 2>& to, Region region) {
  Source source(args, region);
  std::vector<std::pair<Writer, float*>> writers;
  writers.reserve(3);
  auto connect = [&](const Destination& destination, int64_t shift, Row& values) {
    if (!destination.is_wanted()) return;
    const Region shifted{region.row, region.rows, region.column + shift, region.columns};
    writers.emplace_back(Writer(args, destination, shifted), values.data());
  };
  connect(to[0], 0, source.result);
  if (args.producer == Producer::kActivationGradient) {
    if (args.activation.gated) connect(to[0], args.columns, source.linear);
    connect(to[1], 0, source.activated);
  }
  for (int64_t r = 0; r < region.rows; ++r) {
    source.produce(r);
    for (auto& [writer, values] : writers) writer.put(r, values);
  }
  for (auto& [writer, values] : writers) writer.finish();
}

// The scale is read before any task starts, since the tasks may fold into the amax that it comes from.
Destination open(const Sink& sink) {
  const float scale = sink.source.get();
  if (sink.scale != nullptr) *sink.scale = scale;
  if (sink.scale_inv != nullptr) *sink.scale_inv = 1 / scale;
  return {sink, scale};
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const ProduceArgs& args) {
  if (args.gate.is_shut()) return;
  std::array<cpu::Destination, 2> to{};
  if (args.measure) {
    if (args.sinks[0].source.is_known()) return;
    to[0].sink.amax = args.sinks[0].amax;
  } else {
    to = {cpu::open(args.sinks[0]), cpu::open(args.sinks[1])};
    const ScaleGuess& guess = args.guess;
    if (guess.notes != nullptr) {
      guess.notes[0] = to_bits(to[0].scale);
      guess.notes[1] = ~guess.notes[0];
    }
    if (guess.kept != nullptr) *guess.kept = to[0].scale;
    if (guess.was(to[0].scale) && args.sinks[0].plain == nullptr && args.sinks[0].tile_sums == nullptr) return;
  }
  const int64_t across = ceil_div(args.columns, cpu::kWidth);
  parallel_for(ceil_div(args.rows, kTileRows) * across, [&](int64_t task) {
    const int64_t row = task / across * kTileRows;
    const int64_t column = task % across * cpu::kWidth;
    cpu::produce_region(args, to,
                        {row, lesser(kTileRows, args.rows - row), column, lesser(cpu::kWidth, args.columns - column)});
  });
}

}  // namespace octavo
