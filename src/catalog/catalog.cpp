#include "catalog/catalog.h"

#include <array>
#include <cstring>

#include "runtime/cache.h"

namespace octavo {
namespace {

constexpr size_t kCachedPlans = 1024;

struct Entry {
  std::string_view op;
  void (*plan)(Call&);
};

constexpr std::array kCatalog{Entry{"quantize", plan_quantize},
                              Entry{"quantize_weight", plan_quantize_weight},
                              Entry{"dequantize", plan_dequantize},
                              Entry{"gemm", plan_gemm},
                              Entry{"norm", plan_norm},
                              Entry{"activation", plan_activation},
                              Entry{"combine", plan_combine},
                              Entry{"rope", plan_rope},
                              Entry{"attention", plan_attention},
                              Entry{"cached_attention", plan_cached_attention},
                              Entry{"update_scales", plan_update_scales},
                              Entry{"orthogonalize", plan_orthogonalize},
                              Entry{"orthogonalize_shard", plan_orthogonalize_shard},
                              Entry{"update", plan_update},
                              Entry{"update_weights", plan_update_weights},
                              Entry{"l2_norm", plan_l2_norm},
                              Entry{"cross_entropy", plan_cross_entropy},
                              Entry{"linear_cross_entropy", plan_linear_cross_entropy},
                              Entry{"grouped_quantize", plan_grouped_quantize},
                              Entry{"grouped_linear", plan_grouped_linear},
                              Entry{"grouped_mlp", plan_grouped_mlp},
                              Entry{"route", plan_route},
                              Entry{"balance_loss", plan_balance_loss},
                              Entry{"permute", plan_permute},
                              Entry{"unpermute", plan_unpermute},
                              Entry{"router", plan_router},
                              Entry{"dispatch", plan_dispatch},
                              Entry{"collect", plan_collect},
                              Entry{"moe", plan_moe},
                              Entry{"sequential", plan_sequential},
                              Entry{"linear", plan_linear},
                              Entry{"mlp", plan_mlp},
                              Entry{"multihead_attention", plan_multihead_attention},
                              Entry{"transformer_layer", plan_transformer_layer}};

const Entry& find(const std::string& op) {
  std::string names;
  for (const Entry& entry : kCatalog) {
    if (entry.op == op) return entry;
    names.append(names.empty() ? "" : ", ").append(entry.op);
  }
  fail(OCTAVO_INVALID_ARGUMENT, "the op must be one of ", names);
}

}  // namespace

const char* label_of(const char* op) {
  const char* colon = std::strchr(op, ':');
  return colon != nullptr ? colon + 1 : op;
}

std::shared_ptr<const Plan> make_plan(const std::string& op, std::string_view options, DLDevice device,
                                      std::span<const Input> inputs) {
  const Entry& entry = find(op.substr(0, op.find(':')));
  std::string key = text(op, '\0', options, '\0', name_of(device));
  for (const auto& [name, dtype, shape, strides, wants_gradient] : inputs) {
    key += text('\0', name, '\0', dtype, shape, strides, wants_gradient);
  }
  // Never destroyed: plans hold handles of libraries that may be gone by then.
  static auto& cache = *new Cache<Plan>(kCachedPlans);
  return cache.get(key, [&] {
    const Target target = describe_target(device);
    const DeviceGuard guard(device);
    Call call(target, options, inputs);
    entry.plan(call);
    return std::make_shared<const Plan>(call.finish(label_of(op.c_str())));
  });
}

}  // namespace octavo
