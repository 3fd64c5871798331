#include <algorithm>
#include <numeric>
#include <set>

#include "base/format.h"
#include "base/lists.h"
#include "base/overloaded.h"
#include "base/types.h"
#include "plan/plan.h"

namespace ingot::plan {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 48;  // of a block: sums of such sizes cannot overflow
constexpr size_t kMostSymbols = 256, kMostAxes = 64;

void require(bool holds, std::string_view subject, std::string_view complaint) {
  if (!holds) fail(ErrorKind::Internal, "the plan is invalid: '{}' {}", subject, complaint);
}

const Buffer& buffer_at(const Plan& plan, int index, std::string_view subject) {
  require(index >= 0 && index < std::ssize(plan.buffers), subject, "names a buffer that does not exist");
  return plan.buffers[index];
}

void validate_buffers(const Plan& plan) {
  const std::array blocks{plan.arena_bytes, plan.persistent_bytes, plan.scratch_bytes, kMostBytes,
                          plan.state_bytes};
  for (const int64_t bytes : blocks)
    require(bytes >= 0 && bytes <= kMostBytes, "memory", "has an impossible size");
  std::vector<std::pair<int64_t, int64_t>> weights;
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const auto& [storage, offset, bytes] = plan.buffers[i];
    const int64_t block = blocks.at(static_cast<size_t>(storage));
    require(offset >= 0 && offset <= kMostBytes && offset % 256 == 0 && bytes >= 0 &&
                (bytes == 0 || bytes <= block - offset),
            formatted("buffer {}", i), "is misaligned or outside its block");
    // A plan that only reads them may have two names for one.
    if (storage == Storage::Persistent && bytes > 0 && !(plan.weights.empty() && plan.prepare.empty()))
      weights.emplace_back(offset, offset + bytes);
  }
  std::sort(weights.begin(), weights.end());
  for (size_t i = 1; i < weights.size(); ++i)
    require(weights[i - 1].second <= weights[i].first, "memory", "has weights that overlap");
}

void validate_port(const Plan& plan, const Port& port) {
  require(port.shape.size() <= kMostAxes, port.name, "has too many axes");
  std::vector<int> axes(port.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  require(port.order.empty() ||
              std::is_permutation(axes.begin(), axes.end(), port.order.begin(), port.order.end()),
          port.name, "has an order that is no permutation of its axes");
  if (plan.target == "cpu") return;
  const Storage storage = buffer_at(plan, port.buffer, port.name).storage;
  require(storage == Storage::Arena || storage == Storage::Caller, port.name, "is outside the arena");
}

void validate_state(const Plan& plan, const State& state, const Plan& head) {
  const std::vector<int64_t> largest = transformed(state.shape, [](const Size& size) { return size.max(); });
  const std::optional<int64_t> bytes = checked_bytes_for(state.dtype, largest);
  require(bytes && bytes <= kMostBytes &&
              std::ranges::all_of(state.shape, [](const Size& size) { return size.min() >= 0; }),
          state.name, "has an impossible shape");
  if (state.first != -1) {
    require(state.first >= 0 && state.first < std::ssize(head.weights), state.name, "starts as no weight");
    const Weight& first = head.weights[state.first];
    require(first.dtype == state.dtype && Shape(first.shape.begin(), first.shape.end()) == state.shape &&
                (plan.target == "cpu" ||
                 buffer_at(head, first.buffer, state.name).storage == Storage::Persistent),
            state.name, "differs from the weight that it starts as");
  }
  if (plan.target == "cpu") return require(state.buffer == -1, state.name, "has a buffer on the CPU");
  const Buffer& buffer = buffer_at(plan, state.buffer, state.name);
  require(buffer.storage == Storage::State && bytes <= buffer.bytes, state.name, "does not fit its buffer");
}

// A buffer in the caller's memory has an address only through its input.
void validate_callers_buffers(const Plan& plan) {
  const std::vector<bool> lendable = lendable_buffers(plan);
  std::vector<bool> is_read_only_input(plan.buffers.size());
  for (const Port& port : plan.inputs) is_read_only_input[port.buffer] = lendable[port.buffer];
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    require(plan.buffers[i].storage != Storage::Caller || is_read_only_input[i], formatted("buffer {}", i),
            "is the caller's, but not an input that is only read");
  }
}

void validate_weights(const Plan& plan) {
  std::set<std::string_view> names;
  for (const Weight& weight : plan.weights) {
    require(!weight.names.empty(), "a weight", "has no name");
    for (const std::string& name : weight.names)
      require(names.insert(name).second, name, "names two weights");
    const std::string& name = weight.names.front();
    const std::optional<int64_t> bytes = checked_bytes_for(weight.dtype, weight.shape);
    require(bytes.has_value(), name, "has an impossible shape");
    if (weight.buffer == -1) continue;
    const Buffer& buffer = buffer_at(plan, weight.buffer, name);
    require(!holds_activations(buffer.storage) && bytes <= buffer.bytes, name, "does not fit its buffer");
  }
}

// `absent` is the block that does not exist while these launches run.
void validate_launches(const Plan& plan, const std::vector<Launch>& launches, Storage absent) {
  for (int i = 0; i < std::ssize(launches); ++i) {
    const Launch& launch = launches[i];
    const auto check = [&](bool holds, std::string_view complaint) {
      require(holds, launch.summary, complaint);
    };
    const auto check_buffer = [&](int index) {
      const Storage storage = buffer_at(plan, index, launch.summary).storage;
      check((holds_activations(storage) ? Storage::Arena : storage) != absent,
            "uses memory that does not exist then");
    };
    check(launch.kernel >= 0 && launch.kernel < std::ssize(plan.kernels),
          "names a kernel that does not exist");
    for (const Edge& edge : launch.after)
      check(edge.launch >= 0 && edge.launch < i, "follows no earlier launch");
    for (const int buffer : launch.reads) check_buffer(buffer);
    for (const int buffer : launch.writes) check_buffer(buffer);
    // An offset may depend on symbols, whose bounds need not be reached. One that is never inside is wrong.
    const auto check_pointer = [&](const Pointer& pointer) {
      check_buffer(pointer.buffer);
      check(pointer.offset.max() >= 0 && pointer.offset.min() <= plan.buffers[pointer.buffer].bytes,
            "points outside its buffer");
    };
    for (const Argument& argument : launch.arguments) {
      std::visit(
          Overloaded{check_pointer, [&](const TensorMap& map) { check_pointer(map.base); },
                     [&](const Integer& n) { check(n.bytes == 4 || n.bytes == 8, "has an odd integer"); },
                     [](const ErrorWord&) {}},
          argument);
    }
  }
}

void validate_plan(const Plan& plan) {
  require(plan.symbols.size() <= kMostSymbols, "symbols", "are too many");
  std::set<std::string_view> names;
  for (const Symbol& symbol : plan.symbols) {
    require(names.insert(symbol.name).second, symbol.name, "names two dimensions");
    require(symbol.min >= 0 && symbol.min <= symbol.max, symbol.name, "has an empty range");
  }
  validate_buffers(plan);
  for (const Port& port : plan.inputs) validate_port(plan, port);
  for (const Port& port : plan.outputs) validate_port(plan, port);
  validate_weights(plan);
  for (const Kernel& kernel : plan.kernels) {
    require(kernel.threads >= 1 && kernel.threads <= 1024 && kernel.shared_bytes >= 0 &&
                kernel.cluster >= 1 && kernel.cluster <= 16,
            kernel.name, "has an impossible block");
  }
  require(plan.strided_copy >= -1 && plan.strided_copy < std::ssize(plan.kernels), "strided_copy",
          "names a kernel that does not exist");
  validate_launches(plan, plan.prepare, Storage::Arena);
  validate_launches(plan, plan.run, Storage::Scratch);
  if (plan.target != "cpu") validate_callers_buffers(plan);
}

}  // namespace

void validate(const std::vector<Plan>& plans) {
  require(!plans.empty(), "plans", "has none");
  const Plan& head = plans[0];
  std::set<std::string_view> entries;
  std::map<std::string_view, const State*> states;
  for (const Plan& plan : plans) {
    validate_plan(plan);
    require(entries.insert(plan.entry).second, plan.entry, "names two entries");
    require(plan.target == head.target && plan.arena_bytes == head.arena_bytes &&
                plan.persistent_bytes == head.persistent_bytes && plan.state_bytes == head.state_bytes &&
                (&plan == &head || (plan.weights.empty() && plan.prepare.empty())),
            plan.entry, "does not share the first entry's target, weights and memory");
    for (const State& state : plan.states) {
      validate_state(plan, state, head);
      const State& same = *states.emplace(state.name, &state).first->second;
      require(same.dtype == state.dtype && same.shape == state.shape, state.name, "differs between entries");
    }
  }
}

std::vector<Symbol> state_symbols(const Plan& plan) {
  std::vector<Symbol> symbols;
  for (const State& state : plan.states) {
    for (const Size& size : state.shape) {
      for (const Symbol& symbol : size.symbols()) {
        if (!contains(symbols, symbol)) symbols.push_back(symbol);
      }
    }
  }
  return symbols;
}

std::vector<bool> lendable_buffers(const Plan& plan) {
  std::vector<bool> lendable(plan.buffers.size()), seen(plan.buffers.size()), written(plan.buffers.size());
  for (const Launch& launch : plan.run) {
    for (const int buffer : launch.writes) written[buffer] = true;
  }
  for (const auto* ports : {&plan.inputs, &plan.outputs}) {
    for (const Port& port : *ports) {
      lendable[port.buffer] = !seen[port.buffer] && (ports == &plan.outputs || !written[port.buffer]);
      seen[port.buffer] = true;
    }
  }
  return lendable;
}

}  // namespace ingot::plan
