#include "ops/comm/exchange.h"

#include <mutex>

#include "runtime/error.h"

namespace octavo {
namespace {

struct Handler {
  octavo_exchange_function function = nullptr;
  void* context = nullptr;
};

struct Registry {
  std::mutex mutex;
  Handler handler;
};

Registry& registry() {
  static Registry only;
  return only;
}

Handler required_handler() {
  const std::lock_guard lock(registry().mutex);
  if (registry().handler.function == nullptr) {
    fail(OCTAVO_UNSUPPORTED, "a group of ranks needs collectives: call octavo_set_exchange first");
  }
  return registry().handler;
}

}  // namespace

void set_exchange(octavo_exchange_function function, void* context) {
  const std::lock_guard lock(registry().mutex);
  registry().handler = {function, context};
}

void require_exchange() { required_handler(); }

void call_exchange(const octavo_exchange& exchange) {
  const auto [function, context] = required_handler();
  if (function(&exchange, context) != 0) fail(OCTAVO_FAILED, "a collective failed");
}

}  // namespace octavo
