// What a kernel must compute, and the ways to do it. Each family of kernels derives its own problems.
#pragma once

#include <any>
#include <functional>
#include <memory>
#include <set>

#include "codegen/steps/layout.h"
#include "codegen/steps/machine.h"
#include "ir/expr.h"

namespace ingot::codegen {

// The result's rows run along a dimension that the run counts.
struct Live {
  View count;
  Size bound;
};

// The pointwise work that ends a kernel, and its result. All views have the result's shape.
struct Epilogue {
  ir::Expr expr;               // may be empty
  std::optional<DType> value;  // the type of operand 0, which the kernel computes; a pointwise node has none
  std::vector<View> operands;
  View result;
  std::optional<Live> live;
  int overflow_fault = 0;  // if not 0, what a finite result reports that does not fit F16

  Epilogue regrouped(const std::vector<std::vector<int>>& groups) const;
  std::optional<Epilogue> reshaped(const Shape& shape) const;
  View take_operand(int operand);  // makes it the value, which pointwise work has none of
};

// About as many simple instructions as it takes.
int instructions_in(const ir::Expr& expr);

struct Access {
  View view;
  bool is_written = false;
  Size bytes;  // the least that must move
};

// All that a kernel touches. Rendering may refer to nothing else.
struct Footprint {
  std::vector<Access> accesses;
  std::optional<Live> live;  // if the kernel skips the rows past a count
  Size operations;           // on floats, for reports
  Rate rate = Rate::Fp64;
  int tensor_maps = 0;  // at most so many accesses go through one
  int integers = 0;     // arguments that no view explains, such as the codes of faults
  bool has_users_code = false;

  // `picked` bounds the elements that the kernel looks at, if it may skip some.
  Footprint& read(const View& view, const std::optional<Size>& picked = {});
  Footprint& read(const std::vector<View>& views);
  Footprint& write(const View& view);
  Footprint& count(const std::optional<Live>& rows);
  Footprint& evaluate(const ir::Expr& expr);
  Footprint& finish(const Epilogue& epilogue);  // without its count
  // A number beyond 64 bits is no reason to refuse a model, and stays 0.
  Footprint& multiply(Rate at, const std::function<Size()>& count_operations);
  Footprint& add(const Footprint& other);

  std::set<int> buffers(bool written) const;
};

class Writer;

// A tensor that is never stored: the kernel that reads it computes each element where it would load it. Its
// views count elements in row-major order.
struct Inlined {
  Footprint inputs;
  Size unit;  // no vector may straddle a multiple of so many elements
  // Statements that return so many elements from `i` on, in the type that would be stored.
  std::function<std::vector<std::string>(Writer&, int lanes)> render;
};

// Kernels of one class can share a launch: see schedule/group_steps.cpp.
enum class Grouping { Never, Light, TiledMatmul, WgmmaMatmul };

// A function template under kernels/.
struct Family {
  std::string_view header, body;
  bool is_tuned = false;  // it has a cost model
  Grouping grouping = Grouping::Never;
  int registers = 0;      // about as many as a thread takes, if it can be grouped
  bool skips_l1 = false;  // as in plan::Kernel. One that loads by TMA does in any case
};

struct Resources {
  Size blocks;
  int threads = 256, shared_bytes = 0, cluster = 1;
  int resident = 1;  // blocks that the compiler must leave registers for on one multiprocessor
};

// One way to solve a problem.
struct Candidate {
  std::string name;     // "128x192_pingpong"; caches store it
  double estimate = 0;  // seconds, by the cost model
  std::any config;      // of a type that the problem knows

  template <class Config>
  const Config& as() const {
    return std::any_cast<const Config&>(config);
  }
};

// How a kernel helps its neighbours in the run. Hints change arguments, and no source.
struct Hints {
  std::optional<Access> next_weights;  // to bring into L2
  bool backwards = false;              // it starts at its last rows
};

// Integers that a kernel can be timed on, where noise would not do. `value` takes an element's offset.
struct Content {
  View view;
  std::function<int64_t(int64_t)> value;
};

class Problem;

// How to do a step at some sizes. Until split_ranges, it has only a problem and its conditions.
struct Variant {
  std::shared_ptr<const Problem> problem;
  Condition when;
  int64_t least = 0, most = INT64_MAX;  // of the measure that the problem's ranges go by, such as its rows
  SymbolValues sample;                  // sizes to judge candidates at
  std::string key;                      // all that decides which candidate is fastest
  std::vector<Candidate> candidates;    // the best estimate first
  size_t chosen = 0;
  bool is_exact = false;  // it is worth a kernel of its own, and shares none with its neighbours
  std::vector<Content> contents;
  Hints hints;

  template <class Kind>
  const Kind* as() const {
    return dynamic_cast<const Kind*>(problem.get());
  }
  void sort_candidates();
};
using Variants = std::vector<Variant>;

// Where a range of sizes changes kernels.
struct Cuts {
  std::vector<int64_t> wanted;  // ascending; each is the last value of a part, if that is worth a kernel
  SymbolValues example;         // if given, a part ends there and is tuned there
  int64_t least = 0, most = INT64_MAX;  // the parts cover no more

  Cuts wanting(std::vector<int64_t> limits) const { return {std::move(limits), example, least, most}; }
};

struct Rendered;

// Immutable. A fusion replaces a problem with another.
class Problem : public std::enable_shared_from_this<Problem> {
 public:
  Problem(Family of, std::string title, Footprint touched)
      : family(of), name(std::move(title)), footprint(std::move(touched)) {}
  virtual ~Problem() = default;

  // A variant with its candidates for each range of sizes that gets a kernel of its own.
  virtual Variants split(const Cuts& /*cuts*/) const {
    return {{.problem = shared_from_this(), .candidates = {{}}}};
  }
  virtual Resources resources(const Candidate& candidate) const = 0;
  virtual Rendered render(const Candidate& candidate, const Hints& hints) const = 0;

  // Which hints it takes: the weights that it streams, and whether it can go backwards.
  virtual std::optional<View> streamed_weights() const { return std::nullopt; }
  virtual bool can_reverse() const { return false; }

  const Family family;
  const std::string name;  // of its kernels, between "ingot_" and the candidate's
  const Footprint footprint;
};

// A step's variants, if one problem serves all sizes.
template <class Kind, class... Arguments>
Variants only(Arguments&&... arguments) {
  return {{std::make_shared<Kind>(std::forward<Arguments>(arguments)...)}};
}

// Whether a tensor may be too large for L2 to keep, so that the direction of a kernel matters.
inline bool outgrows_l2(const Size& elements) { return elements.max() > 4 << 20; }

}  // namespace ingot::codegen
