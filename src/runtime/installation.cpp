#include "runtime/installation.h"

#include <iomanip>
#include <utility>

#include "runtime/compatibility.h"
#include "runtime/device.h"
#include "runtime/error.h"

#if OCTAVO_WITH_CUDA
#include "runtime/cuda_status.h"
#endif

namespace octavo {
namespace {

using Json = std::string;

// An empty string is null.
Json string(const std::string& value) {
  if (value.empty()) return "null";
  Json json = "\"";
  for (const unsigned char letter : value) {
    if (letter < ' ' || letter == '"' || letter == '\\') {
      json += text("\\u", std::hex, std::setw(4), std::setfill('0'), int{letter});
    } else {
      json += static_cast<char>(letter);
    }
  }
  return json + '"';
}

Json string(const std::optional<Version>& version) { return string(version ? name_of(*version) : ""); }

Json join(const std::vector<Json>& items) {
  Json json;
  for (const Json& item : items) json += (json.empty() ? "" : ", ") + item;
  return json;
}

Json array(const std::vector<Json>& items) { return '[' + join(items) + ']'; }

Json strings(std::vector<std::string> values) {
  for (std::string& value : values) value = string(value);
  return array(values);
}

Json object(std::initializer_list<std::pair<const char*, Json>> members) {
  std::vector<Json> items;
  for (const auto& [key, value] : members) items.push_back(text('"', key, "\": ", value));
  return '{' + join(items) + '}';
}

Json describe_library(Library library) {
  const auto [copies, chosen, problem] = survey(library);
  std::vector<Json> described;
  described.reserve(copies.size());
  for (const Copy& copy : copies) {
    described.push_back(object({{"path", string(copy.path)},
                                {"version", string(copy.version)},
                                {"origin", string(name_of(copy.origin))},
                                {"used", chosen == described.size() ? "true" : "false"},
                                {"refusal", string(copy.refusal)}}));
  }
  return object({{"name", string(name_of(library))}, {"copies", array(described)}, {"problem", string(problem)}});
}

// Sets `problem` if the driver cannot list them.
std::vector<Json> describe_devices([[maybe_unused]] std::string& problem) {
  std::vector<Json> devices;
#if OCTAVO_WITH_CUDA
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    if (status != cudaErrorNoDevice) {
      problem = text("The NVIDIA driver does not start: ", cudaGetErrorString(status),
                     ". Run `nvidia-smi` to see why; after a driver update, run `sudo reboot`.");
    }
    return {};
  }
  for (int index = 0; index < count; ++index) {
    const DLDevice device{kDLCUDA, index};
    cudaDeviceProp properties{};
    Json planned = "null";
    std::string refusal;
    try {
      check_cuda(cudaGetDeviceProperties(&properties, index), name_of(device).c_str());
      planned = text(describe_target(device).capability);
    } catch (const Error& error) {
      refusal = error.what();
    }
    devices.push_back(object({{"device", string(name_of(device))},
                              {"name", string(properties.name)},
                              {"capability", text(properties.major * 10 + properties.minor)},
                              {"planned_capability", planned},
                              {"problem", string(refusal)}}));
  }
#endif
  return devices;
}

}  // namespace

std::string describe_installation() {
  const Build& build = this_build();
  const std::optional<Version> driver = driver_version();
  std::string problem = kWithCuda ? refuse_driver(driver, build.toolkit.major) : kBuiltWithoutCuda;
  const std::vector<Json> devices = problem.empty() ? describe_devices(problem) : std::vector<Json>{};
  std::vector<Json> libraries;
  for (const Library library : kLibraries) {
    if (kWithCuda) libraries.push_back(describe_library(library));
  }
  return object({{"version", string(OCTAVO_VERSION)},
                 {"toolkit", kWithCuda ? string(build.toolkit) : "null"},
                 {"sass", strings(build.sass)},
                 {"ptx", strings(build.ptx)},
                 {"driver", string(driver)},
                 {"problem", string(problem)},
                 {"devices", array(devices)},
                 {"libraries", array(libraries)}});
}

}  // namespace octavo
