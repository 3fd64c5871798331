// A compiled model as plain data. The runtime executes it and knows no operator.
#pragma once

#include <array>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "base/condition.h"
#include "ingot/tensor.h"

namespace ingot::plan {

// The blocks of device memory, and the caller's own.
enum class Storage {
  Arena,       // activations, inputs and outputs: one for each execution context
  Persistent,  // weights as the run reads them
  Scratch,     // weights as the checkpoint has them, and intermediates: it exists only while preparing
  Caller,      // inputs that take no room in the arena, such as a module's parameters under torch.compile
  State,       // what lives from one run to the next: one for each execution context
};

// Whether it changes from run to run, and so does not exist while weights are prepared.
inline bool holds_activations(Storage storage) {
  return storage != Storage::Persistent && storage != Storage::Scratch;
}

// Offsets are multiples of 256. Sizes hold for the largest shape.
struct Buffer {
  Storage storage = Storage::Arena;
  int64_t offset = 0, bytes = 0;
};

// An input or output, dense at the start of its buffer.
struct Port {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
  std::vector<int> order;  // axes from outermost to innermost; empty for row-major, as outputs always are
  int buffer = -1;
};

// A Scratch buffer is shared over time, so a weight that lives in one is uploaded just before the first
// prepare launch that reads it.
struct Weight {
  std::vector<std::string> names;  // tied weights have several
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  bool swappable = true;  // the others are always saved
  int buffer = -1;        // -1 if nothing reads it
};

// Dense at the start of its buffer, at the sizes that hold until the next reset.
struct State {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
  int first = -1;  // the weight that a reset copies, which is then Persistent; -1 for zeros
  int buffer = -1;
};

struct Pointer {
  int buffer = 0;
  Size offset;  // bytes
  bool operator==(const Pointer&) const = default;
};

struct Integer {
  Size value;
  int bytes = 4;  // or 8
  bool operator==(const Integer&) const = default;
};

// The address of the context's 32-bit error word. A kernel stores 1 + an index into Plan::faults there.
struct ErrorWord {
  bool operator==(const ErrorWord&) const = default;
};

// A TMA descriptor. Axes go from innermost to outermost; elements out of bounds read as zero.
struct TensorMap {
  Pointer base;
  DType dtype = DType::F16;
  Shape sizes;
  Shape strides;         // bytes, of every axis but the first
  std::vector<int> box;  // for im2col: {channels, pixels}
  int swizzle = 128;     // bytes: 0, 32, 64 or 128
  // For im2col alone, {w, h} or {w, h, d} each: the corners of the bounding box, and the step between pixels.
  std::vector<int> lower, upper, traversal;
  bool rounds_to_tf32 = false;  // each float, as it is loaded
  bool operator==(const TensorMap&) const = default;
};

// A kernel takes one struct. The runtime packs the arguments in order, each at its natural alignment (64 for
// the 128 bytes of a tensor map), and pads the whole to the largest of those alignments.
using Argument = std::variant<Pointer, Integer, ErrorWord, TensorMap>;

// A constant or a type that a kernel's template was instantiated with.
struct Setting {
  std::string name, value;
};

struct Kernel {
  std::string name;  // of its extern "C" entry; different kernels may share one
  std::string source;
  std::string binary;
  int threads = 0;
  int shared_bytes = 0;         // dynamic
  int cluster = 1;              // blocks along x
  std::string ptx;              // for GPUs too new for the binary; only sm_80 has it
  int spilled_bytes = 0;        // of registers, in the binary; it only informs
  std::vector<Setting> config;  // for people
  // Its multiprocessor may give all that it can to shared memory. Later kernels can then start beside it.
  bool skips_l1 = false;

  // For the kernel compiler. Files hold neither.
  std::vector<std::string> includes;  // paths under kernels/
  bool has_users_code = false;
};

struct Edge {
  int launch = 0;         // an earlier one in the same list
  bool dependent = true;  // the later kernel may start early: it waits for the earlier one by itself
};

struct Launch {
  int kernel = 0;
  Condition when;  // elsewhere it is skipped, and those after it inherit its edges
  std::array<Size, 3> grid{1, 1, 1};
  std::vector<Argument> arguments;
  std::vector<Edge> after;
  std::vector<int> reads, writes;  // buffers; several launches may each write a part of one
  std::vector<std::string> layers;
  std::string summary;  // "matmul + add + gelu, [batch*seq, 768] x [3072, 768]"
  // For reports: floating-point operations, and the least bytes that it reads and writes. 0 if unknown.
  Size operations, traffic;
  std::string
      arithmetic;  // of the operations: "8-bit", "half", "tf32", "tf32x3", "fp32" or "fp64"; empty if unknown
};

// Plan::strided_copy moves callers' tensors whose strides differ from their port's. It takes this struct, on
// any one-dimensional grid. Element i, counted row-major over `sizes`, goes from source to destination;
// strides count elements, and unused leading axes have size 1.
struct StridedCopy {
  static constexpr int kMaxRank = 8;
  uint64_t source, destination;
  int64_t elements, element_bytes;
  std::array<int64_t, kMaxRank> sizes, source_strides, destination_strides;
};

// One entry point. A model's first plan also has what they all share: weights, prepare plan, headers and
// faults.
struct Plan {
  std::string entry = "forward";
  std::string target;  // "cpu", or a row of target/target.cpp
  std::vector<Symbol> symbols;
  std::vector<Guard> guards;
  std::vector<Port> inputs, outputs;
  std::vector<Weight> weights;
  std::vector<State> states;
  std::string graph;                            // the optimised graph, serialised: all that `cpu` executes
  std::string graph_text;                       // the same, for people
  std::map<std::string, std::string> metadata;  // for front ends, such as the structure of Python's outputs

  std::vector<Buffer> buffers;
  int64_t arena_bytes = 0, persistent_bytes = 0, scratch_bytes = 0, state_bytes = 0;
  int64_t peak_live_bytes = 0;  // the least that any arena could be
  std::vector<Kernel> kernels;
  std::map<std::string, std::string> headers;  // what the sources include, by path under kernels/
  int strided_copy = -1;                       // a kernel
  std::vector<Launch> prepare;                 // in order, without overlap, when weights are set; no symbols
  std::vector<Launch> run;
  std::vector<std::string> faults;
};

// Checks every index and every buffer's place, so that the runtime can rely on them.
void validate(const std::vector<Plan>& plans);

// Those that the shapes of its state depend on.
std::vector<Symbol> state_symbols(const Plan& plan);

// By buffer: whether a caller's tensor can stand in for it. It must be one port's alone, and an input's must
// stay as the caller left it.
std::vector<bool> lendable_buffers(const Plan& plan);

}  // namespace ingot::plan
