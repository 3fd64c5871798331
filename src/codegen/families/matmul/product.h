// Matmul and convolution share their kernels. Views are [batch, rows, columns] unless they say otherwise.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

// What turns a convolution's input into the left operand.
struct Patches {
  ir::Window window;
  std::array<int64_t, 2> taps;
  Shape output;  // [n, h, w, c]

  // The input is then [n, d, h, w, c], and each plane of the result counts as an image.
  struct Depth {
    ir::Window window;  // its first side
    int64_t taps;
    Size planes;  // of the result
  };
  std::optional<Depth> depth;

  // The members that the kernels' loaders need. `constants` go into the Window struct too.
  void render(Writer& writer, const View& input, std::string constants) const;
};

// The inputs of a Dequantize, each as a matrix.
struct Packed {
  View elements, scales;
  int64_t group = 0;

  int bits() const { return is_narrow(elements.dtype) ? 8 : 4; }
};

// A second matmul on the same left operand, which the kernel computes too, for this operand of its epilogue.
struct Gate {
  size_t operand = 0;
  View b;
  std::optional<Packed> packed;  // as in Product
};

// The statistics of its result that a kernel stores for a norm: of each part of a row, as [parts, rows, 2],
// or with a `cell_width`, of each cell of that many columns, as in GroupNorm::cells.
struct Moments {
  View view;
  int cell_width = 0;
};

// A norm whose statistics the kernel merges, for its epilogue to apply.
struct FoldedNorm {
  View parts;  // the Moments of the norm's input
  bool is_rms = false;
  double epsilon = 0;
  bool centres_a = false;  // the mean comes off the left operand
  size_t mean_operand = 0, scale_operand = 0;
};

// Pointwise work on the left operand, which the kernel applies before it multiplies.
struct Prologue {
  ir::Expr expr;
  View input;  // the matrix that it reads, in fp32 or halves; the product's `a` lies in no buffer
  size_t input_operand = 0;
  std::vector<View> columns;  // the other operands, as [k]
  int overflow_fault = 0;     // as in Epilogue

  // For each element, with its conversions.
  int instructions() const { return instructions_in(expr) + (overflow_fault != 0 ? 4 : 2); }
};

struct Product {
  Machine machine;
  View a;  // for a convolution, its input [n, h, w, c]
  View b;  // [batch, n, k], or [batch, k, n] if transposed; for a convolution [tap, groups * n, c / groups]
  Epilogue epilogue;
  bool transposed_b = false;
  std::optional<Patches> patches;
  // Fusions, for the Hopper kernel alone.
  std::optional<Gate> gate;
  std::optional<FoldedNorm> norm;
  std::optional<Moments> moments;
  std::optional<Prologue> prologue;
  std::optional<Packed> packed;  // for the streamed kernel alone; `b` then lies in no buffer

  Size batches() const { return epilogue.result.layout.size(0); }
  Size m() const { return epilogue.result.layout.size(1); }
  Size n() const { return epilogue.result.layout.size(2); }
  Size depth() const { return b.layout.size(transposed_b ? 1 : 2); }  // of one tap
  Size taps() const { return patches ? b.layout.size(0) : 1; }
  Size rows() const { return batches() * m(); }
  Shape sizes() const { return {batches(), m(), product(b.layout.shape())}; }  // that choose the kernel
  std::optional<Live> live() const { return batches() == 1 ? epilogue.live : std::nullopt; }
  Arithmetic arithmetic() const { return machine.arithmetic_for(a.dtype); }
  const char* name() const { return patches ? "convolution" : "matmul"; }
  // An operand of the epilogue that lies in no buffer, since the kernel makes it.
  View made_operand() const { return {.layout = epilogue.result.layout}; }

  // One matrix times weights, with nothing fused but an epilogue.
  bool is_plain_layer() const {
    return !patches && !gate && !norm && !moments && !prologue && !transposed_b && !epilogue.live &&
           batches() == 1 && b.is_settled() && b.layout.is_static();
  }
  // Its rows are also whole vectors of halves.
  bool is_plain_half_layer() const { return is_plain_layer() && is_half(a.dtype) && divisible(depth(), 8); }
  Footprint footprint() const;
  Variants split_by_rows(const Cuts& cuts) const;
};

// A product on the Hopper kernel or the tiled one.
class Matmul : public Problem {
 public:
  Matmul(const Family& of, Product what, Footprint touched)
      : Problem(of, what.name(), std::move(touched)), product(std::move(what)) {}

  const Product product;
};

constexpr int kFewRows = 16;
// For ranges of at most that many.
std::shared_ptr<const Problem> few_rows_of(const Product& product);

// Both in one kernel for Hopper, or null unless the second reads the first and they are narrow.
std::shared_ptr<const Problem> chain_of(const Product& first, const Product& second, bool stores_hidden);

// Empty unless there are many matrices of halves, each small enough for a warp. Both operands may lie in any
// way.
Variants lower_small_matrices(const Product& product);

// On the tiled kernels. TMA must be able to describe the operands.
Variants lower_product(const Product& product);
Variants lower_tiled_product(const Product& product);
// On the plain kernel. `operands` renders `a(batch, m, k)` and `b(batch, n, k)`, which read `inputs`.
Variants lower_plain_product(const Machine& machine, const std::string& name, Footprint inputs,
                             const Epilogue& epilogue, const Size& k, std::function<void(Writer&)> operands);

// TMA's coordinates have 32 bits.
bool suits_tiles(const NodeContext& context, const Epilogue& epilogue, const Size& k);

}  // namespace ingot::codegen
