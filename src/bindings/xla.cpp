// XLA's foreign function interface, on top of the C API. A call has one attribute, a text that describes it in full,
// so a compiled program holds no pointer and can be cached or exported:
//
//   the op, and a newline
//   its options, and a newline
//   the pass, and the number of inputs
//   for each input: name, DLPack type code, bits, whether it wants a gradient, rank, sizes
//   for each operand and then each result: the role and the index of its port
//
// A buffer that this device's plan has no port for is left alone.
//
// Making a plan can make cuBLASLt's and cuDNN's handles and load their kernels, which waits for the whole device. While
// a program runs, that device may be in a collective that waits for this thread. So on a GPU the handler also serves
// the stage `initialize`, which each device passes before any starts to run. The stage `prepare` names no device.
//
// Only XLA's C header is used, and only what every version 0.x of it lays out alike. Its C++ header would stamp the
// handler with the version that built it, which an older XLA refuses.
#include "bindings/xla.h"

#include <octavo/octavo.h>
#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <cfenv>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "runtime/cache.h"
#include "runtime/error.h"

static_assert(XLA_FFI_API_MAJOR == 0, "python/octavo/jax/_jaxlib.py promises this major version");

namespace octavo {
namespace {

// Enough that a program on eight devices finds what its own `initialize` has made.
constexpr size_t kCachedPasses = 8192;

void check(octavo_status status) {
  if (status != OCTAVO_OK) fail(status, octavo_last_error());
}

// A pass of a plan, and which of the call's buffers each of its ports takes.
struct Pass {
  std::shared_ptr<octavo_plan> plan;
  int32_t pass = OCTAVO_FORWARD;
  std::vector<DLTensor> tensors;
  std::vector<int64_t> buffers;
  int64_t buffer_count = 0;
};

Pass make_pass(const std::string& request, DLDevice device) {
  std::istringstream words(request);
  words.imbue(std::locale::classic());
  std::string op, options;
  std::getline(words, op);
  std::getline(words, options);
  auto number = [&] {
    int64_t value = 0;
    require(static_cast<bool>(words >> value), op, ": the description of the call is cut short");
    return value;
  };
  Pass result{.pass = static_cast<int32_t>(number())};
  std::deque<std::pair<std::string, std::vector<int64_t>>> described;
  std::vector<octavo_input> inputs;
  for (int64_t left = number(); left > 0; --left) {
    auto& [name, shape] = described.emplace_back();
    words >> name;
    const DLDataType dtype{static_cast<uint8_t>(number()), static_cast<uint8_t>(number()), 1};
    const auto wanted = static_cast<int32_t>(number());
    for (int64_t axes = number(); axes > 0; --axes) shape.push_back(number());
    const DLTensor tensor{
        .device = device, .ndim = static_cast<int32_t>(shape.size()), .dtype = dtype, .shape = shape.data()};
    inputs.push_back({sizeof(octavo_input), name.c_str(), tensor, wanted});
  }
  octavo_plan* plan = nullptr;
  check(octavo_plan_create(op.c_str(), options.c_str(), inputs.data(), std::ssize(inputs), &plan));
  result.plan.reset(plan, octavo_plan_destroy);

  std::vector<std::pair<int64_t, int64_t>> given;
  for (int64_t role = 0; words >> role;) given.emplace_back(role, number());
  result.buffer_count = std::ssize(given);
  for (int64_t index = 0; index < octavo_plan_port_count(plan, result.pass); ++index) {
    octavo_port port{sizeof port};
    check(octavo_plan_port(plan, result.pass, index, &port));
    const auto found = std::ranges::find(given, std::pair<int64_t, int64_t>(port.role, port.index));
    require(found != given.end(), op, ": the program was traced for another device, and lacks ", port.name);
    result.tensors.push_back(port.tensor);
    result.buffers.push_back(found - given.begin());
  }
  return result;
}

// XLA's CPU threads flush subnormal numbers to zero, which would change what the casts give.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&previous_); }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;

 private:
  std::fenv_t previous_{};
};

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

std::shared_ptr<const Pass> pass_of(const XLA_FFI_CallFrame& frame, DLDevice device) {
  require(frame.attrs.size == 1 && frame.attrs.types[0] == XLA_FFI_AttrType_STRING, "a call takes one text attribute");
  const auto* attribute = static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[0]);
  const std::string request(attribute->ptr, attribute->len);
  // Never destroyed, like the cache of plans.
  static auto& cache = *new Cache<Pass>(kCachedPasses);
  return cache.get(request + '\0' + std::to_string(device.device_type == kDLCUDA ? device.device_id : -1),
                   [&] { return std::make_shared<const Pass>(make_pass(request, device)); });
}

void execute(const Pass& pass, const XLA_FFI_CallFrame& frame, DLDevice device, void* stream) {
  require(frame.args.size + frame.rets.size == pass.buffer_count, "the call describes ", pass.buffer_count,
          " buffers, and has ", frame.args.size + frame.rets.size);

  std::vector<DLTensor> tensors = pass.tensors;
  const size_t saved = tensors.size() - 2;
  const int64_t workspace_bytes = tensors.back().shape[0];
  for (size_t port = 0; port < tensors.size(); ++port) {
    const int64_t index = pass.buffers[port];
    const auto* buffer = static_cast<const XLA_FFI_Buffer*>(
        index < frame.args.size ? frame.args.args[index] : frame.rets.rets[index - frame.args.size]);
    tensors[port].data = buffer->data;
    // These two were sized when the program was traced, perhaps for another device; octavo_run() checks them.
    if (port >= saved) tensors[port].shape = buffer->dims;
  }
  // Where there is a GPU, the workspace is sized for that.
  std::unique_ptr<CacheLine[]> scratch;
  if (device.device_type == kDLCPU && tensors.back().shape[0] < workspace_bytes) {
    scratch = std::make_unique_for_overwrite<CacheLine[]>(workspace_bytes / sizeof(CacheLine) + 1);
    tensors.back() = pass.tensors.back();
    tensors.back().data = scratch.get();
  }
  check(octavo_run(pass.plan.get(), pass.pass, tensors.data(), std::ssize(tensors), stream));
}

template <DLDeviceType kDevice>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) noexcept {
  if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    // An XLA of version 0.1 does not say so here.
    const int minor = frame->api != nullptr ? frame->api->api_version.minor_version : 1;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, minor};
    metadata.traits = 0;
    return nullptr;
  }
  const XLA_FFI_Api& api = *frame->api;
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  XLA_FFI_DeviceOrdinal_Get_Args ordinal{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr, frame->ctx};
  if constexpr (kDevice == kDLCUDA) {
    if (XLA_FFI_Error* error = api.XLA_FFI_Stream_Get(&stream)) return error;
    if (XLA_FFI_Error* error = api.XLA_FFI_DeviceOrdinal_Get(&ordinal)) return error;
  }
  try {
    const StandardArithmetic arithmetic;
    const DLDevice device{kDevice, ordinal.device_ordinal};
    const auto pass = pass_of(*frame, device);
    if (frame->stage == XLA_FFI_ExecutionStage_EXECUTE) execute(*pass, *frame, device, stream.stream);
    return nullptr;
  } catch (const std::exception& error) {
    XLA_FFI_Error_Create_Args failure{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                      XLA_FFI_Error_Code_INTERNAL};
    return api.XLA_FFI_Error_Create(&failure);
  }
}

}  // namespace

void* xla_handler(bool cuda) {
  XLA_FFI_Handler* handler = cuda ? handle<kDLCUDA> : handle<kDLCPU>;
  return reinterpret_cast<void*>(handler);
}

}  // namespace octavo
