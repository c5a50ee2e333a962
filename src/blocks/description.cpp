#include "blocks/description.h"

#include <algorithm>
#include <array>

#include "blocks/activation.h"
#include "blocks/attention.h"
#include "blocks/containers.h"
#include "blocks/dropout.h"
#include "blocks/latent_attention.h"
#include "blocks/linear.h"
#include "blocks/moe.h"
#include "blocks/norm.h"
#include "blocks/padding.h"
#include "blocks/remote_experts.h"
#include "blocks/side_ports.h"
#include "blocks/split_moe.h"

namespace octavo {
namespace {

// Planning recurses through nested and consecutive blocks, so these bound its stack.
constexpr int kMostBlocks = 1024, kMostDepth = 16;

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Descriptions all() {
    Descriptions blocks = list(0);
    expect(rest_.empty(), "a comma or the end");
    return blocks;
  }

 private:
  Descriptions list(int depth) {
    require(depth <= kMostDepth, "option blocks must nest at most ", kMostDepth, " deep");
    Descriptions blocks;
    if (rest_.empty() || rest_.front() == ')' || rest_.front() == '|') return blocks;
    do blocks.push_back(block(depth));
    while (skip(','));
    return blocks;
  }

  Description block(int depth) {
    require(++count_ <= kMostBlocks, "option blocks must list at most ", kMostBlocks, " blocks");
    Description description{word()};
    if (skip(':')) description.name = word();
    if (!skip('(')) return description;
    do description.branches.push_back(list(depth + 1));
    while (skip('|'));
    expect(skip(')'), "a closing parenthesis");
    return description;
  }

  std::string word() {
    const std::string_view found = rest_.substr(0, rest_.find_first_of(",:()|"));
    expect(!found.empty(), "a word");
    rest_.remove_prefix(found.size());
    return std::string(found);
  }

  bool skip(char mark) {
    if (!rest_.starts_with(mark)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(bool found, const char* what) const {
    if (found) return;
    fail(OCTAVO_INVALID_ARGUMENT, "option blocks must have ", what, " after ", text_.size() - rest_.size(),
         " characters, got '", text_, "'");
  }

  std::string_view text_, rest_;
  int count_ = 0;
};

struct Kind {
  std::string_view name;
  std::unique_ptr<Block> (*make)(Call&, const Description&, const Shape&);
  size_t fewest_branches = 0, most_branches = 0;
};

template <class T>
std::unique_ptr<Block> make(Call& call, const Description& description, const Shape& shape) {
  if constexpr (std::is_constructible_v<T, Call&, const Description&, const Shape&>) {
    return std::make_unique<T>(call, description, shape);
  } else {
    return std::make_unique<T>(call, description.name, shape);
  }
}

std::unique_ptr<Block> make_moe(Call& call, const Description& description, const Shape& shape) {
  return (read_expert_split(call, description.name) ? make<SplitMoeBlock> : make<MoeBlock>)(call, description, shape);
}

constexpr std::array kKinds{Kind{"norm", make<NormBlock>},
                            Kind{"linear", make<LinearBlock>},
                            Kind{"activation", make<ActivationBlock>},
                            Kind{"attention", make<AttentionBlock>},
                            Kind{"cross_attention", make<CrossAttentionBlock>, 1, 1},
                            Kind{"latent_attention", make<LatentAttentionBlock>, 3, 3},
                            Kind{"moe", make_moe, 0, 1},
                            Kind{"experts", make<ExpertsBlock>},
                            Kind{"remote_experts", make<RemoteExpertsBlock>, 0, 1},
                            Kind{"dropout", make<DropoutBlock>},
                            Kind{"drop_path", make<DropPathBlock>},
                            Kind{"clear_padding", make<ClearPaddingBlock>, 1, 1},
                            Kind{"clear_query_padding", make<ClearSidePaddingBlock<Tokens::kQueries>>, 1, 1},
                            Kind{"clear_key_padding", make<ClearSidePaddingBlock<Tokens::kKeys>>, 1, 1},
                            Kind{"bias", make<BiasBlock>},
                            Kind{"add", make<AddBlock>},
                            Kind{"output", make<OutputBlock>},
                            Kind{"residual", make<ResidualBlock>, 1, 1},
                            Kind{"sum", make<SumBlock>, 1, kMostBlocks}};

}  // namespace

Descriptions parse_blocks(std::string_view text) { return Parser(text).all(); }

std::unique_ptr<Block> make_block(Call& call, const Description& description, const Shape& input_shape) {
  const auto* kind = std::ranges::find(kKinds, description.kind, &Kind::name);
  if (kind == kKinds.end()) {
    std::string names;
    for (const Kind& known : kKinds) names.append(names.empty() ? "" : ", ").append(known.name);
    fail(OCTAVO_INVALID_ARGUMENT, "a block's kind must be one of ", names, ", got '", description.kind, "'");
  }
  const size_t branches = description.branches.size();
  require(kind->fewest_branches <= branches && branches <= kind->most_branches, "a block of the kind ", kind->name,
          " must have from ", kind->fewest_branches, " to ", kind->most_branches, " branches, got ", branches);
  return kind->make(call, description, input_shape);
}

}  // namespace octavo
