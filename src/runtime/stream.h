// A CUDA stream while a pass runs on it. Octavo's own launches wait here until the pass ends or other work follows, so
// that they can go to the device together: see launch_graph.h.
#pragma once

#include "runtime/launches.h"

namespace octavo {

// A thread may open another only while this one is flushed, as it is when a collective calls back.
class Stream {
 public:
  // Unless it `gathers`, each launch is made at once.
  Stream(CUstream_st* handle, bool gathers) : handle_(handle), gathers_(gathers) {}
  // Drops the launches that still wait, as after an error.
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void launch(const KernelLaunch& launch, std::span<const Argument> arguments);
  // Makes the launches that wait. Only then may a library be given the stream, so this is the one way to get it.
  CUstream_st* flush();

 private:
  CUstream_st* handle_;
  [[maybe_unused]] bool gathers_;
};

}  // namespace octavo
