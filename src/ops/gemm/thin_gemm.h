// The forward GEMM of few tokens with a weight that is stored in FP8, as in decoding.
#pragma once

#include "formats/activation.h"
#include "ops/gemm/gemm.h"

namespace octavo {

// What gemm() gives, for tokens in E4M3 or in 16 bits. Absent where that is the better or the only way.
// With a gated activation it gives the activation of that.
Tensor try_thin_gemm(Builder& builder, const std::string& name, const Factor& tokens, const Factor& weight,
                     const GemmSpec& spec, const Activation& activation = {});

}  // namespace octavo
