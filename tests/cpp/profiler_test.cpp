// Attaches to NVTX as a profiler would, and reads the ranges of a pass.
#if OCTAVO_WITH_CUDA
#include <gtest/gtest.h>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <string>

#include "session.h"

namespace octavo::tests {
namespace {

// Null unless this thread listens.
thread_local std::string* ranges = nullptr;

nvtxDomainHandle_t create_domain(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char*>(name));
}

int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* event) {
  if (ranges != nullptr && std::string(reinterpret_cast<const char*>(domain)) == "octavo") {
    ranges->append("(").append(event->message.ascii);
  }
  return 0;
}

int pop(nvtxDomainHandle_t /*domain*/) {
  if (ranges != nullptr) ranges->append(")");
  return 0;
}

int attach(NvtxGetExportTableFunc_t export_table) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}

TEST(Profiler, RangesNameTheOpAndItsSteps) {
  const Array matrix = Array::random(kFloat32, {4, 4});
  Session session(kDLCPU, "linear", "", {{"x", matrix}, {"weight", matrix}}, {"weight"});
  std::string seen;
  ranges = &seen;
  session.forward();
  session.backward(matrix);
  ranges = nullptr;
  EXPECT_EQ(seen, "(linear forward(fprop))(linear backward(wgrad))");
}

}  // namespace
}  // namespace octavo::tests

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = octavo::tests::attach;
}
#endif
