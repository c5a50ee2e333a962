// The points at which a pass is cut into segments. The core has no transport: at each it calls the front end, which
// starts one of its framework's collectives after the work on the pass's stream, or makes that stream wait for one.
#pragma once

#include <cstdint>

namespace octavo {

// python/octavo/pytorch/_collectives.py has the same order.
enum class Collective : uint8_t { kWait, kAllGather, kReduceScatter, kSum, kMax, kAllToAll, kShift };

// A wait repeats the fields of the collective that it ends. In between, nothing writes `from` or touches `to`.
struct Exchange {
  Collective collective;
  int64_t group;     // the front end's own number for it
  int64_t distance;  // of a shift: rank r sends to rank r + distance
  const char* dtype;
  int64_t from_bytes, to_bytes;
  void *from, *to;
  int gpu;  // or -1
  void* stream;
};

// Returns whether it succeeded. If not, no collective may be left in flight, since the pass's memory goes away.
using ExchangeHandler = bool (*)(const Exchange&);

void set_exchange_handler(ExchangeHandler handler);

}  // namespace octavo
