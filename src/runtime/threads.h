// The CPU back end's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace octavo {

void set_threads(int count);

// Runs task(0) to task(count - 1) in any order and rethrows the first exception. Callers cut work by shape, never by
// the number of threads, so that results do not depend on it.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace octavo
