// Sequence parallelism's products in chunks, one for each rank's tokens. A chunk's GEMM runs beside another's transfer.
#include "blocks/tensor_parallel.h"
#include "ops/copy.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

// An all-gather in steps. At each a rank passes on the chunk that it got last, which starts as its own.
class RingGather {
 public:
  RingGather(Builder& builder, const Group& group, const Tensor& own)
      : builder_(builder), group_(group), height_(own.shape[0]), place_(group.rank) {
    Shape shape = own.shape;
    shape[0] *= group.ranks;
    whole_ = builder.temporary(own.dtype, shape);
    copy(builder, own, chunk(place_));
  }

  // The chunk of the rank before the last one's. The next is then on its way.
  Tensor next() {
    if (pending_) static_cast<void>(std::exchange(pending_, {})->wait());
    const Tensor arrived = chunk(place_);
    place_ = (place_ + group_.ranks - 1) % group_.ranks;
    if (place_ != group_.rank) pending_.emplace(builder_, group_, OCTAVO_SHIFT, arrived, chunk(place_), 1);
    return arrived;
  }

  // After a next() for each rank.
  [[nodiscard]] const Tensor& whole() const { return whole_; }

 private:
  [[nodiscard]] Tensor chunk(int64_t rank) const { return whole_.slice(0, rank * height_, height_); }

  Builder& builder_;
  Group group_;
  int64_t height_, place_;
  Tensor whole_;
  std::optional<Pending> pending_;
};

// Such chunks also start at aligned addresses.
bool is_whole_chunk(int64_t rows) { return rows > 0 && rows % kQuantizedPadding == 0; }

}  // namespace

// A chunk must get the codes that it has in the whole.
bool TensorParallel::gathers_in_ring(Slot slot, const Operand& own, const Quantization& quantization) const {
  const std::optional<Quantizer>& quantizer = quantization.quantizer;
  return ring_gather_ && gathers(slot) && is_whole_chunk(own.rows) &&
         (!quantizer || (quantizer->scheme != Scheme::kNv && !quantizer->square));
}

TensorParallel::RingProduct TensorParallel::gather_and_multiply(const std::string& name, Slot slot, const Operand& own,
                                                                const Quantization& quantization, const Factor& b,
                                                                const GemmSpec& spec) const {
  // The same forms travel as in gather().
  const bool many_scales = quantization.has_many_scales();
  const bool as_codes = quantization.quantizer && (!many_scales || slot == Slot::kInput);
  Operand cast{own.rows, own.columns};
  if (as_codes)
    cast = many_scales ? produce(builder_, Source::of(own.plain), quantization) : cast_alike(own.plain, quantization);
  Operand chunk = cast;
  Tensor& values = as_codes ? chunk.rowwise : chunk.plain;
  Tensor& scales = chunk.rowwise_scales.blocks ? chunk.rowwise_scales.blocks : chunk.rowwise_scales.scale_inv;
  RingGather ring(builder_, group_, as_codes ? cast.rowwise : own.plain);
  std::optional<RingGather> ring_of_scales;
  if (as_codes && many_scales) ring_of_scales.emplace(builder_, group_, scales);

  const Tensor result = builder_.temporary(spec.dtype, {own.rows * group_.ranks, b.rows});
  for (int64_t step = 0; step < group_.ranks; ++step) {
    values = ring.next();
    if (ring_of_scales) scales = ring_of_scales->next();
    const int64_t first = (group_.rank + group_.ranks - step) % group_.ranks * own.rows;
    GemmSpec part = spec;
    part.destination = result.slice(0, first, own.rows);
    if (spec.residual) part.residual = spec.residual.slice(0, first, own.rows);
    const bool casts = many_scales && !as_codes;
    gemm(builder_, name, over_columns(casts ? produce(builder_, Source::of(values), quantization) : chunk), b, part);
  }

  if (as_codes && slot == Slot::kInput) return {result, cast};
  if (as_codes) return {result, whole_of_codes(own, cast, ring.whole())};
  Operand whole = produce(builder_, Source::of(ring.whole()), quantization);
  whole.tile_sums = own.tile_sums;
  return {result, whole};
}

// Each chunk goes straight to its rank, so no GEMM waits for a transfer, and a rank's own comes last.
std::function<Tensor()> TensorParallel::multiply_and_reduce(const std::string& name, const Factor& a, const Factor& b,
                                                            const GemmSpec& spec) const {
  const int64_t rows = a.rows / group_.ranks;
  if (!ring_scatter_ || !scatters_ || !is_whole_chunk(rows) || !has_separable_rows(a)) {
    return [sum = reduce(gemm(builder_, name, a, b, spec))] { return sum.wait(); };
  }
  auto product_for = [&](int64_t distance) {
    return gemm(builder_, name, some_rows(builder_, a, (group_.rank + distance) % group_.ranks * rows, rows), b, spec);
  };
  std::vector<Pending> others;
  for (int64_t distance = 1; distance < group_.ranks; ++distance) {
    others.push_back(shift(builder_, group_, product_for(distance), distance));
  }
  return [this, others, own = product_for(0)] {
    Tensor sum = own;
    for (const Pending& other : others) sum = produce(builder_, Source::combination(other.wait(), {}, {}, sum)).plain;
    return sum;
  };
}

}  // namespace octavo
