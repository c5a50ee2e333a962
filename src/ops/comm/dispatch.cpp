#include "ops/comm/dispatch.h"

#include "ops/copy.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/produce.h"
#include "ops/routing.h"

namespace octavo {

Dispatch::Dispatch(Builder& builder, const Group& group, Tensor positions, int64_t chunks, int64_t capacity)
    : builder_(builder),
      group_(group),
      positions_(std::move(positions)),
      chunks_(chunks),
      capacity_(capacity),
      copies_(greater<int64_t>(positions_.elements(), 1)) {}

Pending Dispatch::start(int64_t chunk, const Tensor& copies, const Tensor& room) {
  return {builder_, group_, OCTAVO_ALL_TO_ALL, copies.slice(0, 0, copies_), room.slice(0, 0, capacity_), chunk + 1};
}

void Dispatch::send(const Tensor& tokens, const Tensor& probs, bool fp8) {
  const Builder::Scope scope(builder_, "dispatch");
  const Tensor copies = spread(builder_, tokens, positions_, probs, copies_);
  arrivals_.clear();
  if (fp8) return send_codes(copies);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const Pending rows = start(chunk, copies, builder_.temporary(copies.dtype, {capacity_, copies.columns()}));
    arrivals_.emplace_back([rows] { return rows.wait(); });
  }
}

// Scales that are powers of two let block scaling find the same values again. A copy keeps its scales by block, and
// they travel by row.
void Dispatch::send_codes(const Tensor& copies) {
  const Quantizer wire{.rule = {.target = largest_value(DType::kE4M3), .power_of_two = true}, .scheme = Scheme::kBlock};
  const Operand cast = produce(builder_, Source::of(copies), {wire});
  const Tensor by_row = duplicate(builder_, cast.rowwise_scales.blocks.swap_axes(0, 1), DType::kFloat32);
  const int64_t padded = round_up(capacity_, wire.padding());
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const Tensor codes = builder_.temporary(wire.format, {padded, cast.rowwise.columns()});
    const Tensor scales = builder_.temporary(DType::kFloat32, {padded, by_row.columns()});
    const Pending of_codes = start(chunk, cast.rowwise, codes), of_scales = start(chunk, by_row, scales);
    arrivals_.emplace_back([this, wire, copies, codes, scales, of_codes, of_scales] {
      static_cast<void>(of_codes.wait());
      static_cast<void>(of_scales.wait());
      const Factor arrived{codes, {}, capacity_, duplicate(builder_, scales.swap_axes(0, 1), DType::kFloat32), wire};
      const Tensor values = dequantize(builder_, arrived, copies.dtype);
      return dense(builder_, values.slice(0, 0, capacity_).slice(1, 0, copies.columns()), copies.dtype);
    });
  }
}

Tensor Dispatch::receive(int64_t chunk) {
  const Builder::Scope scope(builder_, "dispatch");
  return arrivals_.at(chunk)();
}

// All chunks return into one tensor, by which a wait names its collective. So only one is on its way at a time.
void Dispatch::send_back(int64_t chunk, const Tensor& rows) {
  const Builder::Scope scope(builder_, "collect");
  const Tensor room = returning_ ? returning_->wait() : builder_.temporary(rows.dtype, {copies_, rows.columns()});
  returning_.emplace(builder_, group_, OCTAVO_ALL_TO_ALL, rows, room, -(chunk + 1));
}

Tensor Dispatch::receive_back() {
  const Builder::Scope scope(builder_, "collect");
  return std::exchange(returning_, {}).value().wait();
}

}  // namespace octavo
