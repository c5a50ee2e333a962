// Calls an op through the C API as a user would, with buffers of its own on the CPU or on a GPU.
#pragma once

#include <octavo/octavo.h>

#include <map>
#include <memory>
#include <set>
#include <string>

#include "array.h"

namespace octavo::tests {

using Arrays = std::map<std::string, Array>;
using Names = std::set<std::string>;

bool has_gpu();

// A failure of the API is thrown as std::runtime_error. Fresh buffers hold NaNs, and have not a byte to spare.
class Session {
 public:
  Session(DLDeviceType device, const std::string& op, const std::string& options, const Arrays& inputs,
          const Names& differentiated = {});

  // The outputs.
  Arrays forward();
  // From the gradient of y to those of the differentiated inputs.
  Arrays backward(const Array& dy);
  // An input as it is now, since an op may update its state.
  [[nodiscard]] Array input(const std::string& name) const;

 private:
  using Memory = std::shared_ptr<void>;

  [[nodiscard]] Memory allocate(size_t bytes) const;
  void transfer(void* to, const void* from, size_t bytes) const;
  void upload(octavo_role role, const std::string& name, const Array& array);
  Arrays run(octavo_pass pass, octavo_role results);

  [[maybe_unused]] DLDeviceType device_;
  Arrays inputs_;
  std::shared_ptr<octavo_plan> plan_;
  std::map<std::pair<int32_t, std::string>, Memory> buffers_;  // by role and name
};

}  // namespace octavo::tests
