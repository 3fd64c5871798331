#include "codegen/schedule/group.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "codegen/families/group/grouped.h"

namespace ingot::codegen {
namespace {

// Rough figures for an H100. They only have to tell a clear gain from a doubtful one.
constexpr double kLaunchSeconds = 1e-6;
constexpr double kRoundTripSeconds = 0.7e-6;   // the least that a block takes: it loads, then stores
constexpr double kSpareBlockSeconds = 0.4e-6;  // for which one that leaves at once holds its place
constexpr double kLongestPart = 20e-6;         // beyond it, a launch costs less than the estimates err
constexpr double kLeastSaving = 0.3e-6, kLeastSpeedup = 1.15;

constexpr size_t kMostParts = 64, kMostGroupCandidates = 4;  // NVRTC's time grows with both
// A Hopper matmul with more trades registers between its warps, which needs the kernel to itself.
constexpr int kMostPartThreads = 288;
constexpr std::array kTradeoffs{"quick", "even", "lean"};

Demand demand_of(const Machine& machine, const Variant& variant, const Resources& resources,
                 double estimate) {
  const Family& family = variant.problem->family;
  const int64_t blocks = std::max<int64_t>(resources.blocks.evaluate(variant.sample), 1);
  const double waves = static_cast<double>(blocks) / machine.multiprocessors();
  Demand demand{.machine = &machine,
                .longest = estimate,
                .parts = 1,
                .blocks = blocks,
                .most_blocks = blocks,
                .threads = resources.threads,
                .registers = family.registers,
                .shared_bytes = resources.shared_bytes};
  if (family.is_tuned) {
    const double own = std::max(estimate - kLaunchSeconds, 0.0), waits = std::min(own, kRoundTripSeconds);
    demand.waiting = std::min(waves, 1.0) * (waits + kRoundTripSeconds);
    demand.working = std::min(waves, 1.0) * (own - waits);
  } else {
    demand.waiting = waves * kRoundTripSeconds;
    demand.longest = kLaunchSeconds + std::max(kRoundTripSeconds, demand.load());
  }
  return demand;
}

// "group: 16 x matmul + add | 1 x matmul"
std::string summary_of(const std::vector<const Part*>& parts) {
  std::map<std::string, int> counts;
  for (const Part* part : parts) ++counts[part->step->summary.substr(0, part->step->summary.find(','))];
  std::vector<std::string> kinds;
  kinds.reserve(counts.size());
  for (const auto& [kind, count] : counts) kinds.push_back(formatted("{} x {}", count, kind));
  return "group: " + join(kinds, " | ");
}

}  // namespace

Demand Demand::operator+(const Demand& other) const {
  return {machine,
          std::max(longest, other.longest),
          waiting + other.waiting,
          working + other.working,
          parts + other.parts,
          blocks + other.blocks,
          std::max(most_blocks, other.most_blocks),
          std::max(threads, other.threads),
          std::max(registers, other.registers),
          std::max(shared_bytes, other.shared_bytes)};
}

int Demand::resident() const {
  const Card& card = machine->target->measured_card;
  return std::clamp(std::min(card.registers / (threads * registers),
                             card.shared_bytes / (shared_bytes + kReservedSharedBytes)),
                    1, 32);
}

double Demand::load() const { return waiting / resident() + working; }

double Demand::seconds() const {
  // The last wave is half empty on average.
  const double tail = blocks > machine->multiprocessors()
                          ? 0.5 * machine->multiprocessors() / static_cast<double>(blocks)
                          : 0;
  const double spare_waves = static_cast<double>(parts * most_blocks - blocks) / machine->multiprocessors();
  // However small they are, blocks start only so fast.
  return std::max(longest, kLaunchSeconds + load() * (1 + tail)) +
         spare_waves * kSpareBlockSeconds / std::min(resident(), 4);
}

Part::Part(const Machine& on, const Step& of, const Variant& in)
    : machine(&on),
      step(&of),
      variant(&in),
      alone(in.candidates[0].estimate),
      parameter_bytes(parameter_bytes_of(*in.problem)) {
  for (const Candidate& candidate : in.candidates) {
    if (candidate.estimate > std::min(kLongestPart, 3 * alone)) break;
    const Resources resources = in.problem->resources(candidate);
    if (resources.cluster > 1 || resources.threads > kMostPartThreads || resources.threads % 32 != 0)
      continue;
    const Choice choice{&candidate, demand_of(on, in, resources, candidate.estimate)};
    if (!in.problem->family.is_tuned) {
      alone = choice.demand.longest;
      if (alone <= kLongestPart) choices.emplace(GroupConfig{}, choice);
      return;
    }
    for (int tradeoff = 0; tradeoff < std::ssize(kTradeoffs); ++tradeoff) {
      const auto cost = [weight = tradeoff / 2.0](const Demand& demand) {
        return std::pow(demand.longest, 1 - weight) * std::pow(demand.load(), weight);
      };
      const GroupConfig config{resources.threads, resources.resident, tradeoff};
      Choice& best = choices.try_emplace(config, choice).first->second;
      if (cost(choice.demand) < cost(best.demand)) best = choice;
    }
  }
}

Group::Group(const Part* part)
    : parts_{part}, seconds_(part->alone), apart_(part->alone), parameter_bytes_(part->parameter_bytes) {
  for (const auto& [config, choice] : part->choices) demands_[config] = choice.demand;
}

// Every block pays for the largest block of the launch. So parts with blocks of another size first form
// groups of their own, and those join as a whole or not at all.
Group::Group(const std::vector<const Part*>& offered) : Group(offered[0]) {
  const auto block_of = [](const Part* part) {
    const auto untuned = part->choices.find(GroupConfig{});
    if (untuned == part->choices.end()) return std::pair(0, 0);
    return std::pair(untuned->second.demand.threads, untuned->second.demand.registers);
  };
  std::map<std::pair<int, int>, Group> others;
  for (const Part* part : std::span(offered).subspan(1)) {
    const Group single(part);
    if (block_of(part) == block_of(offered[0])) {
      add_if_faster(single);
    } else if (const auto [other, is_new] = others.try_emplace(block_of(part), single); !is_new) {
      other->second.add_if_faster(single);
    }
  }
  for (const auto& other : others) add_if_faster(other.second);
}

bool Group::has(const Part* part) const { return contains(parts_, part); }

void Group::add_if_faster(const Group& other) {
  if (parts_.size() + other.parts_.size() > kMostParts ||
      parameter_bytes_ + other.parameter_bytes_ > parts_[0]->machine->target->parameter_bytes)
    return;
  std::map<GroupConfig, Demand> demands;
  double seconds = INFINITY;
  for (const auto& [config, demand] : demands_) {
    const auto theirs = other.demands_.find(config);
    if (theirs == other.demands_.end()) continue;
    demands[config] = demand + theirs->second;
    seconds = std::min(seconds, demands[config].seconds());
  }
  if (seconds + kLeastSaving > seconds_ + other.seconds_ || seconds * kLeastSpeedup > apart_ + other.apart_)
    return;
  parts_.insert(parts_.end(), other.parts_.begin(), other.parts_.end());
  demands_ = std::move(demands);
  seconds_ = seconds;
  apart_ += other.apart_;
  parameter_bytes_ += other.parameter_bytes_;
}

Step Group::step() const {
  const Step& first = *parts_[0]->step;
  if (parts_.size() == 1)
    return {{*parts_[0]->variant}, first.result, first.layers, first.summary, first.node};

  // The slowest parts get the first blocks.
  std::vector<const Part*> parts = parts_;
  std::ranges::stable_sort(parts, [](const Part* a, const Part* b) { return a->alone > b->alone; });
  Variant variant{.when = parts_[0]->variant->when, .sample = parts_[0]->variant->sample, .key = "group"};
  Grouped::Parts problems;
  for (const Part* part : parts) {
    problems.push_back(part->variant->problem);
    variant.key += " | " + part->variant->key;
    variant.contents.insert(variant.contents.end(), part->variant->contents.begin(),
                            part->variant->contents.end());
  }
  variant.problem = std::make_shared<Grouped>(std::move(problems));

  std::set<std::tuple<int, int64_t, int>> offered;
  for (const auto& [config, demand] : demands_) {
    // Configs often come to the same tiles.
    if (!offered.emplace(demand.threads, demand.blocks, demand.shared_bytes).second) continue;
    std::vector<Candidate> chosen;
    chosen.reserve(parts.size());
    for (const Part* part : parts) chosen.push_back(*part->choices.at(config).candidate);
    const auto [threads, resident, tradeoff] = config;
    variant.candidates.push_back({formatted("group_{}x{}_{}", threads, resident, kTradeoffs.at(tradeoff)),
                                  demand.seconds(), std::move(chosen)});
  }
  variant.sort_candidates();
  variant.candidates.resize(std::min(variant.candidates.size(), kMostGroupCandidates));

  std::vector<std::string> layers;
  for (const Part* part : parts_) ir::add_layers(layers, part->step->layers);
  return {{std::move(variant)}, first.result, std::move(layers), summary_of(parts_)};
}

}  // namespace ingot::codegen
