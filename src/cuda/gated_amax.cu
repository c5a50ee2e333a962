// A thread takes one patch at a time, and reads the shared amax again only where its own would not let it skip that.
// The last patches come first, since the GEMM has left them in the L2 cache.
#include "contracts/gated_amax.h"
#include "cuda/common/overlap.cuh"
#include "cuda/common/producers.cuh"

namespace octavo {
namespace {

static_assert(GatedAmaxArgs::kPatchRows == kPatchRows && GatedAmaxArgs::kPatchColumns == kPack);

constexpr int kThreads = 128, kBlockPatches = 4 * kThreads;  // small blocks even out the patches that are computed
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : 6;

// Rare, so a call, which keeps its registers out of the loop.
template <class T>
__device__ __noinline__ uint32_t gradient_amax(const SourceArgs& args, int64_t row, int64_t column, bool whole) {
  const Place place = Place::of(args, row, column, whole);
  using Make = ActivationProducer<true, true>;
  Patch<T> parts[Make::kParts];
  Make::compute<T>(args, place, parts);
  Amax<T> amax;
#pragma unroll
  for (int part = 0; part < Make::kMainParts; ++part) {
    zero_outside(place, parts[part]);
#pragma unroll
    for (const Pack<T>& pack : parts[part]) amax.add(pack);
  }
  return amax.bits();
}

// Magnitudes are compared by their bits, so a bound of NaN skips nothing.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    gated_amax_kernel(const __grid_constant__ GatedAmaxArgs args, int64_t patches, bool whole) {
  wait_for_previous_kernel();
  allow_next_kernel();  // which is the cast
  const int64_t across = ceil_div(args.columns, kPack), start = int64_t{gridDim.x - 1 - blockIdx.x} * kBlockPatches;
  uint32_t reached = to_bits(__ldcg(args.amax));
#pragma unroll 1
  for (int step = 0; step < kBlockPatches; step += kThreads) {
    const int64_t patch = lesser(start + step + threadIdx.x, patches - 1), down = patch / across;
    const Place place = Place::of(args, down * kPatchRows, (patch - down * across) * kPack, whole);
    const float peak = from_bits(uint32_t{args.noted_peaks[patch]} << 16U | 0xFFFFU);
    Patch<T> dy;
    place.load(args.other, args.other_stride, 0, dy);
    Amax<T> of_dy;
#pragma unroll
    for (const Pack<T>& pack : dy) of_dy.add(pack);
    const uint32_t bound = magnitude_bits(GatedAmaxArgs::kSteepest * peak * from_bits(of_dy.bits()));
    if (!__any_sync(kFullWarp, bound > reached)) continue;
    reached = max(reached, to_bits(peek(args.amax)));
    const uint32_t found =
        lanes_max(bound > reached ? gradient_amax<T>(args, place.row, place.column, whole) : 0, 1, 32);
    if (threadIdx.x % 32 == 0 && found > reached) atomicMax(reinterpret_cast<unsigned*>(args.amax), found);
    reached = max(reached, found);
  }
}

}  // namespace

void run(Cuda cuda, const GatedAmaxArgs& args) {
  const int64_t patches = ceil_div(args.rows, kPatchRows) * ceil_div(args.columns, kPack);
  with_float_type(args.dtype, [&]<class T>() {
    launch_early(cuda, "gated_amax", gated_amax_kernel<T>, {blocks_for(ceil_div(patches, kBlockPatches)), kThreads},
                 args, patches, has_whole_packs(args));
  });
}

}  // namespace octavo
