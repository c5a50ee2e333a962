// Carries the copies of this rank's tokens to the ranks that hold their experts, and their results back.
//
// How many rows each pair of ranks trades changes with every call, and a plan has fixed shapes. So the plan has only
// room, and the caller, who has read the counts, cuts each all-to-all: its `distance` is chunk + 1 on the way to the
// experts, and the negative of that on the way back. docs/experts.md says where the rows lie. Spare rows never travel.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "ops/comm/collectives.h"

namespace octavo {

class Dispatch {
 public:
  static constexpr int64_t kMostChunks = 64;

  // `positions` puts the copies in order of chunk, rank and expert. At most `capacity` rows arrive in each chunk.
  Dispatch(Builder& builder, const Group& group, Tensor positions, int64_t chunks, int64_t capacity);

  // Starts every chunk. The copies are multiplied by `probs`, if there are any.
  void send(const Tensor& tokens, const Tensor& probs, bool fp8);
  // Waits for one, and gives [capacity, columns] in the order of arrival. Spare rows may hold anything.
  Tensor receive(int64_t chunk);

  // Starts a chunk's rows on their way back, from a matrix that is laid out like that.
  void send_back(int64_t chunk, const Tensor& rows);
  // Waits for the last, and gives this rank's copies at their positions.
  Tensor receive_back();

 private:
  Pending start(int64_t chunk, const Tensor& copies, const Tensor& room);
  void send_codes(const Tensor& copies);

  Builder& builder_;
  Group group_;
  Tensor positions_;
  int64_t chunks_, capacity_;
  int64_t copies_;  // at least 1, since a step without a result is left out, and the other ranks would wait for it
  std::vector<std::function<Tensor()>> arrivals_;
  std::optional<Pending> returning_;
};

}  // namespace octavo
