// Lets an earlier GEMM do a cast on the side, as plan/side_jobs.h says.
#pragma once

#include "contracts/side_cast.h"
#include "ops/quantize/produce.h"

namespace octavo {

// The side job for this cast, without its scales. Empty if contracts/side_cast.h does not take it.
std::optional<Kernel<SideCast>> side_cast(Builder& builder, const Source& source, const Quantization& quantization,
                                          const Operand& result);
// Says that it may take the place of the step just recorded.
void offer_side_cast(Builder& builder, Kernel<SideCast>& cast);

}  // namespace octavo
