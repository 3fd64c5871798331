#include "tune/tune.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/format.h"
#include "base/interrupt.h"
#include "codegen/render/headers.h"
#include "codegen/steps/ranges.h"
#include "tune/binaries.h"
#include "tune/cache.h"
#include "tune/shortlist.h"
#include "tune/timers.h"

namespace ingot::tune {

using codegen::Candidate;
using codegen::holds_at;
using codegen::Rendered;
using codegen::Step;
using codegen::Variant;

namespace {

constexpr double kLongestTimed = 0.02;  // seconds; a timing runs each candidate dozens of times
constexpr double kShortRun = 1e-3;      // seconds; in a longer one a kernel's neighbours hardly matter
constexpr double kFinalistMargin = 1.4;

struct Comparison {
  const Step* step;
  const Variant* variant;
  std::vector<const Candidate*> candidates;
  std::string cache_key;
  std::vector<Rendered> kernels;
};

// A record has the key on its first line, then a line "name microseconds" for each candidate, the best
// first. Those that spill registers come last: in a model their local memory competes for a cache that is
// busier.
std::string record_of(const Comparison& comparison, const std::vector<double>& seconds) {
  std::multimap<std::pair<bool, double>, std::string> ranking;
  for (size_t i = 0; i < seconds.size(); ++i) {
    ranking.emplace(std::pair(comparison.kernels[i].kernel.spilled_bytes > 0, seconds[i]),
                    comparison.candidates[i]->name);
  }
  std::string record = comparison.variant->key + "\n";
  for (const auto& [rank, name] : ranking) record += formatted("{} {:.2f}\n", name, rank.second * 1e6);
  return record;
}

// By key: the names of the candidates that did well, the best first.
using Rankings = std::map<std::string, std::vector<std::string>>;

std::vector<std::string> finalists_in(const std::string& record) {
  std::istringstream lines(record.substr(record.find('\n') + 1));
  std::vector<std::string> names;
  std::string name;
  double best = 0;
  for (double time = 0; lines >> name >> time;) {
    if (names.empty()) best = time;
    if (time >= best && time <= kFinalistMargin * best) names.push_back(name);
  }
  return names;
}

std::string machine_key(const codegen::Program& program, const Options& options) {
  return formatted("{} {}\n{}\n", options.timer->description.name, program.machine.target->name,
                   codegen::kernel_headers_checksum());
}

// Those that have no rival, each once. The processor is free for them while the GPU times others.
std::vector<plan::Kernel> certain_kernels(const codegen::Program& program, const Shortlists& shortlists) {
  std::vector<plan::Kernel> kernels;
  std::set<std::string> sources;
  for (const bool prepares : {false, true}) {
    for (const Step& step : program.steps) {
      for (const Variant& variant : step.variants) {
        if (step.prepares() != prepares || shortlists.of(variant).size() > 1) continue;
        plan::Kernel kernel = codegen::render(step, variant, shortlists.untimed_choice(variant), {}).kernel;
        if (sources.insert(kernel.source).second) kernels.push_back(std::move(kernel));
      }
    }
  }
  kernels.push_back(codegen::render_strided_copy());
  return kernels;
}

// Ranks the candidates of each key that has a choice.
void time_candidates(const codegen::Program& program, const Shortlists& shortlists, const Options& options,
                     Rankings& rankings) {
  std::vector<Comparison> comparisons;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      if (step.prepares() || variant.candidates.size() < 2 || !holds_at(variant.when, variant.sample) ||
          variant.candidates[0].estimate > kLongestTimed || !rankings.try_emplace(variant.key).second) {
        continue;
      }
      check_interrupt();
      Comparison comparison{&step, &variant, shortlists.of(variant),
                            machine_key(program, options) + variant.key};
      if (comparison.candidates.size() == 1) continue;
      for (const Candidate* candidate : comparison.candidates) comparison.cache_key += "\n" + candidate->name;
      if (const std::optional<std::string> record = cache_get("choices", comparison.cache_key)) {
        rankings[variant.key] = finalists_in(*record);
        continue;
      }
      for (const Candidate* candidate : comparison.candidates)
        comparison.kernels.push_back(codegen::render(step, variant, *candidate, {}));
      comparisons.push_back(std::move(comparison));
    }
  }
  if (comparisons.empty()) return;

  std::vector<plan::Kernel*> kernels;
  for (Comparison& comparison : comparisons) {
    for (Rendered& each : comparison.kernels) kernels.push_back(&each.kernel);
  }
  compile_all(kernels, *program.machine.target, "compiling candidates", options);
  int done = 0;
  if (options.progress) options.progress("timing candidates", done, static_cast<int>(comparisons.size()));
  const std::jthread meanwhile =
      compile_meanwhile(certain_kernels(program, shortlists), *program.machine.target);
  KernelTimer timer(*options.timer, program);
  for (const Comparison& comparison : comparisons) {
    const std::string record =
        record_of(comparison, timer.run(*comparison.step, *comparison.variant, comparison.kernels));
    cache_put("choices", comparison.cache_key, record);
    rankings[comparison.variant->key] = finalists_in(record);
    if (options.progress) options.progress("timing candidates", ++done, static_cast<int>(comparisons.size()));
  }
}

// Leaves each key of a short run with the one finalist that does best in it.
void time_in_run(const codegen::Program& program, const std::vector<Guard>& guards, Shortlists& shortlists,
                 const Options& options, Rankings& rankings) {
  std::string key = machine_key(program, options);
  std::vector<const Variant*> open;
  std::map<std::string, bool> is_tried;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      if (step.prepares() || rankings[variant.key].empty()) continue;
      key += variant.key + "\n";
      if (is_tried.contains(variant.key) || !holds_at(variant.when, variant.sample)) continue;
      const auto holds = [&](const Guard& guard) { return holds_at(guard.condition, variant.sample); };
      is_tried[variant.key] = rankings[variant.key].size() > 1 && std::ranges::all_of(guards, holds) &&
                              shortlists.seconds_of_run(variant.sample) < kShortRun;
      if (is_tried[variant.key]) open.push_back(&variant);
    }
  }
  if (open.empty()) return;
  if (const std::optional<std::string> record = cache_get("runs", key)) {
    std::istringstream names(*record);
    for (const Variant* variant : open) names >> rankings[variant->key][0];
    return;
  }

  std::vector<Finalists> run;
  for (const Step& step : program.steps) {
    if (step.prepares()) continue;
    for (const Variant& variant : step.variants) {
      std::vector<std::string> names = rankings[variant.key];
      const std::string& untimed = shortlists.untimed_choice(variant).name;
      if (names.empty()) names = {untimed};
      if (!is_tried[variant.key]) names.resize(1);
      run.push_back({&variant, (std::ranges::find(names, untimed) - names.begin()) % names.size()});
      for (const std::string& name : names)
        run.back().kernels.push_back(codegen::render(step, variant, named(variant, name), variant.hints));
    }
  }
  std::vector<plan::Kernel*> kernels;
  for (Finalists& finalists : run) {
    for (Rendered& each : finalists.kernels) kernels.push_back(&each.kernel);
  }
  compile_all(kernels, *program.machine.target, "compiling candidates", options);
  if (options.progress) options.progress("timing candidates", 0, 1);
  const std::map<std::string, size_t> best = choose_in_run(*options.timer, program, run, open);
  std::string record;
  for (const Variant* variant : open) {
    std::vector<std::string>& names = rankings[variant->key];
    std::swap(names[0], names[best.at(variant->key)]);
    record += names[0] + "\n";
  }
  cache_put("runs", key, record);
}

const Candidate& choose(const Variant& variant, const Shortlists& shortlists, const Rankings& rankings,
                        const Options& options) {
  if (options.choose && variant.candidates.size() > 1) {
    const auto names = transformed(variant.candidates, [](const Candidate& each) { return each.name; });
    return variant.candidates.at(options.choose(names));
  }
  const auto found = rankings.find(variant.key);
  const bool is_timed = found != rankings.end() && !found->second.empty();
  return is_timed ? named(variant, found->second[0]) : shortlists.untimed_choice(variant);
}

}  // namespace

void choose_candidates(codegen::Program& program, const std::vector<Guard>& guards, const Options& options) {
  Shortlists shortlists(program, options.shortlist);
  Rankings rankings;
  try {
    if (options.timer != nullptr && options.shortlist > 0 && !options.choose) {
      time_candidates(program, shortlists, options, rankings);
      time_in_run(program, guards, shortlists, options, rankings);
    }
  } catch (const gpu::OutOfMemory&) {  // tuning is optional: the table and the cost model decide the rest
  }

  for (Step& step : program.steps) {
    for (Variant& variant : step.variants)
      variant.chosen = &choose(variant, shortlists, rankings, options) - variant.candidates.data();
  }
}

}  // namespace ingot::tune
