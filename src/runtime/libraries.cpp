#include "runtime/libraries.h"

#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/error.h"

namespace octavo {
namespace {

struct Description {
  std::string file;
  std::vector<std::string> folders;  // below site-packages/nvidia
};

Description describe(Library library) {
  const std::string shared = text("cu", OCTAVO_CUDA_MAJOR);
  switch (library) {
    case Library::kCublasLt:
      return {text("libcublasLt.so.", OCTAVO_CUDA_MAJOR), {shared, "cublas"}};
    case Library::kCudnn:
      return {"libcudnn.so.9", {"cudnn"}};
    default:
      return {text("libnvrtc.so.", OCTAVO_CUDA_MAJOR), {shared, "cuda_nvrtc"}};
  }
}

// The framework's copy first, so that one process never holds two; then NVIDIA's wheels; then the system.
void* load(Library library) {
  const Description description = describe(library);
  constexpr int kMode = RTLD_NOW | RTLD_LOCAL;
  if (void* handle = dlopen(description.file.c_str(), kMode | RTLD_NOLOAD)) return handle;
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&find_symbol), &self) != 0) {
    const auto wheels = std::filesystem::path(self.dli_fname).parent_path().parent_path() / "nvidia";
    for (const std::string& folder : description.folders) {
      if (void* handle = dlopen((wheels / folder / "lib" / description.file).c_str(), kMode)) return handle;
    }
  }
  if (void* handle = dlopen(description.file.c_str(), kMode)) return handle;
  fail(OCTAVO_UNAVAILABLE, description.file, " is not loaded, not in NVIDIA's wheels and not on the loader's path");
}

}  // namespace

void* find_symbol(Library library, const char* name) {
  static std::mutex mutex;
  static std::array<void*, 3> handles{};
  const std::lock_guard lock(mutex);
  void*& handle = handles.at(static_cast<size_t>(library));
  if (handle == nullptr) handle = load(library);
  void* symbol = dlsym(handle, name);
  if (symbol == nullptr) fail(OCTAVO_UNAVAILABLE, describe(library).file, " lacks ", name, "; install a newer one");
  return symbol;
}

}  // namespace octavo
