// Renders a grouped kernel: the structs of its parts in namespaces, and a switch between their bodies.
#include "codegen/families/group/grouped.h"

#include <algorithm>

namespace ingot::codegen {
namespace {

// Follows the offsets at which the runtime packs arguments. It knows of no nested structs, so their padding
// must be spelled out.
class ArgumentList {
 public:
  void add(const plan::Argument& argument) {
    bytes_ = blocks_of(bytes_, alignment_of(argument)) * alignment_of(argument);
    bytes_ += std::holds_alternative<plan::TensorMap>(argument) ? 128 : alignment_of(argument);
    arguments_.push_back(argument);
  }

  void add_struct(const std::vector<plan::Argument>& members) {
    int64_t alignment = 1;
    for (const plan::Argument& member : members) alignment = std::max(alignment, alignment_of(member));
    pad_to(alignment);
    for (const plan::Argument& member : members) add(member);
    pad_to(alignment);
  }

  const std::vector<plan::Argument>& arguments() const { return arguments_; }

 private:
  static int64_t alignment_of(const plan::Argument& argument) {
    if (const auto* integer = std::get_if<plan::Integer>(&argument)) return integer->bytes;
    return std::holds_alternative<plan::TensorMap>(argument) ? 64 : 8;
  }

  void pad_to(int64_t alignment) {
    while (bytes_ % alignment != 0) add(plan::Integer{0, bytes_ % 8 == 0 ? 8 : 4});
  }

  std::vector<plan::Argument> arguments_;
  int64_t bytes_ = 0;
};

// Parts with equal sources, which share their code.
std::vector<std::vector<const Rendered*>> by_source(const std::vector<Rendered>& parts) {
  std::map<std::string_view, size_t> places;
  std::vector<std::vector<const Rendered*>> kinds;
  for (const Rendered& part : parts) {
    const auto [place, is_new] = places.try_emplace(part.kernel.source, kinds.size());
    if (is_new) kinds.emplace_back();
    kinds[place->second].push_back(&part);
  }
  return kinds;
}

// "grouped_gather_norm"
std::string grouped_name(const Grouped::Parts& parts) {
  std::set<std::string> words;
  for (const auto& part : parts) words.insert(part->name);
  return "grouped_" + join({words.begin(), words.end()}, "_");
}

Footprint joint_footprint(const Grouped::Parts& parts) {
  Footprint all;
  for (const auto& part : parts) all.add(part->footprint);
  return all;
}

Size widest_of(const Shape& counts) {
  Shape distinct;
  for (const Size& count : counts) {
    if (std::find(distinct.begin(), distinct.end(), count) == distinct.end()) distinct.push_back(count);
  }
  // In pairs, so that the expression stays shallow.
  for (size_t i = 0; i + 1 < distinct.size(); i += 2) distinct.push_back(max(distinct[i], distinct[i + 1]));
  return distinct.back();
}

}  // namespace

int64_t parameter_bytes_of(const Problem& part) {
  constexpr int64_t kDerivedSizes = 8;  // such as the number of rows
  constexpr int64_t kSlack = 64;        // for padding before it, and its count of blocks
  const Footprint& footprint = part.footprint;
  Shape dynamic;
  for (const Access& access : footprint.accesses) {
    for (const Axis& axis : access.view.layout.axes) {
      for (const Mode& mode : axis) {
        for (const Size& size : {mode.size, mode.stride}) {
          if (!size.is_constant() && std::ranges::count(dynamic, size) == 0) dynamic.push_back(size);
        }
      }
    }
  }
  const int64_t words = std::ssize(footprint.accesses) - footprint.tensor_maps + footprint.integers +
                        (dynamic.empty() ? 0 : std::ssize(dynamic) + kDerivedSizes);
  return (footprint.tensor_maps > 0 ? 128 * footprint.tensor_maps + blocks_of(8 * words, 64) * 64
                                    : 8 * words) +
         kSlack;
}

Grouped::Grouped(Parts parts)
    : Problem({parts[0]->family.header, "", true}, grouped_name(parts), joint_footprint(parts)),
      parts_(std::move(parts)) {}

Resources Grouped::resources(const Candidate& candidate) const {
  Resources all{.threads = 0};
  Shape blocks;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const Resources part = parts_[i]->resources(candidate.as<std::vector<Candidate>>()[i]);
    blocks.push_back(part.blocks);
    all.threads = std::max(all.threads, part.threads);
    all.shared_bytes = std::max(all.shared_bytes, part.shared_bytes);
    all.resident = part.resident;  // they agree
  }
  all.blocks = widest_of(blocks);
  return all;
}

Rendered Grouped::render(const Candidate& candidate, const Hints& hints) const {
  const Resources all = resources(candidate);
  plan::Kernel kernel{.name = "ingot_" + name, .threads = all.threads, .shared_bytes = all.shared_bytes};
  std::vector<Rendered> parts;
  std::set<std::string> includes;
  for (size_t i = 0; i < parts_.size(); ++i) {
    parts.push_back(parts_[i]->render(candidate.as<std::vector<Candidate>>()[i], hints));
    includes.emplace(parts_[i]->family.header);
    kernel.skips_l1 = parts.back().kernel.skips_l1;
  }
  kernel.includes = {includes.begin(), includes.end()};

  ArgumentList arguments;
  Shape blocks;
  std::string namespaces, members, cases;
  int number = 0;
  for (const std::vector<const Rendered*>& kind : by_source(parts)) {
    const Rendered& first = *kind[0];
    const std::string space = formatted("kind{}", number++);
    for (const auto& [setting, value] : first.kernel.config)
      kernel.config.push_back({space + "." + setting, value});
    const std::string index = kind.size() == 1 ? "0" : formatted("part - {}", blocks.size());
    namespaces += formatted("namespace {0} {{\n\n{1}\n}}  // namespace {0}\n\n", space, first.structs);
    members += formatted("  {0}::Problem of_{0}[{1}];\n", space, kind.size());
    for (const Rendered* part : kind) {
      cases += formatted("    case {}:\n", blocks.size());
      blocks.push_back(part->launch.grid[0]);
      arguments.add_struct(part->launch.arguments);
    }
    // Barriers do not wait for warps that have left.
    if (first.kernel.threads < kernel.threads)
      cases += formatted("      if (thread_index() >= {}::Config::threads) return;\n", space);
    cases += formatted("      return {0}<{1}::Config>(parts.of_{1}[{2}]);\n",
                       parts_[&first - parts.data()]->family.body, space, index);
  }
  for (const Size& count : blocks) arguments.add(plan::Integer{count});

  // A spare block need not wait for earlier kernels: the launch cannot end before its other blocks have.
  kernel.source = formatted(
      "#include \"{}\"\n\nusing namespace ingot;\n\n{}struct Parts {{\n{}  u32 blocks[{}];\n}};\n\n"
      "INGOT_KERNEL({}, {}) {}(INGOT_PARAMS Parts parts) {{\n"
      "  const u32 part = part_index();\n"
      "  if (block_index() >= parts.blocks[part]) return;\n"
      "  switch (part) {{\n{}  }}\n}}\n",
      join(kernel.includes, "\"\n#include \""), namespaces, members, blocks.size(), kernel.threads,
      all.resident, kernel.name, cases);
  const std::set<int> reads = footprint.buffers(false), writes = footprint.buffers(true);
  return {std::move(kernel),
          {.grid = {all.blocks, std::ssize(blocks), 1},
           .arguments = arguments.arguments(),
           .reads = {reads.begin(), reads.end()},
           .writes = {writes.begin(), writes.end()}}};
}

}  // namespace ingot::codegen
