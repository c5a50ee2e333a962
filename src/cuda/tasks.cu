// Runs the jobs of contracts/tasks.h, with a thread or a warp for each task.
#include "contracts/grouped_quantize.h"
#include "contracts/routing.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128;

template <class Args>
constexpr int kTasksOfBlock = TeamJob<Args> ? kThreads / 32 : kThreads;

template <class Args>
__global__ void __launch_bounds__(kThreads) tasks_kernel(const __grid_constant__ Args args) {
  const int64_t task = int64_t{blockIdx.x} * kTasksOfBlock<Args> + threadIdx.x / (kThreads / kTasksOfBlock<Args>);
  if (task >= args.tasks) return;
  if constexpr (TeamJob<Args>) {
    args.perform(task, Team{static_cast<int>(threadIdx.x % 32)});
  } else {
    args.perform(task);
  }
}

}  // namespace

template <Job Args>
void run(Cuda cuda, const Args& args) {
  launch(cuda, "tasks", tasks_kernel<Args>, {blocks_for(ceil_div(args.tasks, kTasksOfBlock<Args>)), kThreads}, args);
}

template void run(Cuda, const LayOutGroupsArgs&);
template void run(Cuda, const FillRowsArgs&);
template void run(Cuda, const SumGroupsArgs&);
template void run(Cuda, const ListAddressesArgs&);
template void run(Cuda, const GroupedDecodeArgs&);
template void run(Cuda, const RouteArgs&);
template void run(Cuda, const RouteBackwardArgs&);
template void run(Cuda, const TallyArgs&);
template void run(Cuda, const ScanArgs&);
template void run(Cuda, const PlaceEntriesArgs&);
template void run(Cuda, const WeighCountsArgs&);

}  // namespace octavo
