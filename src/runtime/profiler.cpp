#include "runtime/profiler.h"

#if OCTAVO_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace octavo {

#if OCTAVO_WITH_CUDA
namespace {

// Null unless a profiler is attached.
nvtxDomainHandle_t domain() {
  static nvtxDomainRegistration* const handle = nvtxDomainCreateA("octavo");
  return handle;
}

}  // namespace

bool is_profiler_attached() { return domain() != nullptr; }

ProfilerRange::ProfilerRange(const std::string& name, const char* suffix) {
  if (domain() == nullptr) return;
  const std::string whole = name + suffix;
  nvtxEventAttributes_t event{NVTX_VERSION, sizeof event};
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = whole.c_str();
  nvtxDomainRangePushEx(domain(), &event);
}

ProfilerRange::~ProfilerRange() {
  if (domain() != nullptr) nvtxDomainRangePop(domain());
}
#else
bool is_profiler_attached() { return false; }
ProfilerRange::ProfilerRange(const std::string& /*name*/, const char* /*suffix*/) {}
ProfilerRange::~ProfilerRange() = default;
#endif

}  // namespace octavo
