// How many multiprocessors persistent kernels leave to other streams, such as those of collectives.
#pragma once

namespace octavo {

// From the environment variables by which trainers tell Transformer Engine, read once.
struct SmMargins {
  int all;                                          // NVTE_EXT_MARGIN_SM, which a Target's multiprocessors already lack
  int norm_forward, norm_backward, norm_inference;  // NVTE_{FWD,BWD,INF}_LAYERNORM_SM_MARGIN
};

inline constexpr int kLargestSmMargin = 1 << 16;

// Throws if one is not a whole number.
const SmMargins& sm_margins();

}  // namespace octavo
