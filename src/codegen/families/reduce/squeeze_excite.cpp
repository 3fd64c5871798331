#include "codegen/families/reduce/squeeze_excite.h"

#include <algorithm>
#include <bit>

#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr std::string_view kSqueezeHeader = "reduce/squeeze_excite.cuh";
constexpr int kSliceThreads = 256, kSliceLoads = 4;
constexpr int64_t kFewHeldVectors = 8, kMostHeldVectors = 16;  // of weights, for each thread

// How one of the kernels shares out a view of [images, pixels, channels].
struct Slicing {
  View image, weight;
  bool is_first = false;  // the slice cuts the weight's columns, not its rows
  int lanes = widest_lanes({image}, image.layout.size(2));
  int64_t across = 0;  // vectors in a slice

  int64_t channels() const { return image.layout.size(2).constant(); }
  int64_t hidden() const { return weight.layout.size(is_first ? 0 : 1).constant(); }
  int64_t width() const { return across * lanes; }
  int64_t slices() const { return blocks_of(channels(), width()); }
  int weight_lanes() const { return is_first ? lanes : widest_lanes({weight}, hidden()); }
  int64_t vectors_in_row() const { return (is_first ? width() : hidden()) / weight_lanes(); }
  int team() const { return power_of_two(vectors_in_row(), 32); }
  int64_t held() const {
    return blocks_of(is_first ? hidden() : width(), kSliceThreads / team()) *
           blocks_of(vectors_in_row(), team());
  }

  // Enough to fill the GPU, while each block has work that is worth its weights.
  Size chunks(const Machine& machine) const {
    constexpr int64_t kBlocksEach = 4, kMostSummed = 4096, kLongestWalk = 256;
    const Size images = image.layout.size(0), passes = ceil_div(image.layout.size(1), kSliceThreads / across);
    Size wanted = floor_div(kBlocksEach * machine.multiprocessors(), max(images, 1) * slices());
    // Each block of the second kernel adds up all parts of its image. Long sums would lose digits.
    if (is_first)
      wanted = max(min(wanted, kMostSummed / (slices() * hidden())), ceil_div(passes, kLongestWalk));
    return max(min(wanted, ceil_div(passes, kSliceLoads)), 1);
  }

  Resources resources(const Machine& machine, int64_t shared_floats) const {
    return {image.layout.size(0) * slices() * chunks(machine), kSliceThreads,
            static_cast<int>(4 * shared_floats), 1, 2};
  }

  void render(Writer& writer, const Machine& machine) const {
    writer.constant("channels", channels());
    writer.constant("hidden", hidden());
    writer.constant("across", across);
    writer.constant("team", team());
    writer.constant("weight_lanes", weight_lanes());
    writer.lanes(lanes);
    writer.size_function("pixels", image.layout.size(1));
    writer.size_function("chunks", chunks(machine));
    writer.load_function("weight", weight, {"row", "at"}, weight_lanes());
  }
};

// Even slices of whole sectors, as wide as the registers for weights allow. Few images need more blocks.
Slicing slicing_of(const View& image, const View& weight, bool is_first) {
  constexpr int64_t kFewImages = 8, kNarrowest = 16;
  Slicing slicing{image, weight, is_first};
  for (int64_t most = image.layout.size(0).max() <= kFewImages ? 64 : 128; most >= kNarrowest; most /= 2) {
    const int64_t even = blocks_of(slicing.channels(), blocks_of(slicing.channels(), most));
    slicing.across = std::min(blocks_of(even, kNarrowest) * kNarrowest, slicing.channels()) / slicing.lanes;
    if (slicing.held() <= kFewHeldVectors) break;
  }
  return slicing;
}

Slicing squeezing_of(const SqueezeExcite& of) { return slicing_of(of.input, of.first.weight, true); }
Slicing exciting_of(const SqueezeExcite& of) { return slicing_of(of.work.result, of.second.weight, false); }

// It rounds as its store would have. A value that `precision` made a half, and that could overflow, stays
// wide.
void render_layer(Writer& writer, Epilogue epilogue, const std::string& prefix, int lanes) {
  ir::Expr expr;
  std::vector<int> operands{expr.operand(0, DType::F32)};
  for (const View& view : epilogue.operands)
    operands.push_back(expr.operand(static_cast<int>(operands.size()), view.dtype));
  const DType stored = epilogue.overflow_fault == 0 ? epilogue.result.dtype : DType::F32;
  const int rounded = expr.apply(ir::Fn::Cast, stored, {expr.append(epilogue.expr, operands)});
  expr.apply(ir::Fn::Cast, DType::F32, {rounded});
  epilogue.expr = std::move(expr);
  render_expression(writer, epilogue, {"image", "at"}, lanes, nullptr, prefix);
}

}  // namespace

Condition SqueezeExcite::pays() const {
  constexpr int64_t kMostWeightBytes = 8 << 20;  // L2 delivers them in the time of a launch
  if (std::max(squeezing_of(*this).held(), exciting_of(*this).held()) > kMostHeldVectors) return {-1};
  return at_most(
      input.layout.size(0),
      kMostWeightBytes / bytes_for(first.weight.dtype, product(first.weight.layout.shape()).constant()));
}

Shape SqueezeExcite::parts_shape() const {
  const Slicing slicing = squeezing_of(*this);
  return {input.layout.size(0), slicing.slices() * slicing.chunks(machine), slicing.hidden()};
}

std::shared_ptr<const Problem> SqueezeExcite::squeeze(const View& parts) const {
  const Slicing slicing = squeezing_of(*this);
  return untuned({kSqueezeHeader, "squeeze"}, "squeeze",
                 Footprint().read(input).read(first.weight).write(parts),
                 slicing.resources(machine, int64_t{kSliceThreads} * slicing.lanes),
                 [slicing, parts, on = machine](Writer& writer) {
                   slicing.render(writer, on);
                   writer.load_function("input", slicing.image, {"image", "pixel", "channel"}, slicing.lanes);
                   writer.write_function(parts, {"image", "part", "unit"}, 1);
                 })[0]
      .problem;
}

std::shared_ptr<const Problem> SqueezeExcite::excite(const View& parts) const {
  const Slicing slicing = exciting_of(*this);
  Footprint footprint = Footprint().read(parts).read(second.weight).finish(work);
  for (const Layer* layer : {&first, &second})
    footprint.read(layer->epilogue.operands).evaluate(layer->epilogue.expr);
  const int64_t team = std::clamp<int64_t>(kSliceThreads / slicing.hidden(), 1, 32);
  return untuned({kSqueezeHeader, "excite"}, "excite", footprint,
                 slicing.resources(machine, slicing.hidden() + slicing.width()),
                 [of = *this, slicing, parts, team](Writer& writer) {
                   slicing.render(writer, of.machine);
                   writer.constant("hidden_team",
                                   static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(team))));
                   writer.size_function("parts", parts.layout.size(1));
                   writer.size_function("squeezed_pixels", of.input.layout.size(1));
                   writer.load_function("part", parts, {"image", "part", "unit"}, 1);
                   render_layer(writer, of.first.epilogue, "hidden_", 1);
                   render_layer(writer, of.second.epilogue, "gate_", slicing.lanes);
                   render_epilogue(writer, of.work, {"image", "pixel", "channel"}, slicing.lanes);
                 })[0]
      .problem;
}

}  // namespace ingot::codegen
