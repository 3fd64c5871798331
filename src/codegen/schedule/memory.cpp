// Buffers that are never live together share memory.
#include <algorithm>
#include <limits>

#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kAlignment = 256;

struct Lifetime {
  int buffer = 0;
  int64_t bytes = 0;
  int64_t first = std::numeric_limits<int64_t>::max(), last = -1;  // inclusive
  int64_t offset = 0;

  bool is_used() const { return last >= 0; }
  void include(int64_t time) { first = std::min(first, time), last = std::max(last, time); }
};

constexpr int64_t kStart = 0, kEnd = std::numeric_limits<int>::max();

// In the prepare plan or the run. Each variant has a time of its own, since only one of a step's runs.
std::vector<Lifetime> lifetimes_in(const Program& program, bool prepares) {
  std::vector<Lifetime> lifetimes;
  for (const Buffer& buffer : program.buffers)
    lifetimes.push_back({static_cast<int>(lifetimes.size()), round_up(buffer.bytes, kAlignment).constant()});
  int64_t time = kStart;
  for (const Step& step : program.steps) {
    if (step.prepares() != prepares) continue;
    for (const Variant& variant : step.variants) {
      ++time;
      for (const Access& access : variant.problem->footprint.accesses)
        lifetimes[access.view.buffer].include(time);
    }
  }
  return lifetimes;
}

// Puts each in turn at the lowest offset that is free for all its life. Returns the size of the block.
int64_t first_fit(std::vector<Lifetime>& lifetimes) {
  int64_t total = 0;
  for (auto next = lifetimes.begin(); next != lifetimes.end(); ++next) {
    std::vector<std::pair<int64_t, int64_t>> taken;
    for (auto other = lifetimes.begin(); other != next; ++other) {
      if (other->first <= next->last && next->first <= other->last)
        taken.emplace_back(other->offset, other->offset + other->bytes);
    }
    std::sort(taken.begin(), taken.end());
    next->offset = 0;
    for (const auto& [begin, end] : taken) {
      if (next->offset + next->bytes <= begin) break;
      next->offset = std::max(next->offset, end);
    }
    total = std::max(total, next->offset + next->bytes);
  }
  return total;
}

int64_t peak_of(const std::vector<Lifetime>& lifetimes) {
  std::map<int64_t, int64_t> changes;
  for (const Lifetime& lifetime : lifetimes)
    changes[lifetime.first] += lifetime.bytes, changes[lifetime.last + 1] -= lifetime.bytes;
  int64_t live = 0, peak = 0;
  for (const auto& change : changes) peak = std::max(peak, live += change.second);
  return peak;
}

// Starts with the largest first. While that exceeds the peak, the buffer on top moves to the front and all
// try again.
int64_t pack(std::vector<Lifetime> lifetimes, plan::Storage storage, plan::Plan& plan) {
  constexpr int kMostAttempts = 32;
  std::ranges::stable_sort(lifetimes, [](const Lifetime& a, const Lifetime& b) { return a.bytes > b.bytes; });
  const int64_t peak = peak_of(lifetimes);
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int attempt = 0; attempt < kMostAttempts && best > peak; ++attempt) {
    const int64_t total = first_fit(lifetimes);
    if (total < best) {
      best = total;
      for (const Lifetime& lifetime : lifetimes)
        plan.buffers[lifetime.buffer] = {storage, lifetime.offset, lifetime.bytes};
    }
    std::stable_partition(lifetimes.begin(), lifetimes.end(),
                          [&](const Lifetime& one) { return one.offset + one.bytes == total; });
  }
  return best;
}

}  // namespace

void plan_memory(const Program& program, plan::Plan& plan) {
  const std::vector<Buffer>& buffers = program.buffers;
  std::vector<Lifetime> running = lifetimes_in(program, false);
  const std::vector<Lifetime> preparing = lifetimes_in(program, true);
  for (const int input : program.inputs) running[input].include(kStart);
  for (const int output : program.outputs) running[output].include(kEnd);
  for (const State& state : program.states) {
    running[state.place.buffer].include(kStart);
    if (state.first >= 0) running[state.first].include(kStart);
  }

  plan.buffers.assign(buffers.size(), {});  // a place that was asked for and not taken stays empty
  std::vector<Lifetime> arena, scratch;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (!running[i].is_used()) {
      if (preparing[i].is_used()) scratch.push_back(preparing[i]);
    } else if (buffers[i].is_state) {
      plan.buffers[i] = {plan::Storage::State, plan.state_bytes, running[i].bytes};
      plan.state_bytes += running[i].bytes;
    } else if (buffers[i].is_parameter) {
      plan.buffers[i] = {plan::Storage::Caller, 0, running[i].bytes};
    } else if (buffers[i].is_weight) {
      plan.buffers[i] = {plan::Storage::Persistent, plan.persistent_bytes, running[i].bytes};
      plan.persistent_bytes += running[i].bytes;
    } else {
      arena.push_back(running[i]);
    }
  }

  plan.peak_live_bytes = peak_of(arena);
  plan.arena_bytes = pack(arena, plan::Storage::Arena, plan);
  plan.scratch_bytes = pack(scratch, plan::Storage::Scratch, plan);
}

void plan_scratch(plan::Plan& plan) {
  std::vector<Lifetime> lifetimes;
  for (const plan::Buffer& buffer : plan.buffers)
    lifetimes.push_back({static_cast<int>(lifetimes.size()), buffer.bytes});
  for (int64_t time = 0; time < std::ssize(plan.prepare); ++time) {
    for (const auto* buffers : {&plan.prepare[time].reads, &plan.prepare[time].writes}) {
      for (const int buffer : *buffers) lifetimes[buffer].include(time);
    }
  }
  std::erase_if(lifetimes, [&](const Lifetime& each) {
    return !each.is_used() || plan.buffers[each.buffer].storage != plan::Storage::Scratch;
  });
  plan.scratch_bytes = pack(lifetimes, plan::Storage::Scratch, plan);
}

}  // namespace ingot::codegen
