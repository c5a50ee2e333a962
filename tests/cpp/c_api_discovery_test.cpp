// The schema, ports by name, and collectives that a C caller supplies.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <cstring>
#include <map>
#include <octavo/octavo.hpp>
#include <set>
#include <thread>

namespace octavo::tests {
namespace {

using Floats = std::vector<float>;

struct Matrix {
  std::array<int64_t, 2> shape;
  Floats values = Floats(shape[0] * shape[1]);

  DLTensor tensor() { return {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data()}; }
};

struct Bytes {
  alignas(256) std::array<char, 1 << 12> data{};
  int64_t size = 1 << 12;

  DLTensor tensor() { return {data.data(), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &size}; }
};

template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::map<std::string, std::vector<octavo_field>> listed(bool blocks) {
  std::map<std::string, std::vector<octavo_field>> found;
  for (int64_t index = 0; index < octavo_op_count(); ++index) {
    octavo_op op{sizeof op};
    check(octavo_op_at(index, &op));
    if ((op.is_block != 0) != blocks) continue;
    std::vector<octavo_field>& fields = found[op.name];
    fields.assign(op.field_count, {sizeof(octavo_field)});
    for (int64_t place = 0; place < op.field_count; ++place) check(octavo_op_field(index, place, &fields[place]));
  }
  return found;
}

// The names after "one of" in an error.
std::set<std::string> offered(const std::string& message) {
  std::istringstream words(
      message.substr(message.find("one of ") + 7, message.find(", got") - message.find("one of ") - 7));
  std::set<std::string> names;
  for (std::string word; std::getline(words >> std::ws, word, ',');) names.insert(word);
  return names;
}

std::set<std::string> names_of(const std::map<std::string, std::vector<octavo_field>>& schemas) {
  std::set<std::string> names;
  for (const auto& [name, fields] : schemas) names.insert(name);
  return names;
}

TEST(Schema, ListsExactlyWhatCanBePlanned) {
  Matrix x{{2, 2}};
  EXPECT_EQ(names_of(listed(false)), offered(error_of([&] { Plan("none", "", {input("x", x.tensor())}); })));
  EXPECT_EQ(names_of(listed(true)),
            offered(error_of([&] { Plan("sequential", "blocks=none", {input("x", x.tensor())}); })));
}

TEST(Schema, DescribesAField) {
  const std::vector<octavo_field> fields = listed(false).at("norm");
  auto find = [&](const std::string& name) { return *std::ranges::find(fields, name, &octavo_field::name); };
  EXPECT_EQ(find("gamma").kind, OCTAVO_FIELD_INPUT);
  EXPECT_EQ(find("x").required, 1);
  EXPECT_EQ(find("beta").required, 0);
  EXPECT_EQ(find("normalization").kind, OCTAVO_FIELD_OPTION);
  EXPECT_STREQ(find("normalization").values, "LayerNorm|RMSNorm|L2Normalization");
  EXPECT_STREQ(find("normalization").fallback, "LayerNorm");
  EXPECT_EQ(find("y").kind, OCTAVO_FIELD_OUTPUT);
}

TEST(Schema, RefusesAnIndexPastItsLists) {
  octavo_op op{sizeof op};
  octavo_field field{sizeof field};
  EXPECT_EQ(octavo_op_at(octavo_op_count(), &op), OCTAVO_INVALID_ARGUMENT);
  EXPECT_EQ(octavo_op_field(0, -1, &field), OCTAVO_INVALID_ARGUMENT);
  EXPECT_EQ(octavo_op_field(0, 0, nullptr), OCTAVO_INVALID_ARGUMENT);
}

class ByName : public testing::Test {
 protected:
  Matrix x_{{1, 2}, {1, 2}}, weight_{{2, 2}, {3, 4, 5, 6}}, y_{{1, 2}}, dy_{{1, 2}, {10, 100}}, d_weight_{{2, 2}};
  Bytes workspace_;
  Plan plan_{"linear", "", {input("x", x_.tensor()), input("weight", weight_.tensor(), true)}};
  // In no pass's order, and without the saved bytes, of which there are none.
  std::vector<octavo_binding> bindings_{bind(OCTAVO_WORKSPACE, "workspace", workspace_.tensor()),
                                        bind(OCTAVO_INPUT_GRADIENT, "weight", d_weight_.tensor()),
                                        bind(OCTAVO_OUTPUT_GRADIENT, "y", dy_.tensor()),
                                        bind(OCTAVO_OUTPUT, "y", y_.tensor()),
                                        bind(OCTAVO_INPUT, "weight", weight_.tensor()),
                                        bind(OCTAVO_INPUT, "x", x_.tensor())};

  std::string forward_error() {
    return error_of([&] { plan_.run_named(OCTAVO_FORWARD, bindings_); });
  }
};

TEST_F(ByName, OneListServesBothPasses) {
  plan_.run_named(OCTAVO_FORWARD, bindings_);
  plan_.run_named(OCTAVO_BACKWARD, bindings_);
  EXPECT_EQ(y_.values, (Floats{11, 17}));
  EXPECT_EQ(d_weight_.values, (Floats{10, 20, 100, 200}));
}

TEST_F(ByName, NamesAMissingPort) {
  bindings_.pop_back();
  EXPECT_EQ(forward_error(), "linear: the port x with the role OCTAVO_INPUT must be bound");
}

TEST_F(ByName, DropsNoBinding) {
  bindings_.push_back(bind(OCTAVO_INPUT_GRADIENT, "x", x_.tensor()));
  EXPECT_EQ(forward_error(), "linear: neither pass has a port x with the role OCTAVO_INPUT_GRADIENT");
  bindings_.back().role = OCTAVO_INPUT;
  EXPECT_EQ(forward_error(), "linear: the port x with the role OCTAVO_INPUT is bound twice");
  bindings_.back().role = 9;
  EXPECT_EQ(forward_error(), "linear: a binding's role must be an octavo_role, got 9");
  EXPECT_EQ(y_.values, (Floats{0, 0}));
}

// Two ranks as two threads. The group's number in each plan is its rank, which tells them apart here.
class TwoRanks : public testing::Test {
 protected:
  ~TwoRanks() override { octavo_set_exchange(nullptr, nullptr); }

  static int32_t sum(const octavo_exchange* exchange, void* context) {
    auto& self = *static_cast<TwoRanks*>(context);
    if (exchange->collective == OCTAVO_WAIT) return 0;
    if (exchange->collective != OCTAVO_ALL_REDUCE_SUM || std::strcmp(exchange->dtype, "float32") != 0) return 1;
    const auto* from = static_cast<const float*>(exchange->from);
    const size_t count = static_cast<size_t>(exchange->from_bytes) / sizeof(float);
    self.terms_.at(exchange->group).assign(from, from + count);
    self.barrier_.arrive_and_wait();
    std::ranges::transform(self.terms_[0], self.terms_[1], static_cast<float*>(exchange->to), std::plus{});
    return 0;
  }

  // This rank's column of x = [1, 2] and of the weight [[3, 4], [5, 6]].
  static Floats run_row_layer(int rank) {
    const auto shift = static_cast<float>(rank);
    Matrix x{{1, 1}, {1 + shift}}, weight{{2, 1}, {3 + shift, 5 + shift}}, y{{1, 2}};
    Bytes workspace;
    const std::string number = std::to_string(rank);
    const Plan plan(
        "linear",
        "split=row tensor_parallel.ranks=2 tensor_parallel.group=" + number + " tensor_parallel.rank=" + number,
        {input("x", x.tensor()), input("weight", weight.tensor())});
    plan.run_named(OCTAVO_FORWARD,
                   {bind(OCTAVO_INPUT, "x", x.tensor()), bind(OCTAVO_INPUT, "weight", weight.tensor()),
                    bind(OCTAVO_OUTPUT, "y", y.tensor()), bind(OCTAVO_WORKSPACE, "workspace", workspace.tensor())});
    return y.values;
  }

  std::array<Floats, 2> terms_;
  std::barrier<> barrier_{2};
};

TEST_F(TwoRanks, ShareALayerThroughTheCallersFunction) {
  check(octavo_set_exchange(sum, this));
  Floats other;
  std::thread second([&] { other = run_row_layer(1); });
  const Floats own = run_row_layer(0);
  second.join();
  EXPECT_EQ(own, (Floats{11, 17}));
  EXPECT_EQ(other, own);
}

TEST_F(TwoRanks, FailWithoutAFunctionOrWithOneThatFails) {
  EXPECT_NE(error_of([] { run_row_layer(0); }).find("octavo_set_exchange"), std::string::npos);
  check(octavo_set_exchange([](const octavo_exchange*, void*) -> int32_t { return 1; }, nullptr));
  EXPECT_EQ(error_of([] { run_row_layer(0); }), "linear: a collective failed");
}

}  // namespace
}  // namespace octavo::tests
