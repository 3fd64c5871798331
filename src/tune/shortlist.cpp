#include "tune/shortlist.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/interrupt.h"
#include "codegen/steps/ranges.h"

namespace ingot::tune {

using codegen::Candidate;
using codegen::holds_at;
using codegen::Variant;

// The files of src/tune/tables, by name. A line is a key up to its semicolon, and then the choice.
const std::map<std::string, std::string>& embedded_tables();

namespace {

constexpr double kMostLoss = 0.5;  // the cost models err, but not by half
// What a range may lose for a kernel less: of its own time, which is below the cost models' error, or of the
// run's.
constexpr double kOwnLoss = 0.04, kRunLoss = 0.006;
constexpr double kTableLead = 0.03;  // a measured winner's, over the cost model's

// The choice that the tuner made on an H100, if this is a common layer. It serves where nothing can be timed.
std::string tabled_choice(const std::string& key) {
  static const auto kChoices = [] {
    std::map<std::string, std::string> choices;
    std::istringstream lines(embedded_tables().at("sm_90.txt"));
    for (std::string line; std::getline(lines, line);) {
      if (const size_t end = line.find("; "); end != std::string::npos)
        choices[line.substr(0, end)] = line.substr(end + 2);
    }
    return choices;
  }();
  const auto found = kChoices.find(key.substr(0, key.find(';')));
  return found == kChoices.end() ? "" : found->second;
}

// One range's view of the candidates.
struct Wish {
  std::vector<std::pair<double, std::string>> losses;  // against its best, as a fraction; the least first
  double tolerance = 0;
  size_t count = 1;  // that it would time if it were alone
};

Wish wish_of(const Variant& variant) {
  const std::string tabled = tabled_choice(variant.key);
  const bool is_tabled = !tabled.empty() && named(variant, tabled).name == tabled;
  Wish wish;
  if (is_tabled) wish.losses.emplace_back(0, tabled);
  for (const Candidate& candidate : variant.candidates) {
    const double best = variant.candidates[0].estimate, loss = best > 0 ? candidate.estimate / best - 1 : 0;
    if (loss < kMostLoss && !(is_tabled && candidate.name == tabled))
      wish.losses.emplace_back(loss + (is_tabled ? kTableLead : 0), candidate.name);
  }
  return wish;
}

// Adds names, the most wanted first, until each range has `depth` within as many times its tolerance.
void cover(const std::vector<Wish>& wishes, size_t depth, std::set<std::string>& shared) {
  constexpr size_t kTimedForEachDepth = 4;
  while (true) {
    std::map<std::string, double> votes;
    for (const auto& [losses, tolerance, count] : wishes) {
      const double limit = tolerance * static_cast<double>(depth);
      const auto end = std::ranges::find_if(losses, [&](const auto& each) { return each.first > limit; });
      const auto has =
          std::count_if(losses.begin(), end, [&](const auto& each) { return shared.contains(each.second); });
      if (std::cmp_greater_equal(has, depth) || (depth > 1 && count < (depth - 1) * kTimedForEachDepth))
        continue;
      for (auto each = losses.begin(); each != end; ++each) {
        if (!shared.contains(each->second)) votes[each->second] += 1 - each->first;
      }
    }
    if (votes.empty()) return;
    shared.insert(std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first);
  }
}

}  // namespace

const Candidate& named(const Variant& variant, const std::string& name) {
  const auto found = std::ranges::find(variant.candidates, name, &Candidate::name);
  return found != variant.candidates.end() ? *found : variant.candidates.at(0);
}

Shortlists::Shortlists(const codegen::Program& program, size_t most) : program_(program) {
  for (const codegen::Step& step : program.steps) {
    for (const Variant& variant : step.variants) ++uses_[variant.key];
  }
  for (const codegen::Step& step : program.steps) {
    check_interrupt();
    // In the ranges of one problem, a candidate's name means the same kernel.
    std::map<const codegen::Problem*, std::vector<const Variant*>> by_problem;
    for (const Variant& variant : step.variants) {
      if (variant.candidates.size() > 1 && !names_.contains(variant.key))
        by_problem[variant.problem.get()].push_back(&variant);
    }
    for (const Variant& variant : step.variants) {
      if (const auto ranges = by_problem.extract(variant.problem.get()))
        add(ranges.mapped(), std::max<size_t>(most, 1));
    }
  }
}

const Shortlists::Run& Shortlists::run_at(const SymbolValues& sizes) {
  constexpr double kLaunch = 1.5e-6, kEachByteWritten = 1e-12;
  const auto [entry, is_new] = runs_.try_emplace(sizes);
  Run& run = entry->second;
  if (!is_new) return run;
  for (const codegen::Step& step : program_.steps) {
    if (step.prepares()) continue;
    const auto variant =
        std::ranges::find_if(step.variants, [&](const Variant& each) { return holds_at(each.when, sizes); });
    if (variant == step.variants.end()) continue;
    const Size elements = product(step.result.layout.shape());
    const int64_t bytes =
        holds_at(at_least(elements, 1), sizes) ? elements.evaluate(sizes) * size_of(step.result.dtype) : 0;
    const double own =
        std::max(variant->candidates[0].estimate, kLaunch + kEachByteWritten * static_cast<double>(bytes));
    run.by_key[variant->key] += own;
    run.seconds += own;
  }
  return run;
}

void Shortlists::add(const std::vector<const Variant*>& ranges, size_t most) {
  std::vector<Wish> wishes;
  std::set<std::string> shared;
  for (const Variant* variant : ranges) {
    const Run& run = run_at(variant->sample);
    const auto own = run.by_key.find(variant->key);
    // Another kernel may do its work at the sample, and it at other sizes.
    const double share =
        (own != run.by_key.end() ? own->second : variant->candidates[0].estimate * uses_.at(variant->key)) /
        run.seconds;
    Wish& wish = wishes.emplace_back(wish_of(*variant));
    // Each problem has two, and they share these. A large model can wait for more.
    const auto further = static_cast<double>(std::max<size_t>(4 * most, 2 * run.by_key.size()));
    wish.count = std::min(most, 2 + static_cast<size_t>(std::min(1.0, share) * further));
    // The example's sizes get all that a static model would.
    const bool is_exact = ranges.size() == 1 || variant->is_exact;
    wish.tolerance = is_exact ? 0 : std::min(kMostLoss, std::max(kOwnLoss, kRunLoss / share));
    if (is_exact)
      wish.losses.resize(std::min(wish.count, wish.losses.size())), shared.insert(wish.losses[0].second);
  }
  const auto list = [&](size_t longest) {
    for (size_t i = 0; i < ranges.size(); ++i) {
      std::vector<std::string>& names = names_[ranges[i]->key];
      const bool is_exact = wishes[i].tolerance == 0;
      for (const auto& [loss, name] : wishes[i].losses) {
        if (names.size() < std::min(wishes[i].count, is_exact ? most : longest) &&
            (is_exact || shared.contains(name)) && !contains(names, name))
          names.push_back(name);
      }
    }
  };
  // Without a GPU only the first cover is compiled, so the untimed choices come from it.
  cover(wishes, 1, shared);
  list(1);
  for (const Wish& wish : wishes) {
    for (const auto& [loss, name] : wish.losses) {
      if (wish.tolerance == 0) shared.insert(name);
    }
  }
  for (const size_t depth : {2, 3}) cover(wishes, depth, shared);
  list(most / 2);
}

std::vector<const Candidate*> Shortlists::of(const Variant& variant) const {
  const auto found = names_.find(variant.key);
  if (found == names_.end()) return {&variant.candidates.at(0)};
  return transformed(found->second, [&](const std::string& name) { return &named(variant, name); });
}

}  // namespace ingot::tune
