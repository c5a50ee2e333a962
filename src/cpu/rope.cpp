// Rotary position embedding. A task takes one position, so that its sines and cosines serve every head and batch.
#include "contracts/rope.h"

#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

// Turns heads by the angles of one position.
class Rotation {
 public:
  explicit Rotation(const RopeArgs& args)
      : args_(args), cosines_(args.width), sines_(args.width), head_(args.size), turned_(args.width) {}

  void set_angles(const float* angles) {
    if (angles == angles_) return;
    angles_ = angles;
    for (int64_t channel = 0; channel < args_.width; ++channel) {
      args_.factors(angles, channel, cosines_[channel], sines_[channel]);
    }
  }

  void turn(const void* from, void* to) {
    load(args_.dtype, from, 0, args_.size, head_.data());
    const int64_t pairs = args_.width / 2;
    auto turn_pair = [x = head_.data(), y = turned_.data(), cosine = cosines_.data(), sine = sines_.data()](int64_t i,
                                                                                                            int64_t j) {
      y[i] = x[i] * cosine[i] + x[j] * sine[i];
      y[j] = x[j] * cosine[j] + x[i] * sine[j];
    };
    vectorized([=, interleaved = args_.interleaved](auto /*vectors*/) {
      if (interleaved) {  // NOLINT(bugprone-branch-clone): it does not look inside an OpenMP loop
#pragma omp simd
        for (int64_t k = 0; k < pairs; ++k) turn_pair(2 * k, 2 * k + 1);
      } else {
#pragma omp simd
        for (int64_t k = 0; k < pairs; ++k) turn_pair(k, k + pairs);
      }
    });
    store(args_.dtype, to, 0, args_.width, turned_.data());
    store(args_.dtype, to, args_.width, args_.size - args_.width, head_.data() + args_.width);
  }

 private:
  const RopeArgs& args_;
  const float* angles_ = nullptr;
  std::vector<float> cosines_, sines_, head_, turned_;
};

void move_position(const RopeArgs& args, int64_t position) {
  Rotation rotation(args);
  for (const RopePart& part : args.parts) {
    if (part.heads == 0) continue;
    for (int64_t b = 0; b < args.batch; ++b) {
      if (part.angles != nullptr)
        rotation.set_angles(part.angles + b * part.angles_batch_stride + position * args.width);
      for (int64_t g = 0; g < args.groups; ++g) {
        for (int64_t h = 0; h < part.heads; ++h) {
          const void* from = element(part.from, args.dtype, part.from_strides.at(b, position, g, h));
          void* to = element(part.to, args.dtype, part.to_strides.at(b, position, g, h));
          if (part.angles != nullptr) {
            rotation.turn(from, to);
          } else {
            memmove(to, from, args.size * size_of(args.dtype));
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const RopeArgs& args) {
  if (args.size == 0) return;
  parallel_for(args.sequence, [&](int64_t position) { cpu::move_position(args, position); });
}

}  // namespace octavo
