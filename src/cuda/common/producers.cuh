// The producers of contracts/produce.h. Each computes one thread's patch: four rows of eight columns.
#pragma once

#include "contracts/produce.h"
#include "cuda/common/common.cuh"

namespace octavo {

inline constexpr int kPatchRows = 4;

template <class T>
using Patch = Pack<T>[kPatchRows];

// Where a patch lies. Reads past the matrix are moved inside it, and the kernel zeroes what they gave.
struct Place {
  int64_t row, column;
  int rows, columns;  // how many are inside the matrix
  bool whole;         // every pack is complete and aligned

  static __device__ __forceinline__ Place of(const SourceArgs& args, int64_t row, int64_t column, bool whole) {
    return {row, column, min(pack_count(row, args.rows), kPatchRows), pack_count(column, args.columns), whole};
  }

  __device__ __forceinline__ int64_t read_row(int i) const { return i < rows ? row + i : 0; }
  __device__ __forceinline__ int64_t read_column() const { return columns > 0 ? column : 0; }

  template <class T>
  __device__ __forceinline__ Pack<T> load_vector(const void* vector) const {
    return Pack<T>::load(static_cast<const T*>(vector) + read_column(), columns, whole);
  }

  // The branch is outside the loop so that all four loads are in flight together.
  template <class T>
  __device__ __forceinline__ void load(const void* matrix, int64_t stride, int64_t offset, Patch<T>& patch) const {
    const T* first = static_cast<const T*>(matrix) + offset + read_column();
    if (whole) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) patch[i] = Pack<T>::load(first + read_row(i) * stride);
    } else {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) patch[i] = Pack<T>::load_some(first + read_row(i) * stride, columns);
    }
  }
};

template <class T>
__device__ __forceinline__ void zero_outside(const Place& place, Patch<T>& patch) {
  if (place.rows == kPatchRows && place.columns == kPack) return;
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) patch[i] = Pack<T>::keep_some(patch[i], i < place.rows ? place.columns : 0);
}

inline bool has_whole_packs(const SourceArgs& args) {
  for (const RowPart& part : args.later) {
    if (!is_aligned(part.x)) return false;
  }
  return args.columns % kPack == 0 && args.x_stride % kPack == 0 && args.other_stride % kPack == 0 &&
         is_aligned(args.x) && is_aligned(args.other) && is_aligned(args.gamma) && is_aligned(args.bias);
}

// A producer writes kParts patches. The first kMainParts go side by side into the first sink, and any other into the
// second.
struct CopyProducer {
  static constexpr int kParts = 1, kMainParts = 1;

  template <class T>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    static_assert(kPartRows % kPatchRows == 0);
    const RowPart part = args.part_of(place.row);
    Place within_part = place;
    within_part.row -= part.first_row;
    within_part.load(part.x, args.x_stride, 0, out[0]);
  }
};

struct CombineProducer {
  static constexpr int kParts = 1, kMainParts = 1;

  template <class T>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    Patch<T> x, residual = {};
    place.load(args.x, args.x_stride, 0, x);
    if (args.other != nullptr) place.load(args.other, args.other_stride, 0, residual);
    const Pack<T> bias = args.bias != nullptr ? place.load_vector<T>(args.bias) : Pack<T>{};
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = x[i][j] + bias[j];
      if (args.dropout.seed != nullptr) {
#pragma unroll
        for (int quad = 0; quad < kPack / 4; ++quad) {
          const RandomBits bits = args.dropout.draw(place.row + i, place.column / 4 + quad);
#pragma unroll
          for (int j = 0; j < 4; ++j) values[4 * quad + j] *= args.dropout.factor(bits.word[j]);
        }
      }
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] += residual[i][j];
      out[0][i] = Pack<T>::round(values);
    }
  }
};

struct NormProducer {
  static constexpr int kParts = 1, kMainParts = 1;

  template <class T>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    Patch<T> x;
    place.load(args.x, args.x_stride, 0, x);
    const Pack<T> gamma = place.load_vector<T>(args.gamma);
    const Pack<T> beta = args.bias != nullptr ? place.load_vector<T>(args.bias) : Pack<T>{};
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      const float mean = args.mean != nullptr ? args.mean[place.read_row(i)] : 0.0F;
      const float rstd = args.rstd[place.read_row(i)];
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = normalize(x[i][j], mean, rstd, gamma[j] + args.gamma_offset, beta[j]);
      out[0][i] = Pack<T>::round(values);
    }
  }
};

// Forward: f. Backward: dy * df/da, then dy * df/db if gated, then f.
template <bool kGated, bool kBackward>
struct ActivationProducer {
  static constexpr int kMainParts = kBackward && kGated ? 2 : 1;
  static constexpr int kParts = kMainParts + (kBackward ? 1 : 0);

  template <class T>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    Patch<T> a, b, dy;
    place.load(args.x, args.x_stride, 0, a);
    if constexpr (kGated) place.load(args.x, args.x_stride, args.columns, b);
    if constexpr (kBackward) place.load(args.other, args.other_stride, 0, dy);
    // The switch is inside the loop: outside, the compiler unpacks all four rows ahead of it and runs out of registers.
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      float values[kParts][kPack];
      with_curve(args.activation.curve, [&]<Curve kCurve>() {
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          const Activation& f = args.activation;
          const Activated result = kGated ? activate<kCurve>(f, a[i][j], b[i][j]) : activate<kCurve>(f, a[i][j]);
          if (kBackward) values[0][j] = dy[i][j] * result.by_a;
          if (kBackward && kGated) values[kMainParts - 1][j] = dy[i][j] * result.by_b;
          values[kParts - 1][j] = result.value;
        }
#pragma unroll
        for (int part = 0; part < kParts; ++part) out[part][i] = Pack<T>::round(values[part]);
      });
    }
  }
};

}  // namespace octavo
