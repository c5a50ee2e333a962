#include "resources.h"

#include <algorithm>
#include <fstream>

namespace octavo::limits {
namespace {

// From 9.0 on a kernel's figure includes what the system keeps for each block, which the limits leave out.
constexpr int kReservedBytes = 1024;

std::map<std::string, std::map<int, Resources>> read_resources() {
  std::map<std::string, std::map<int, Resources>> kernels;
  std::ifstream file(OCTAVO_RESOURCES);
  std::string kernel;
  int capability = 0;
  for (std::string word; file >> word;) {
    if (word.starts_with("sm_")) capability = std::stoi(word.substr(3));
    if (word == "Function" && file >> kernel) kernel.pop_back();
    if (word.starts_with("REG:")) kernels[kernel][capability].registers = std::stoi(word.substr(4));
    if (word.starts_with("SHARED:")) {
      const int bytes = std::stoi(word.substr(7)) - (capability >= 90 ? kReservedBytes : 0);
      kernels[kernel][capability].shared_bytes = std::max(bytes, 0);
    }
  }
  return kernels;
}

}  // namespace

const std::map<std::string, std::map<int, Resources>>& all_resources() {
  static const auto kernels = read_resources();
  return kernels;
}

Resources resources_of(const std::string& kernel, int capability) {
  const std::map<int, Resources>& built = all_resources().at(kernel);
  const auto later = built.upper_bound(capability);
  return (later == built.begin() ? later : std::prev(later))->second;
}

}  // namespace octavo::limits
