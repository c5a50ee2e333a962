#include "runtime/compatibility.h"

#include <dlfcn.h>

#include <algorithm>

#include "runtime/error.h"

namespace octavo {
namespace {

constexpr int kHopper = 90;

std::vector<std::string> words_of(const char* list) {
  std::vector<std::string> words;
  std::istringstream stream(list);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// Code for an architecture that ends in "a" runs on no other. Other SASS runs on the later GPUs of its major
// version, and other PTX on all later ones.
bool any_runs_on(int capability, const std::vector<std::string>& architectures, bool ptx) {
  return std::ranges::any_of(architectures, [&](const std::string& architecture) {
    const int built = std::stoi(architecture);
    if (architecture.ends_with('a')) return built == capability;
    return built <= capability && (ptx || built / 10 == capability / 10);
  });
}

}  // namespace

const Build& this_build() {
  static const Build build{{OCTAVO_CUDA_MAJOR, OCTAVO_CUDA_MINOR}, words_of(OCTAVO_SASS), words_of(OCTAVO_PTX)};
  return build;
}

std::optional<Version> driver_version() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (driver == nullptr) return {};
  auto* const get = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDriverGetVersion"));
  int version = 0;
  if (get == nullptr || get(&version) != 0 || version == 0) return {};  // the toolkit's stub
  return Version{version / 1000, version % 1000 / 10};
}

std::string refuse_driver(std::optional<Version> driver, int cuda_major) {
  if (driver && driver->major >= cuda_major) return "";
  const std::string install =
      text("Install driver ", cuda_major == 12 ? 525 : 580, " or later (on Ubuntu, run `sudo ubuntu-drivers install`)");
  if (!driver) {
    return text("The NVIDIA driver's libcuda.so.1 was not found. ", install,
                ", or start the container with `--gpus all`.");
  }
  const char* rebuild = driver->major == 12
                            ? ", or rebuild Octavo with CUDA 12.9: `CUDACXX=/usr/local/cuda-12.9/bin/nvcc "
                              "pip install --force-reinstall --no-deps .`"
                            : "";
  return text("The NVIDIA driver supports CUDA ", name_of(*driver), ", and this Octavo was built with CUDA ",
              cuda_major, ". ", install, rebuild, '.');
}

int usable_capability(int capability, const Build& build, Version driver) {
  const std::string gpu = text("The GPU has compute capability ", capability / 10, '.', capability % 10);
  if (capability < kOldestCapability) {
    fail(OCTAVO_UNAVAILABLE, gpu, ", and Octavo needs 7.5 or later. Hide it with `export CUDA_VISIBLE_DEVICES=`.");
  }
  if (!any_runs_on(capability, build.sass, false)) {
    const std::string rebuild = text(
        " In Octavo's source folder, run `pip install --force-reinstall --no-deps . "
        "-C cmake.define.OCTAVO_CUDA_ARCHITECTURES=",
        capability, capability == kHopper ? "a" : "", "`.");
    if (!any_runs_on(capability, build.ptx, true)) {
      fail(OCTAVO_UNAVAILABLE, gpu, ", and this Octavo has no kernels for it.", rebuild);
    }
    if (driver < build.toolkit) {
      fail(OCTAVO_UNAVAILABLE, gpu, ", for which this Octavo has PTX from CUDA ", name_of(build.toolkit),
           ", and the driver compiles PTX only up to CUDA ", name_of(driver), '.', rebuild);
    }
  }
  const bool hopper_kernels = std::ranges::count(build.sass, "90a") + std::ranges::count(build.ptx, "90a") > 0;
  return capability == kHopper && !hopper_kernels ? kHopper - 1 : capability;
}

}  // namespace octavo
