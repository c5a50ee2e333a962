// The points at which a pass is cut into segments. The core has no transport: at each it calls the caller's function,
// which starts a collective after the work on the pass's stream, or makes that stream wait for one.
#pragma once

#include <octavo/octavo.h>

namespace octavo {

void set_exchange(octavo_exchange_function function, void* context);
// Both fail if there is no function.
void require_exchange();
void call_exchange(const octavo_exchange& exchange);

}  // namespace octavo
