#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <set>
#include <stdexcept>
#include <thread>

#include "runtime/cache.h"
#include "runtime/threads.h"

namespace octavo::tests {
namespace {

// What the cache holds for `key`, which is `value` if it held nothing.
int get(Cache<int>& cache, const std::string& key, int value) {
  return *cache.get(key, [=] { return std::make_shared<int>(value); });
}

TEST(Cache, ForgetsTheEntryUsedLongestAgo) {
  Cache<int> cache(2);
  EXPECT_EQ(get(cache, "a", 1), 1);
  EXPECT_EQ(get(cache, "b", 2), 2);
  EXPECT_EQ(get(cache, "a", 3), 1);
  EXPECT_EQ(get(cache, "c", 4), 4);
  EXPECT_EQ(get(cache, "a", 5), 1);
  EXPECT_EQ(get(cache, "b", 6), 6);
}

TEST(Cache, KeepsNothingOfAFailure) {
  Cache<int> cache(2);
  EXPECT_THROW(cache.get("a", []() -> std::shared_ptr<int> { throw std::runtime_error("no"); }), std::runtime_error);
  EXPECT_EQ(get(cache, "a", 1), 1);
}

TEST(Cache, GivesRacingThreadsOneValue) {
  Cache<int> cache(2);
  std::latch both_missed(2);
  auto race = [&] {
    return cache.get("a", [&] {
      both_missed.arrive_and_wait();
      return std::make_shared<int>();
    });
  };
  std::shared_ptr<const int> theirs;
  std::thread other([&] { theirs = race(); });
  const std::shared_ptr<const int> ours = race();
  other.join();
  EXPECT_EQ(ours, theirs);
}

class Threads : public testing::Test {
 protected:
  void SetUp() override { set_threads(4); }

  static bool runs_each_task_once(int64_t count) {
    std::vector<std::atomic<int>> runs(count);
    parallel_for(count, [&](int64_t task) { ++runs.at(task); });
    return std::ranges::all_of(runs, [](const std::atomic<int>& times) { return times == 1; });
  }
};

TEST_F(Threads, RunEachTaskOnce) {
  for (int64_t count = 0; count < 300; ++count) ASSERT_TRUE(runs_each_task_once(count)) << count;
}

TEST_F(Threads, RunTasksAtTheSameTime) {
  std::latch all_started(4);
  std::vector<std::thread::id> ids(4);
  parallel_for(4, [&](int64_t task) {
    all_started.arrive_and_wait();
    ids[task] = std::this_thread::get_id();
  });
  EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), 4U);
}

TEST_F(Threads, RethrowAndWorkAfterwards) {
  auto task = [](int64_t index) {
    if (index % 7 == 3) throw std::out_of_range("task");
  };
  EXPECT_THROW(parallel_for(100, task), std::out_of_range);
  EXPECT_TRUE(runs_each_task_once(100));
}

TEST_F(Threads, ServeNestedAndConcurrentCallers) {
  std::atomic<int> right = 0;
  auto call = [&] { parallel_for(50, [&](int64_t /*task*/) { right += runs_each_task_once(20) ? 1 : 0; }); };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(right, 100);
}

}  // namespace
}  // namespace octavo::tests
