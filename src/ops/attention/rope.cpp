#include "ops/attention/rope.h"

#include "contracts/rope.h"
#include "ops/copy.h"
#include "runtime/error.h"

namespace octavo {
namespace {

GroupedStrides strides_of(const Tensor& heads) {
  return {heads.strides[0], heads.strides[1], heads.strides[2], heads.strides[3]};
}

Tensor angles_by_token(Builder& builder, const Tensor& table, const Sequences& sequences,
                       const Tensor& first_positions) {
  Tensor angles = builder.temporary(DType::kFloat32, {sequences.lines(), sequences.length, table.columns()});
  Kernel<TokenAnglesArgs> kernel;
  sequences.bind(kernel);
  kernel->wide_positions = first_positions.dtype == DType::kInt64;
  kernel->positions = table.shape[0];
  kernel->width = table.columns();
  kernel.read(kernel->first_positions, first_positions);
  kernel.read(kernel->table, table);
  kernel.write(kernel->angles, angles);
  kernel.record(builder, "token_angles");
  return angles;
}

}  // namespace

Tensor checked_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size,
                      const Tensor& first_positions) {
  const Shape& shape = angles.shape;
  require(shape.size() == 2 || (shape.size() == 4 && shape[1] == 1 && shape[2] == 1),
          "the rotary angles must have shape [positions, 1, 1, width], got ", shape);
  const int64_t most = lesser(head_size, RopeArgs::kMaxWidth);
  require(shape.back() % 2 == 0 && shape.back() <= most, "the rotary angles must have an even width of at most ", most,
          ", got ", shape.back());
  if (sequences.packed || first_positions) {
    return angles_by_token(builder, dense(builder, angles, DType::kFloat32), sequences, first_positions);
  }
  const int64_t sequence = sequences.length;
  require(shape[0] >= sequence, "the rotary angles must cover the sequence's ", sequence, " positions, got ", shape[0]);
  return dense(builder, angles.slice(0, 0, sequence), DType::kFloat32).reshape({sequence, shape.back()});
}

void rope(Builder& builder, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass,
          const Tensor& whole) {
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
    part.angles_batch_stride = angles.rank() == 3 ? angles.strides[0] : 0;
    args.aligned &= from.has_aligned_rows() && to.has_aligned_rows();
    kernel.read(part.from, from);
    kernel.read(part.angles, angles);
    kernel.write(part.to, to);
  }
  const Tensor amax = whole && builder.target().is_cuda() ? builder.zeros(DType::kFloat32, {1}) : Tensor{};
  kernel.offer(args.amax, amax);
  kernel.record(builder, args.backward ? "rope_backward" : "rope");
  if (amax) builder.note_amax(whole, amax);
}

}  // namespace octavo
