// Runs the light kernels that are written once, with items() and apply().
#pragma once

#include "formats/portable.h"
#include "runtime/threads.h"

namespace octavo {

template <class Body>
void for_each_item(int64_t items, const Body& body) {
  constexpr int64_t kTaskItems = 128;
  parallel_for(ceil_div(items, kTaskItems), [&](int64_t task) {
    for (int64_t item = task * kTaskItems; item < lesser(items, (task + 1) * kTaskItems); ++item) body(item);
  });
}

template <class Args>
void apply_to_items(const Args& args) {
  for_each_item(args.items(), [&](int64_t item) { args.apply(item, 0, 1); });
}

}  // namespace octavo
