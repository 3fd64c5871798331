#include "tune/tune.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <set>
#include <sstream>
#include <thread>

#include "base/format.h"
#include "base/parallel.h"
#include "codegen/headers.h"
#include "tune/amd_compiler.h"
#include "tune/cache.h"
#include "tune/nvrtc.h"
#include "tune/race.h"
#include "tune/rehearsal.h"
#include "tune/table.h"

namespace ingot::tune {

using codegen::Candidate;
using codegen::Rendered;
using codegen::Step;
using codegen::Variant;

namespace {

constexpr double kLongestTimed = 0.02;  // seconds; a race runs each entrant dozens of times
constexpr double kFinalistMargin = 1.4;

// Gives each kernel its binary. Equal sources are compiled once.
void compile_all(const std::vector<plan::Kernel*>& kernels, const codegen::Machine& machine,
                 const std::string& stage, const Options& options) {
  std::map<std::string, std::vector<plan::Kernel*>> by_source;
  for (plan::Kernel* kernel : kernels) by_source[kernel->source].push_back(kernel);
  std::vector<std::vector<plan::Kernel*>*> jobs;
  jobs.reserve(by_source.size());
  for (auto& entry : by_source) jobs.push_back(&entry.second);

  const auto caller = std::this_thread::get_id();
  const int total = static_cast<int>(jobs.size());
  std::atomic<int> done = 0;
  parallel_for(total, [&](int64_t i) {
    plan::Kernel& first = *jobs[i]->front();
    if (machine.cdna) {
      compile_for_amd(first, machine.target);
    } else {
      compile_kernel(first, machine.is_hopper);
    }
    for (plan::Kernel* kernel : *jobs[i]) {
      if (kernel != &first) *kernel = first;
    }
    const int count = ++done;
    if (options.progress && std::this_thread::get_id() == caller) options.progress(stage, count, total);
  });
  if (options.progress && total > 0) options.progress(stage, total, total);
}

struct Contest {
  const Step* step;
  const Variant* variant;
  std::string key;
  std::vector<Rendered> entrants;
};

// A record has the problem on its first line, then a line "name microseconds" for each entrant, the best
// first. Those that spill registers come last: in a model their local memory competes for a cache that is
// busier.
std::string record_of(const Contest& contest, const std::vector<double>& seconds) {
  std::multimap<std::pair<bool, double>, std::string> ranking;
  for (size_t i = 0; i < seconds.size(); ++i) {
    ranking.emplace(std::pair(contest.entrants[i].kernel.spilled_bytes > 0, seconds[i]),
                    contest.variant->candidates[i].name);
  }
  std::string record = contest.variant->problem + "\n";
  for (const auto& [rank, name] : ranking) record += formatted("{} {:.2f}\n", name, rank.second * 1e6);
  return record;
}

// By problem: the names of the candidates that did well, the best first.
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

const Candidate& named(const Variant& variant, const std::string& name) {
  const auto found = std::find_if(variant.candidates.begin(), variant.candidates.end(),
                                  [&](const Candidate& each) { return each.name == name; });
  return found != variant.candidates.end() ? *found : variant.candidates.at(0);
}

std::string machine_key(const codegen::Program& program, const Options& options) {
  return formatted("{} {}\n{}\n", options.timer->name(), program.machine.is_hopper,
                   codegen::kernel_headers_checksum());
}

// The cost models err, but not by half. Among many problems each gets fewer, which costs under 1% on average.
size_t shortlist_of(const Variant& variant, size_t most, size_t problems) {
  if (problems > 16) most = (most * 5 + 7) / 8;
  const std::vector<Candidate>& all = variant.candidates;
  size_t count = 1;
  while (count < std::min(most, all.size()) && all[count].estimate < 1.5 * all[0].estimate) ++count;
  return count;
}

// Ranks the candidates of each problem that has a choice.
void time_candidates(const codegen::Program& program, const Options& options, Rankings& rankings) {
  std::set<std::string> problems;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) problems.insert(variant.problem);
  }
  std::vector<Contest> contests;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      if (step.result.is_weight || variant.candidates.size() < 2 || !variant.when.holds(variant.sample) ||
          variant.candidates[0].estimate > kLongestTimed || !rankings.try_emplace(variant.problem).second) {
        continue;
      }
      const size_t count = shortlist_of(variant, options.shortlist, problems.size());
      Contest contest{&step, &variant, machine_key(program, options) + variant.problem};
      for (size_t i = 0; i < count; ++i) contest.key += "\n" + variant.candidates[i].name;
      if (const std::optional<std::string> record = cache_get("choices", contest.key)) {
        rankings[variant.problem] = finalists_in(*record);
        continue;
      }
      for (size_t i = 0; i < count; ++i) contest.entrants.push_back(variant.candidates[i].render());
      contests.push_back(std::move(contest));
    }
  }
  if (contests.empty()) return;

  std::vector<plan::Kernel*> kernels;
  for (Contest& contest : contests) {
    for (Rendered& entrant : contest.entrants) kernels.push_back(&entrant.kernel);
  }
  compile_all(kernels, program.machine, "compiling candidates", options);
  int done = 0;
  if (options.progress) options.progress("timing candidates", done, static_cast<int>(contests.size()));
  Race race(*options.timer, program);
  for (const Contest& contest : contests) {
    const std::string record =
        record_of(contest, race.run(*contest.step, *contest.variant, contest.entrants));
    cache_put("choices", contest.key, record);
    rankings[contest.variant->problem] = finalists_in(record);
    if (options.progress) options.progress("timing candidates", ++done, static_cast<int>(contests.size()));
  }
}

// Leaves each problem of a short run with the one finalist that does best in it.
void try_in_place(const codegen::Program& program, const std::vector<Guard>& guards, const Options& options,
                  Rankings& rankings) {
  std::string key = machine_key(program, options);
  std::vector<const Variant*> problems;
  std::map<std::string, bool> is_tried;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      if (step.result.is_weight || rankings[variant.problem].empty()) continue;
      key += variant.problem + "\n";
      if (is_tried.contains(variant.problem) || !variant.when.holds(variant.sample)) continue;
      const auto holds = [&](const Guard& guard) { return guard.condition.holds(variant.sample); };
      is_tried[variant.problem] = rankings[variant.problem].size() > 1 &&
                                  std::all_of(guards.begin(), guards.end(), holds) &&
                                  is_short_run(program, variant.sample);
      if (is_tried[variant.problem]) problems.push_back(&variant);
    }
  }
  if (problems.empty()) return;
  if (const std::optional<std::string> record = cache_get("rehearsals", key)) {
    std::istringstream names(*record);
    for (const Variant* variant : problems) names >> rankings[variant->problem][0];
    return;
  }

  std::vector<Role> roles;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      if (step.result.is_weight || variant.when.never()) continue;
      std::vector<std::string> names = rankings[variant.problem];
      if (!is_tried[variant.problem]) names.resize(1);
      roles.push_back({&step, &variant});
      for (const std::string& name : names) roles.back().players.push_back(named(variant, name).render());
    }
  }
  std::vector<plan::Kernel*> kernels;
  std::vector<std::vector<Rendered*>> run;
  for (size_t i = 0; i < roles.size(); ++i) {
    if (i == 0 || roles[i].step != roles[i - 1].step) run.emplace_back();
    for (Rendered& player : roles[i].players)
      kernels.push_back(&player.kernel), run.back().push_back(&player);
  }
  codegen::link_prefetches(run);
  compile_all(kernels, program.machine, "compiling candidates", options);
  if (options.progress) options.progress("timing candidates", 0, 1);
  const std::map<std::string, size_t> cast = rehearse(*options.timer, program, roles, problems);
  std::string record;
  for (const Variant* variant : problems) {
    std::vector<std::string>& names = rankings[variant->problem];
    std::swap(names[0], names[cast.at(variant->problem)]);
    record += names[0] + "\n";
  }
  cache_put("rehearsals", key, record);
}

const Candidate& choose(const Variant& variant, const Rankings& rankings, const Options& options) {
  if (options.choose && variant.candidates.size() > 1) {
    std::vector<std::string> names;
    for (const Candidate& candidate : variant.candidates) names.push_back(candidate.name);
    return variant.candidates.at(options.choose(names));
  }
  const auto found = rankings.find(variant.problem);
  const bool is_timed = found != rankings.end() && !found->second.empty();
  return named(variant, is_timed ? found->second[0] : tabled_choice(variant.problem));
}

}  // namespace

void choose_kernels(const codegen::Program& program, const Options& options, plan::Plan& plan) {
  Rankings rankings;
  try {
    if (options.timer != nullptr && options.shortlist > 0 && !options.choose) {
      time_candidates(program, options, rankings);
      try_in_place(program, plan.guards, options, rankings);
    }
  } catch (const gpu::OutOfMemory&) {  // tuning is optional: the table and the cost model decide the rest
  }

  std::map<std::string, int> by_source;
  const auto index_of = [&](const plan::Kernel& kernel) {
    const auto [entry, is_new] = by_source.try_emplace(kernel.source, plan.kernels.size());
    if (is_new) plan.kernels.push_back(kernel);
    return entry->second;
  };
  std::deque<Rendered> kernels_chosen;
  std::vector<std::vector<Rendered*>> run;
  for (const Step& step : program.steps) {
    run.emplace_back();
    for (const Variant& variant : step.variants) {
      if (variant.when.never()) continue;
      kernels_chosen.push_back(choose(variant, rankings, options).render());
      if (!step.result.is_weight) run.back().push_back(&kernels_chosen.back());
    }
  }
  codegen::link_prefetches(run);
  for (const Step& step : program.steps) {
    const bool prepares = step.result.is_weight;
    std::vector<plan::Launch>& launches = prepares ? plan.prepare : plan.run;
    for (const Variant& variant : step.variants) {
      if (variant.when.never()) continue;
      Rendered chosen = std::move(kernels_chosen.front());
      kernels_chosen.pop_front();
      plan::Launch& launch = chosen.launch;
      launch.kernel = index_of(chosen.kernel);
      launch.when = variant.when;
      launch.layers = step.layers;
      launch.summary = step.summary;
      // A chain: it also orders every reuse of the arena.
      if (!launches.empty())
        launch.after = {{static_cast<int>(launches.size()) - 1, program.machine.is_hopper && !prepares}};
      launches.push_back(std::move(launch));
    }
  }
  plan.strided_copy = index_of(codegen::render_strided_copy().kernel);
  plan.headers = codegen::kernel_headers();

  std::vector<plan::Kernel*> kernels;
  for (plan::Kernel& kernel : plan.kernels) kernels.push_back(&kernel);
  compile_all(kernels, program.machine, "compiling kernels", options);
}

}  // namespace ingot::tune
