// The list of launches keeps its own copy of each argument, and notices any change.
#include "runtime/launches.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>

namespace octavo {
namespace {

constexpr KernelLaunch kLaunch{"probe", nullptr, {4, 1, 1}, {32, 1, 1}};

Launches two_launches(const KernelLaunch& second, int64_t last) {
  Launches launches;
  launches.add(kLaunch, std::array{bytes_of(true)});
  launches.add(second, std::array{bytes_of('x'), bytes_of(last)});
  return launches;
}

TEST(Launches, ArgumentsOutliveTheirSources) {
  const Launches launches = two_launches(kLaunch, -5);
  int64_t last = 0;
  std::memcpy(&last, launches.pointers(1)[1], sizeof last);
  EXPECT_TRUE(*static_cast<const bool*>(launches.pointers(0)[0]));
  EXPECT_EQ(*static_cast<const char*>(launches.pointers(1)[0]), 'x');
  EXPECT_EQ(last, -5);
}

TEST(Launches, OnlyTheSameGridAndBytesAgree) {
  KernelLaunch wider = kLaunch;
  wider.grid[1] = 2;
  const Launches launches = two_launches(kLaunch, 1);
  EXPECT_TRUE(launches.agrees_with(two_launches(kLaunch, 1), 1));
  EXPECT_TRUE(launches.agrees_with(two_launches(wider, 2), 0));
  EXPECT_FALSE(launches.agrees_with(two_launches(wider, 1), 1));
  EXPECT_FALSE(launches.agrees_with(two_launches(kLaunch, 1 + (int64_t{1} << 56)), 1));
}

}  // namespace
}  // namespace octavo
