// Which implementation takes an attention, on GPUs and versions of cuDNN that need not be present.
#include <gtest/gtest.h>

#include "ops/attention/cudnn.h"

namespace octavo {
namespace {

// Causal, in BF16 and batch first, on compute capability 10.0 with cuDNN 9.19.
AttentionFacts causal(int64_t batch, int64_t length, int64_t heads = 32, int64_t size = 128) {
  const HeadStrides dense{length * heads * size, heads * size, size};
  return {.capability = 100,
          .cudnn_version = 91900,
          .problem = {.dtype = DType::kBFloat16,
                      .batch = batch,
                      .queries = length,
                      .keys = length,
                      .heads = heads,
                      .groups = heads,
                      .qk_size = size,
                      .v_size = size,
                      .scale = 1,
                      .band = {.right = 0},
                      .q = dense,
                      .k = dense,
                      .v = dense,
                      .o = dense,
                      .dq = dense,
                      .dk = dense,
                      .dv = dense}};
}

std::string chosen(const AttentionFacts& facts, octavo_pass pass) {
  return choose(attention_ranking(), facts, pass).implementation->name;
}

bool shares_a_graph(AttentionFacts facts) {
  facts.varying_lengths = true;
  return !cudnn_shared_graph_refusal(facts, OCTAVO_BACKWARD);
}

TEST(AttentionRanking, TakesTheUsualProblemAsItIs) {
  for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    const auto choice = choose(attention_ranking(), causal(2, 4096), pass);
    EXPECT_STREQ(choice.implementation->name, "cudnn");
    EXPECT_EQ(choice.refusal, "");
    const CudnnWorkarounds needed = cudnn_workarounds(causal(2, 4096), pass);
    EXPECT_FALSE(needed.explicit_lengths || needed.cleared_workspace || needed.batch_first);
    EXPECT_EQ(needed.lines_per_call, 2);
  }
}

TEST(AttentionRanking, LeavesCudnnThePaddedBackwardPassesOnHopper) {
  auto on_hopper = [](int64_t size) {
    AttentionFacts facts = causal(2, 4096, 32, size);
    facts.capability = 90;
    return facts;
  };
  for (const int64_t size : {8, 64, 128, 160, 192, 200, 256}) {
    EXPECT_EQ(chosen(on_hopper(size), OCTAVO_FORWARD), "hopper");
    EXPECT_EQ(chosen(on_hopper(size), OCTAVO_BACKWARD), size > 128 && size <= 192 ? "cudnn" : "hopper");
    AttentionFacts dropping = on_hopper(size), deterministic = on_hopper(size);
    dropping.problem.dropout = 0.1F;
    deterministic.deterministic = true;
    for (const AttentionFacts& facts : {dropping, deterministic}) {
      const auto choice = choose(attention_ranking(), facts, OCTAVO_BACKWARD);
      EXPECT_STREQ(choice.implementation->name, "hopper");
      EXPECT_EQ(choice.refusal, "");
    }
  }
  EXPECT_EQ(chosen(on_hopper(264), OCTAVO_FORWARD), "octavo");

  AttentionFacts latent = on_hopper(192);
  latent.problem.v_size = 128;
  EXPECT_EQ(chosen(latent, OCTAVO_BACKWARD), "hopper");

  for (const int64_t size : {64, 128, 192, 256}) {
    AttentionFacts biased = on_hopper(size);
    biased.problem.biased = biased.whole_bias = true;
    biased.problem.bias_dtype = DType::kBFloat16;
    for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) EXPECT_EQ(chosen(biased, pass), "hopper");
  }
}

TEST(AttentionRanking, ReportsNoFallbackOnTheCpu) {
  AttentionFacts facts = causal(2, 4096);
  facts.capability = facts.cudnn_version = 0;
  const auto choice = choose(attention_ranking(), facts, OCTAVO_FORWARD);
  EXPECT_STREQ(choice.implementation->name, "octavo");
  EXPECT_EQ(choice.refusal, "");
}

TEST(AttentionRanking, GivesOnlyRoundShapesTheirOwnGraph) {
  for (const int64_t length : {64, 512, 640, 1536, 4096, 6144})
    EXPECT_FALSE(shares_a_graph(causal(2, length))) << length;
  EXPECT_TRUE(shares_a_graph(causal(17, 4096)));
  int own = 0;
  for (int64_t length = 1; length <= 8192; ++length) own += shares_a_graph(causal(2, length)) ? 0 : 1;
  EXPECT_EQ(own, 27);
}

TEST(AttentionRanking, CutsBatchesThatCudnnCannotCount) {
  const AttentionFacts wide = causal(260, 4096, 32, 64);
  EXPECT_EQ(cudnn_workarounds(wide, OCTAVO_FORWARD).lines_per_call, 260);
  EXPECT_EQ(cudnn_workarounds(wide, OCTAVO_BACKWARD).lines_per_call, 255);
  for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    EXPECT_EQ(chosen(wide, pass), "cudnn");
    EXPECT_EQ(cudnn_workarounds(causal(70000, 16, 1, 64), pass).lines_per_call, 65535);
    EXPECT_EQ(chosen(causal(1, 16, 70000, 8), pass), "octavo");
  }
  EXPECT_EQ(chosen(causal(1, 1 << 19), OCTAVO_BACKWARD), "octavo");
}

TEST(AttentionRanking, CutsBothPassesAlikeUnderDropout) {
  AttentionFacts facts = causal(260, 4096, 32, 64);
  facts.problem.dropout = 0.1F;
  EXPECT_EQ(cudnn_workarounds(facts, OCTAVO_FORWARD).lines_per_call, 255);
}

TEST(AttentionRanking, TellsCudnnTheLengthsOfAPartialTile) {
  auto tells = [](int64_t length, int version) {
    AttentionFacts facts = causal(2, length);
    facts.cudnn_version = version;
    return cudnn_workarounds(facts, OCTAVO_BACKWARD).explicit_lengths;
  };
  EXPECT_TRUE(tells(192, 91900));
  EXPECT_TRUE(tells(100, 91500));
  EXPECT_FALSE(tells(100, 91501));
  EXPECT_FALSE(tells(256, 91002));

  AttentionFacts biased = causal(2, 192);
  biased.problem.biased = biased.whole_bias = true;
  biased.problem.bias_dtype = DType::kBFloat16;
  EXPECT_EQ(chosen(biased, OCTAVO_FORWARD), "cudnn");
  EXPECT_EQ(chosen(biased, OCTAVO_BACKWARD), "octavo");
}

TEST(AttentionRanking, ClearsTheWorkspaceOfOldVersions) {
  AttentionFacts facts = causal(2, 128);
  facts.cudnn_version = 91701;
  EXPECT_TRUE(cudnn_workarounds(facts, OCTAVO_BACKWARD).cleared_workspace);
}

TEST(AttentionRanking, KeepsOneQueryFromVersionsThatFailOnIt) {
  AttentionFacts facts = causal(1, 128, 1);
  facts.problem.queries = 1;
  facts.problem.band = {};
  EXPECT_EQ(chosen(facts, OCTAVO_BACKWARD), "cudnn");
  facts.cudnn_version = 92501;
  EXPECT_EQ(chosen(facts, OCTAVO_FORWARD), "cudnn");
  EXPECT_EQ(chosen(facts, OCTAVO_BACKWARD), "octavo");
  facts.cudnn_version = 92600;
  EXPECT_EQ(chosen(facts, OCTAVO_FORWARD), "octavo");
}

TEST(AttentionRanking, FollowsTheLimitsOfComputeCapability12) {
  AttentionFacts facts = causal(2, 4096);
  facts.fp8 = true;
  EXPECT_EQ(chosen(facts, OCTAVO_FORWARD), "cudnn fp8");
  facts.capability = 120;
  EXPECT_EQ(chosen(facts, OCTAVO_FORWARD), "cudnn");
  EXPECT_TRUE(choose(attention_ranking(), facts, OCTAVO_FORWARD).refusal.starts_with("emulated"));
  facts.cudnn_version = 91800;
  EXPECT_EQ(chosen(facts, OCTAVO_FORWARD), "octavo");
}

}  // namespace
}  // namespace octavo
