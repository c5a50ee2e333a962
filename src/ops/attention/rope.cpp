#include "ops/attention/rope.h"

#include "contracts/normed_rope.h"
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

void check_width(int64_t width, int64_t head_size) {
  const int64_t most = lesser(head_size, RopeArgs::kMaxWidth);
  require(width % 2 == 0 && width <= most, "the rotary angles must have an even width of at most ", most, ", got ",
          width);
}

template <class Args>
void bind_rotations(Kernel<Args>& kernel, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass) {
  RopeArgs& args = *kernel;
  const Tensor& first = rotations.at(0).from;
  args.dtype = first.dtype;
  args.batch = first.shape[0];
  args.sequence = first.shape[1];
  args.groups = first.shape[2];
  args.size = first.shape[4];
  args.width = rotations[0].angles ? rotations[0].angles.columns() : 0;
  args.scale = rotations[0].scale;
  args.interleaved = interleaved;
  args.backward = pass == OCTAVO_BACKWARD;
  args.aligned = args.size % 8 == 0 && args.width % 16 == 0;
  for (size_t index = 0; index < rotations.size(); ++index) {
    const auto& [from, to, angles, scale] = rotations[index];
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
}

template <class Args>
void record_with_amax(Builder& builder, Kernel<Args>& kernel, const char* name, const Tensor& whole) {
  const Tensor amax = whole && builder.target().is_cuda() ? builder.zeros(DType::kFloat32, {1}) : Tensor{};
  kernel.offer(kernel->amax, amax);
  kernel.record(builder, name);
  if (amax) builder.note_amax(whole, amax);
}

Kernel<NormedRopeArgs> normed_kernel(Builder& builder, const std::vector<Rotation>& rotations,
                                     const std::array<HeadRmsNorm, 2>& norms, bool interleaved, octavo_pass pass) {
  Kernel<NormedRopeArgs> kernel;
  bind_rotations(kernel, rotations, interleaved, pass);
  // Enough to fill the device, and few enough that adding them up costs little.
  const Target& target = builder.target();
  kernel->shares = lesser<int64_t>(ceil_div(kernel->batch * kernel->sequence, 4),
                                   target.is_cuda() ? 8 * target.multiprocessors : 32);
  for (size_t index = 0; index < norms.size(); ++index) {
    kernel->norms[index] = {nullptr, norms.at(index).gamma_offset, norms.at(index).eps};
    kernel.read(kernel->norms[index].gamma, norms.at(index).gamma);
  }
  return kernel;
}

}  // namespace

Tensor checked_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size,
                      const Tensor& first_positions) {
  const Shape& shape = angles.shape;
  require(shape.size() == 2 || (shape.size() == 4 && shape[1] == 1 && shape[2] == 1),
          "the rotary angles must have shape [positions, 1, 1, width], got ", shape);
  check_width(shape.back(), head_size);
  if (sequences.packed || first_positions) {
    return angles_by_token(builder, dense(builder, angles, DType::kFloat32), sequences, first_positions);
  }
  const int64_t sequence = sequences.length;
  require(shape[0] >= sequence, "the rotary angles must cover the sequence's ", sequence, " positions, got ", shape[0]);
  return dense(builder, angles.slice(0, 0, sequence), DType::kFloat32).reshape({sequence, shape.back()});
}

Tensor checked_token_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size) {
  const int64_t tokens = sequences.lines() * sequences.length;
  require(angles.rank() == 2 && angles.shape[0] == tokens, "with angles_by_token, the rotary angles must have shape [",
          tokens, ", width], got ", angles.shape);
  check_width(angles.columns(), head_size);
  return dense(builder, angles, DType::kFloat32).reshape({sequences.lines(), sequences.length, angles.columns()});
}

void rope(Builder& builder, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass,
          const Tensor& whole) {
  Kernel<RopeArgs> kernel;
  bind_rotations(kernel, rotations, interleaved, pass);
  record_with_amax(builder, kernel, pass == OCTAVO_BACKWARD ? "rope_backward" : "rope", whole);
}

bool can_norm_with_rope(const Tensor& heads, const Tensor& angles) {
  return angles && angles.columns() % 16 == 0 && NormedRopeArgs::takes(heads.columns()) && heads.has_aligned_rows() &&
         heads.elements() > 0;
}

void normed_rope(Builder& builder, const std::vector<Rotation>& rotations, const std::array<HeadRmsNorm, 2>& norms,
                 bool interleaved) {
  normed_kernel(builder, rotations, norms, interleaved, OCTAVO_FORWARD).record(builder, "normed_rope");
}

std::array<Tensor, 2> normed_rope_backward(Builder& builder, const std::vector<Rotation>& rotations,
                                           const std::array<HeadRmsNorm, 2>& norms, const std::array<Tensor, 2>& inputs,
                                           bool interleaved, const Tensor& whole, const AttentionGradient& dq) {
  Kernel<NormedRopeArgs> kernel = normed_kernel(builder, rotations, norms, interleaved, OCTAVO_BACKWARD);
  dq.bind(kernel, kernel->dq);
  std::array<Tensor, 2> gamma_parts;
  for (size_t index = 0; index < inputs.size(); ++index) {
    NormedRopeArgs::Norm& norm = kernel->norms[index];
    gamma_parts.at(index) = builder.temporary(DType::kFloat32, {kernel->shares, kernel->size});
    norm.x_strides = strides_of(inputs.at(index));
    kernel.read(norm.x, inputs.at(index));
    kernel.offer(norm.gamma_parts, gamma_parts.at(index));
  }
  record_with_amax(builder, kernel, "normed_rope_backward", whole);
  return gamma_parts;
}

}  // namespace octavo
