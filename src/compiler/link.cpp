#include "compiler/link.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/format.h"
#include "base/overloaded.h"
#include "codegen/schedule/schedule.h"

namespace ingot::compiler {
namespace {

using plan::Storage;

void renumber(plan::Launch& launch, const std::function<int(int)>& number) {
  for (plan::Argument& argument : launch.arguments) {
    std::visit(
        Overloaded{[&](plan::Pointer& pointer) { pointer.buffer = number(pointer.buffer); },
                   [&](plan::TensorMap& map) { map.base.buffer = number(map.base.buffer); }, [](auto&) {}},
        argument);
  }
  for (std::vector<int>* buffers : {&launch.reads, &launch.writes}) *buffers = transformed(*buffers, number);
}

// Numbers the contents of weights' buffers. Two have the same number if the same launches make them of the
// same weights.
class Contents {
 public:
  static constexpr int kNone = -1;

  // By buffer.
  std::vector<int> of(const plan::Plan& plan) {
    std::vector<int> contents(plan.buffers.size(), kNone);
    for (int i = 0; i < std::ssize(plan.weights); ++i) {
      if (plan.weights[i].buffer >= 0) contents[plan.weights[i].buffer] = number_of({.place = i});
    }
    for (const plan::Launch& launch : plan.prepare) {
      plan::Launch abstract = launch;
      renumber(abstract, [&](int buffer) { return contents[buffer]; });
      for (int i = 0; i < std::ssize(launch.writes); ++i) {
        contents[launch.writes[i]] = number_of({i, plan.buffers[launch.writes[i]].bytes, abstract.grid,
                                                abstract.arguments, plan.kernels[launch.kernel].source});
      }
    }
    return contents;
  }

 private:
  struct Making {
    int place = 0;  // among the weights, or among what the launch writes
    int64_t bytes = 0;
    std::array<Size, 3> grid;
    std::vector<plan::Argument> arguments;
    std::string_view source;
    bool operator==(const Making&) const = default;
  };

  int number_of(Making making) {
    making.source = *sources_.emplace(making.source).first;
    const auto number = std::ranges::find(makings_, making) - makings_.begin();
    if (number == std::ssize(makings_)) makings_.push_back(std::move(making));
    return static_cast<int>(number);
  }

  std::set<std::string> sources_;
  std::vector<Making> makings_;
};

class Linker {
 public:
  explicit Linker(plan::Plan& head) : head_(head) {
    const std::vector<int> contents = contents_.of(head);
    for (int i = 0; i < std::ssize(contents); ++i) buffers_.emplace(contents[i], i);
  }

  void add(plan::Plan& plan) {
    const std::vector<int> contents = contents_.of(plan);
    const auto known = static_cast<int>(head_.buffers.size());
    const auto in_head = [&](int buffer) { return buffers_.at(contents[buffer]); };
    for (int i = 0; i < std::ssize(contents); ++i) {
      plan::Buffer& own = plan.buffers[i];
      if (contents[i] == Contents::kNone) continue;
      if (buffers_.emplace(contents[i], head_.buffers.size()).second)
        head_.buffers.push_back({Storage::Scratch, 0, own.bytes});
      plan::Buffer& shared = head_.buffers[in_head(i)];
      if (own.storage == Storage::Persistent && shared.storage == Storage::Scratch) {
        shared = {Storage::Persistent, head_.persistent_bytes, shared.bytes};
        head_.persistent_bytes += shared.bytes;
      }
      own = own.storage == Storage::Persistent ? shared : plan::Buffer{};
    }
    for (size_t i = 0; i < plan.weights.size(); ++i) {
      if (plan.weights[i].buffer >= 0) head_.weights[i].buffer = in_head(plan.weights[i].buffer);
    }
    for (plan::Launch& launch : plan.prepare) {
      renumber(launch, in_head);
      if (std::ranges::max(launch.writes) < known) continue;
      launch.kernel = kernel_in(head_.kernels, plan.kernels[launch.kernel]), launch.after.clear();
      head_.prepare.push_back(std::move(launch));
    }
    plan.prepare.clear(), plan.weights.clear(), plan.headers.clear(), plan.scratch_bytes = 0;
    drop_unused_kernels(plan);
  }

 private:
  static int kernel_in(std::vector<plan::Kernel>& kernels, const plan::Kernel& kernel) {
    const auto place = std::ranges::find(kernels, kernel.source, &plan::Kernel::source) - kernels.begin();
    if (place == std::ssize(kernels)) kernels.push_back(kernel);
    return static_cast<int>(place);
  }

  static void drop_unused_kernels(plan::Plan& plan) {
    std::vector<plan::Kernel> used;
    for (plan::Launch& launch : plan.run) launch.kernel = kernel_in(used, plan.kernels[launch.kernel]);
    plan.strided_copy = kernel_in(used, plan.kernels[plan.strided_copy]);
    plan.kernels = std::move(used);
  }

  plan::Plan& head_;
  Contents contents_;
  std::map<int, int> buffers_;  // of the head, by their contents
};

// Gives the size of the block.
int64_t place_states(std::vector<plan::Plan>& plans) {
  std::map<std::string, int64_t> offsets;
  int64_t end = 0;
  for (plan::Plan& plan : plans) {
    for (const plan::State& state : plan.states) {
      plan::Buffer& buffer = plan.buffers[state.buffer];
      const auto [place, is_new] = offsets.emplace(state.name, end);
      buffer.offset = place->second;
      if (is_new) end += buffer.bytes;
    }
  }
  return end;
}

bool is_same(const ir::Weight& a, const ir::Weight& b) {
  const void *first = a.value.data.get(), *second = b.value.data.get();
  return a.names == b.names && a.dtype == b.dtype && a.shape == b.shape && a.swappable == b.swappable &&
         (first == second ||
          (first != nullptr && second != nullptr && std::memcmp(first, second, a.value.bytes()) == 0));
}

}  // namespace

void share_declarations(std::vector<Entry>& entries) {
  std::vector<ir::Weight> weights;
  std::map<std::string, size_t> places;
  std::map<std::string, ir::State> states;
  for (const Entry& entry : entries) {
    for (const ir::Weight& weight : entry.graph.weights) {
      const auto [place, is_new] = places.emplace(weight.names.at(0), weights.size());
      if (is_new) weights.push_back(weight);
      if (!is_new && !is_same(weights[place->second], weight))
        fail(ErrorKind::Compile, "weight '{}' of entry '{}' differs from an earlier entry's", weight.names[0],
             entry.name);
    }
    for (const ir::State& state : entry.graph.states) {
      const ir::State& first = states.emplace(state.name(), state).first->second;
      if (first.now->dtype != state.now->dtype || first.now->shape != state.now->shape ||
          first.first != state.first) {
        fail(ErrorKind::Compile, "state '{}' is {}{} in entry '{}', but {}{} in an earlier one", state.name(),
             state.now->dtype, state.now->shape, entry.name, first.now->dtype, first.now->shape);
      }
    }
  }
  for (Entry& entry : entries) entry.graph.weights = weights;
}

void link(std::vector<plan::Plan>& plans) {
  if (plans.size() == 1) return;
  plan::Plan& head = plans[0];
  if (head.target == "cpu") {
    for (size_t i = 1; i < plans.size(); ++i) plans[i].weights.clear();
    return;
  }
  Linker linker(head);
  for (size_t i = 1; i < plans.size(); ++i) linker.add(plans[i]);
  codegen::plan_scratch(head);
  head.faults = plans.back().faults;
  const int64_t state_bytes = place_states(plans);
  const int64_t arena_bytes = std::ranges::max(transformed(plans, std::mem_fn(&plan::Plan::arena_bytes)));
  for (plan::Plan& plan : plans) {
    plan.persistent_bytes = head.persistent_bytes, plan.state_bytes = state_bytes,
    plan.arena_bytes = arena_bytes;
    if (&plan != &head) plan.faults.clear();
  }
}

}  // namespace ingot::compiler
