// Runs the jobs of contracts/tasks.h, a batch of tasks at a time.
#include "contracts/grouped_quantize.h"
#include "contracts/routing.h"
#include "runtime/threads.h"

namespace octavo {

template <Job Args>
void run(Cpu /*cpu*/, const Args& args) {
  constexpr int64_t kBatch = TeamJob<Args> ? 64 : 1024;
  parallel_for(ceil_div(args.tasks, kBatch), [&](int64_t batch) {
    for (int64_t task = batch * kBatch; task < lesser((batch + 1) * kBatch, args.tasks); ++task) {
      if constexpr (TeamJob<Args>) {
        args.perform(task, Team{});
      } else {
        args.perform(task);
      }
    }
  });
}

template void run(Cpu, const LayOutGroupsArgs&);
template void run(Cpu, const FillRowsArgs&);
template void run(Cpu, const SumGroupsArgs&);
template void run(Cpu, const ListAddressesArgs&);
template void run(Cpu, const GroupedDecodeArgs&);
template void run(Cpu, const RouteArgs&);
template void run(Cpu, const RouteBackwardArgs&);
template void run(Cpu, const TallyArgs&);
template void run(Cpu, const ScanArgs&);
template void run(Cpu, const PlaceEntriesArgs&);
template void run(Cpu, const WeighCountsArgs&);

}  // namespace octavo
