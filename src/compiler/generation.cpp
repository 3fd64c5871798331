// A token is drawn by adding Gumbel noise to the scores and taking the greatest, so greedy choice is the same
// with no noise. Top-k and top-p sort the best scores first. They follow transformers: top-k keeps ties, and
// top-p is a share of what top-k leaves.
#include "compiler/generation.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/format.h"
#include "import/composites/composites.h"
#include "runtime/generator.h"

namespace ingot::compiler {
namespace {

using ir::Fn, ir::Reduction, ir::Term;

enum Setting { kPenalty, kTemperature, kNoise, kTopK, kTopP, kSettings };

Term word(uint64_t bits) { return Size(std::bit_cast<int64_t>(bits)); }

Term shifted_right(const Term& x, int bits) {
  return call(Fn::And, {call(Fn::FloorDiv, {x, word(uint64_t{1} << bits)}), word(~uint64_t{0} >> bits)});
}

// SplitMix64: the nth number after a state.
ir::Value random_bits(const Term& state, const Term& n) {
  const auto mixed = [](const ir::Value& x, int bits) { return call(Fn::Xor, {x, shifted_right(x, bits)}); };
  ir::Value x = build(state + (n + 1) * word(0x9e3779b97f4a7c15));
  x = build(mixed(x, 30) * word(0xbf58476d1ce4e5b9));
  x = build(mixed(x, 27) * word(0x94d049bb133111eb));
  return build(mixed(x, 31));
}

class Choice {
 public:
  Choice(const std::vector<Symbol>& symbols, const Shape& logits)
      : graph_{.symbols = symbols},
        logits_(add_input("logits", DType::F32, logits)),
        marks_(add_input("marks", DType::U8, {logits[1]})),
        settings_(add_input("settings", DType::F32, {kSettings})),
        seen_(add_input("seen", DType::Bool, logits)),
        key_(add_input("key", DType::I64, {1})) {}

  // Among so many of the best, if that is given.
  ir::Graph build_graph(std::optional<int64_t> candidates) {
    const ir::Scope scope(graph_, "choose");
    const ir::Value all = scores();
    ir::Value token;
    if (candidates) {
      const ir::Value order = importer::sorted_positions(all, 1, true, *candidates);
      token = importer::gather_elements(order, 1, draw(cut(importer::gather_elements(all, 1, order))));
    } else {
      token = draw(all);
    }
    // NaN is the greatest score, so the token shows whether there is one.
    const ir::Value logit = importer::gather_elements(logits_, 1, token);
    graph_.outputs = {{"token", token},
                      {"reported", build(where(is_equal(logit, logit), token, -1))},
                      {"now_seen", build(call(Fn::Or, {seen_, is_equal(positions(seen_, 1), token)}))},
                      {"next_key", random_bits(key_, -2)}};
    return graph_;
  }

 private:
  ir::Value add_input(const std::string& name, DType dtype, const Shape& shape) {
    return graph_.inputs.emplace_back(ir::input(name, dtype, shape));
  }

  ir::Value setting(Setting which) const { return ir::slice(settings_, 0, which, 1); }

  ir::Value scores() const {
    const auto is_marked = [&](runtime::Mark mark) { return is_equal(marks_, static_cast<int>(mark)); };
    const Term logit = logits_, penalty = setting(kPenalty);
    const Term penalized = where(seen_, where(is_less(logit, 0), logit * penalty, logit / penalty), logit);
    // A NaN stays, marked or not.
    const Term fixed = where(is_marked(runtime::Mark::Forced), 0.0, -double{INFINITY});
    const Term is_free = call(Fn::Or, {is_marked(runtime::Mark::Allowed), is_unequal(logit, logit)});
    return build(where(is_free, penalized, fixed) / setting(kTemperature));
  }

  // Of sorted scores, those that top-k and top-p leave.
  ir::Value cut(const ir::Value& sorted) const {
    const Term rank = positions(sorted, 1), best = ir::slice(sorted, 1, 0, 1);
    const ir::Value least =
        reduce(Reduction::Min, build(where(is_less(rank, setting(kTopK)), sorted, double{INFINITY})), {1});
    const ir::Value weights = build(where(is_less(sorted, least), 0.0, call(Fn::Exp, {Term(sorted) - best})));
    const ir::Value sums = scan(Reduction::Sum, weights, 1);
    const Term total = ir::slice(sums, 1, sums->shape[1] - 1, 1);
    const Term is_past =
        call(Fn::And, {is_at_most(setting(kTopP) * total, Term(sums) - weights), is_less(setting(kTopP), 1)});
    const Term is_cut = call(Fn::Or, {is_less(sorted, least), call(Fn::And, {is_past, is_less(0, rank)})});
    return build(where(is_cut, -double{INFINITY}, sorted));
  }

  // The uniform number is fine near 0, where it makes the large noise that unlikely tokens need.
  ir::Value draw(const ir::Value& scores) const {
    const ir::Value bits =
        random_bits(key_, Term(positions(scores, 0)) * scores->shape[1] + positions(scores, 1));
    const Term uniform = minimum((as_type(shifted_right(bits, 24), DType::F32) + 0.5) * 0x1p-40, 1 - 0x1p-24);
    const Term noise = -call(Fn::Log, {-call(Fn::Log1p, {-uniform})});
    return reduce(Reduction::ArgMax, build(scores + noise * setting(kNoise)), {1});
  }

  ir::Graph graph_;
  ir::Value logits_, marks_, settings_, seen_, key_;
};

// Beams of one prompt agree in all the state that decoding leaves alone.
ir::Graph reordering(const ir::Graph& decode, const Size& batch) {
  ir::Graph graph{.symbols = decode.symbols, .inputs = {ir::input("rows", DType::I64, {batch})}};
  for (const ir::State& state : decode.states) {
    // A copy of the cache would take as much of the arena.
    if (state.next && state.now->rank() > 1)
      graph.states.push_back(
          {state.now, batch == 1 ? state.now : ir::gather(state.now, graph.inputs, false)});
  }
  return graph;
}

}  // namespace

void add_generation_entries(std::vector<Entry>& entries) {
  const auto found = std::ranges::find(entries, "decode", &Entry::name);
  if (found == entries.end())
    fail(ErrorKind::Compile, "a model that generates needs an entry named 'decode'");
  const ir::Graph decode = found->graph;
  const Shape& logits = decode.outputs.at(0).value->shape;
  const int64_t vocabulary = logits.at(1).constant();
  const auto add = [&](const char* name, std::optional<int64_t> candidates) {
    entries.push_back({name, Choice(logits[0].symbols(), logits).build_graph(candidates), {}, true});
  };
  add("choose", std::nullopt);
  add("choose_among_few", std::min(runtime::kFewCandidates, vocabulary));
  add("choose_among_all", vocabulary);
  entries.push_back({"reorder", reordering(decode, logits[0]), {}, true});
}

}  // namespace ingot::compiler
