#include "runtime/sm_margins.h"

#include <charconv>
#include <cstdlib>
#include <string>

#include "runtime/error.h"

namespace octavo {
namespace {

int read_margin(const char* name) {
  const char* setting = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Octavo never writes the environment
  const std::string digits = setting != nullptr && *setting != '\0' ? setting : "0";
  int margin = -1;
  const char* end = digits.data() + digits.size();
  const bool whole = std::from_chars(digits.data(), end, margin).ptr == end;
  require(whole && margin >= 0 && margin <= kLargestSmMargin, "the environment variable ", name,
          " must be a number of multiprocessors, got '", digits, "'");
  return margin;
}

}  // namespace

const SmMargins& sm_margins() {
  static const SmMargins margins{read_margin("NVTE_EXT_MARGIN_SM"), read_margin("NVTE_FWD_LAYERNORM_SM_MARGIN"),
                                 read_margin("NVTE_BWD_LAYERNORM_SM_MARGIN"),
                                 read_margin("NVTE_INF_LAYERNORM_SM_MARGIN")};
  return margins;
}

}  // namespace octavo
