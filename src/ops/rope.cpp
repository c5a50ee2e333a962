#include "ops/rope.h"

#include "kernels/rope.h"
#include "ops/copy.h"
#include "runtime/error.h"

namespace octavo {
namespace {

GroupedStrides strides_of(const Tensor& heads) {
  return {heads.strides[0], heads.strides[1], heads.strides[2], heads.strides[3]};
}

}  // namespace

Tensor checked_angles(Builder& builder, const Tensor& angles, int64_t sequence, int64_t head_size) {
  if (!angles) return angles;
  const Shape& shape = angles.shape;
  require(shape.size() == 2 || (shape.size() == 4 && shape[1] == 1 && shape[2] == 1),
          "the rotary angles must have shape [positions, 1, 1, width], got ", shape);
  require(shape[0] >= sequence, "the rotary angles must cover the sequence's ", sequence, " positions, got ", shape[0]);
  const int64_t most = lesser(head_size, RopeArgs::kMaxWidth);
  require(shape.back() % 2 == 0 && shape.back() <= most, "the rotary angles must have an even width of at most ", most,
          ", got ", shape.back());
  return dense(builder, angles.slice(0, 0, sequence), DType::kFloat32).reshape({sequence, shape.back()});
}

void rope(Builder& builder, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass) {
  Kernel<RopeArgs> kernel;
  RopeArgs& args = *kernel;
  const Tensor& first = rotations.at(0).from;
  args.dtype = first.dtype;
  args.batch = first.shape[0];
  args.sequence = first.shape[1];
  args.groups = first.shape[2];
  args.size = first.shape[4];
  args.width = rotations[0].angles ? rotations[0].angles.columns() : 0;
  args.interleaved = interleaved;
  args.backward = pass == OCTAVO_BACKWARD;
  args.aligned = args.size % 8 == 0 && args.width % 16 == 0;
  for (size_t index = 0; index < rotations.size(); ++index) {
    const auto& [from, to, angles] = rotations[index];
    if (angles) {
      require(angles.columns() == args.width, "the rotary angles of keys must be as wide as those of queries, ",
              args.width, ", got ", angles.columns());
    }
    RopePart& part = args.parts[index];
    part.from_strides = strides_of(from);
    part.to_strides = strides_of(to);
    part.heads = from.shape[3];
    args.aligned &= from.has_aligned_rows() && to.has_aligned_rows();
    kernel.read(part.from, from);
    kernel.read(part.angles, angles);
    kernel.write(part.to, to);
  }
  kernel.record(builder, args.backward ? "rope_backward" : "rope");
}

}  // namespace octavo
