// Which steps move into a carrier.
#include "plan/side_jobs.h"

#include <gtest/gtest.h>

#include <string>

namespace octavo {
namespace {

using Names = std::vector<std::string>;
constexpr size_t kJobField = 64;

Use reads(int buffer) { return {0, buffer, 0, Access::kRead}; }
Use writes(int buffer) { return {8, buffer, 0, Access::kWrite}; }
Use offers(int buffer) { return {16, buffer, 0, Access::kOffer}; }

Recording plain(const std::string& name, const std::vector<Use>& uses) { return {{name}, uses}; }

Recording carrier(const std::string& name, const std::vector<Use>& uses = {}, int64_t capacity = 10) {
  return {{name}, uses, {}, Carrier{kJobField, capacity, [](Argument) { return Step::Launch{}; }}};
}

Recording job(const std::string& name, int from = 1, int to = 2) {
  return {{name}, {reads(from), offers(to)}, SideJob{{}, {reads(from), offers(to), offers(99)}, 10}};
}

Names names_after(std::vector<Recording> recordings) {
  hand_out_side_jobs(recordings);
  Names names;
  for (const Recording& recording : recordings) names.push_back(recording.step.name);
  return names;
}

TEST(SideJobs, EachTakesTheNearestCarrierWithRoom) {
  EXPECT_EQ(
      names_after({carrier("a"), carrier("b"), carrier("small", {}, 9), job("x"), job("y", 1, 3), job("z", 1, 4)}),
      (Names{"a+y", "b+x", "small", "z"}));
}

TEST(SideJobs, NonePassesAStepThatItMustFollow) {
  for (const Use use : {writes(1), reads(2), writes(2)}) {
    EXPECT_EQ(names_after({carrier("a", {use}), job("x")}), (Names{"a", "x"}));
    EXPECT_EQ(names_after({carrier("a"), plain("b", {use}), job("x")}), (Names{"a", "b", "x"}));
  }
  EXPECT_EQ(names_after({carrier("a", {reads(1)}), job("x")}), (Names{"a+x"}));
  EXPECT_EQ(names_after({carrier("a"), carrier("b"), job("x"), job("y", 2, 3)}), (Names{"a", "b+x", "y"}));
}

TEST(SideJobs, OneThatLacksAResultStays) {
  Recording wider = job("x");
  wider.uses.push_back(offers(3));
  EXPECT_EQ(names_after({carrier("a"), wider}), (Names{"a", "x"}));
}

TEST(SideJobs, TheCarrierGetsThePointersThatAreWanted) {
  std::vector recordings{carrier("a"), job("x")};
  hand_out_side_jobs(recordings);
  const std::vector<Use>& uses = recordings.at(0).uses;
  ASSERT_EQ(uses.size(), 2U);
  EXPECT_EQ(uses[0].field, kJobField);
  EXPECT_EQ(uses[1].field, kJobField + 16);
}

}  // namespace
}  // namespace octavo
