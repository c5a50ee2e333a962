// The handlers through which XLA runs a pass of any op. Each is an XLA_FFI_Handler, for the stages
// `initialize` and `execute`.
#pragma once

namespace octavo {

void* xla_handler(bool cuda);

}  // namespace octavo
