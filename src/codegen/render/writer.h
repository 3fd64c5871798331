// Renders the two structs that a kernel body is instantiated with (see kernels/common/epilogue.cuh), and
// collects the arguments that the rendered text refers to. Of the user's text, only the code of custom
// operators goes into a source.
#pragma once

#include <map>

#include "base/format.h"
#include "codegen/steps/problem.h"
#include "plan/plan.h"

namespace ingot::codegen {

using Names = std::vector<std::string>;

struct Rendered {
  plan::Kernel kernel;  // without its binary
  plan::Launch launch;  // grid, arguments, reads and writes
  std::string structs;  // Config and Problem, from which a grouped kernel is put together
};

std::string stored_type(DType dtype);    // "f16"
std::string computed_type(DType dtype);  // "float" for it
std::string sum_type(DType dtype);       // as computed_type, but i64 for all integers
int sum_bytes(DType dtype);
std::string literal(double value, DType dtype);
std::string parameters(const Names& coordinates);  // "Index m, Index n"
// Statements that define `name` as a function with this body, which sees the variables around it.
Names as_lambda(const std::string& name, const std::string& parameters, const Names& body);
// A divisor for rendered code. Where it would be 0, the kernel is never launched.
inline Size divisor(const Size& size) { return size == 0 ? 1 : size; }

class Writer {
 public:
  Writer(const Problem& problem, const Candidate& candidate, const Hints& hints)
      : problem_(problem), candidate_(candidate), hints_(hints) {}

  // Members of Config.
  void constant(const std::string& name, int64_t value) { typed("int", name, std::to_string(value)); }
  void flag(const std::string& name, bool value) { typed("bool", name, value ? "true" : "false"); }
  void typed(const std::string& type, const std::string& name, const std::string& value);
  void alias(const std::string& name, const std::string& type);
  // A struct that is made from its base, whose members are given.
  void aggregate(const std::string& type, const std::string& name, const std::vector<plan::Setting>& members);
  // The members that `render` adds go into a struct within Config.
  void section(const std::string& name, const std::function<void()>& render);

  // Members of Problem.
  void member(const std::string& declaration);
  void lanes(int count);
  void function(const std::string& signature, const Names& statements);
  void size_function(const std::string& name, const Size& value);
  // `live()`, and the flag `counted`. `extent` is its value at the bound.
  void live_function(const Size& extent);
  // `name(coordinates...)` loads `lanes` elements along `axis`, by default the last.
  void load_function(const std::string& name, const View& view, const Names& coordinates, int lanes,
                     int axis = -1);
  // `name()` points at the view's first element, and `name_offset(coordinates...)` counts from there. The
  // view's strides must not be negative.
  void address_functions(const std::string& name, const View& view, const Names& coordinates,
                         bool is_written = false);
  // With an `overflow_fault` it reports finite values that do not fit F16.
  void write_function(const View& view, const Names& coordinates, int lanes, int overflow_fault = 0,
                      const std::string& name = "write");
  void overflow_function(int fault, const std::string& name = "report_overflow");
  // `next_weights()` and `next_bytes()`, which is 0 unless there is a hint and the kernel `prefetches`.
  void prefetch_functions(bool prefetches);
  void direction_function();                             // `backwards()`
  void round_mapped_floats() { rounds_floats_ = true; }  // to tf32, in the loads of later maps
  void tensor_map(const std::string& name, plan::TensorMap map, bool is_written);

  // Expressions, for use in those members.
  std::string size(const Size& value);
  std::string integer(const Size& value);  // an i64 that is an argument even if it is constant
  std::string error_word();
  std::string pointer(const View& view, bool is_written);
  std::string load(const View& view, const Names& coordinates, int lanes, int axis = -1);
  std::string digit(const std::string& coordinate, const Axis& axis, size_t mode);

  Rendered finish() const;

 private:
  struct Field {
    std::string type, name;
    plan::Argument argument;
  };
  std::string add_field(const std::string& type, char prefix, plan::Argument argument);
  std::string offset(const Layout& layout, const Names& coordinates);
  std::string address(const View& view, const Names& coordinates, bool is_written);
  std::string load_vector(const View& view, const Names& coordinates, int lanes);
  std::string inlined_function(const View& view, int lanes);
  void cover(const Size& extent);
  void check_declared(int buffer, bool is_written) const;

  const Problem& problem_;
  const Candidate& candidate_;
  const Hints& hints_;
  Names config_, members_;
  std::vector<plan::Setting> settings_;
  std::vector<Field> fields_;
  std::map<std::pair<const Inlined*, int>, std::string> inlined_;  // functions, by their lanes
  std::optional<int> prefetched_;                                  // a buffer
  bool wide_ = false;                                              // indices need 64 bits
  bool rounds_floats_ = false;
};

// The members of Config that kernels/common/cores_*.cuh need. `rows` are the lengths of the operands' rows.
void render_element(Writer& writer, const Machine& machine, DType dtype, const Shape& rows);

}  // namespace ingot::codegen
