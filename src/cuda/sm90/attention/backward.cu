// The head sizes that the backward pass of Hopper's attention is compiled for, and the order of its work.
#include "cuda/sm90/attention/backward.cuh"

namespace octavo {
namespace sm90::attention {
namespace {

template <class T>
void launch_for_size(Cuda cuda, const BackwardArguments& arguments) {
  const int size = arguments.args.tiling.qk_size;
  if (size == 64) return launch_backward<T, 64, 64>(cuda, arguments);
  if (size == 128) return launch_backward<T, 128, 128>(cuda, arguments);
  if (size == 192) return launch_backward<T, 192, 128>(cuda, arguments);
  launch_backward<T, 256, 256>(cuda, arguments);
}

// q, do and dq reach memory once for all the blocks that meet them at about the same time. So a section is two waves of
// work. Under a causal mask its long tiles start together and walk backwards. Each short one starts as a long one ends,
// and walks forwards from the place that the earlier short ones have reached by then.
TileScheduler scheduler_for(Cuda cuda, const HopperAttentionBackwardArgs& args) {
  TileScheduler scheduler = TileScheduler::of(args, 2 * cuda.multiprocessors / args.own_slots().per_line());
  const Band& band = args.problem.band;
  // Under a window all work is equally long, and neighbours stay closer together if they take one head at a time.
  scheduler.heads_first = band.left == Band::kUnbounded || args.lists != nullptr || args.deterministic;
  if (band.left == Band::kUnbounded && band.is_bounded()) {
    scheduler.turning_length = ceil_div(3 * cuda.multiprocessors * args.tiling.own_rows, 2 * scheduler.section_units);
  }
  return scheduler;
}

}  // namespace
}  // namespace sm90::attention

void run(Cuda cuda, const HopperAttentionBackwardArgs& args) {
  using namespace sm90::attention;
  const AttentionProblem& p = args.problem;
  const BackwardArguments arguments{
      HeadMaps::of(args),
      HeadMap::of(args.d_o, p.dtype, p.o, args.query_map(), p.heads, p.v_size, args.tiling.other_rows), args,
      scheduler_for(cuda, args)};
  p.dtype == DType::kFloat16 ? launch_for_size<__half>(cuda, arguments)
                             : launch_for_size<__nv_bfloat16>(cuda, arguments);
}

}  // namespace octavo
