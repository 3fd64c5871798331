// Two narrow linear layers back to back: kernels/matmul/chained.cuh.
#include <algorithm>
#include <cmath>

#include "codegen/families/matmul/product.h"
#include "codegen/render/epilogue.h"
#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

struct ChainTiles {
  int groups, chunk, resident;  // warpgroups, hidden columns, and blocks on a multiprocessor
};

struct Chain {
  Product first, second;
  bool stores_hidden;

  int64_t depth() const { return first.depth().constant(); }
  int64_t hidden() const { return first.n().constant(); }
  int64_t width() const { return second.n().constant(); }
  int element_bytes() const { return size_of(first.a.dtype); }
  int run() const { return 64 / element_bytes(); }
  int64_t padded_sides() const { return (blocks_of(depth(), run()) + blocks_of(width(), run())) * run(); }
  // Of the first epilogue, those that stay in shared memory.
  static bool is_staged(const View& operand) { return operand.is_weight && is_column_operand(operand); }
  int64_t staged() const { return std::ranges::count_if(first.epilogue.operands, is_staged); }
  int64_t shared_bytes() const { return (padded_sides() * element_bytes() + staged() * 4) * hidden(); }

  Footprint footprint() const {
    Footprint touched;
    touched.read(first.a)
        .read(first.b)
        .read(second.b)
        .read(first.epilogue.operands)
        .evaluate(first.epilogue.expr);
    if (stores_hidden) touched.write(first.epilogue.result);
    return touched.finish(second.epilogue).multiply(first.machine.tiled_rate(first.a.dtype), [&] {
      return 2 * first.m() * hidden() * (depth() + width());
    });
  }

  std::vector<ChainTiles> tiles() const {
    constexpr int kOtherRegisters = 20;
    const Machine& machine = first.machine;
    std::vector<ChainTiles> found;
    for (const auto& [groups, resident] : {std::pair{4, 1}, {3, 1}, {2, 2}, {2, 1}}) {
      for (const int chunk : {2 * run(), run()}) {
        const int64_t held = depth() + chunk * (1 + std::ssize(first.epilogue.operands) - staged());
        const int64_t registers =
            held * element_bytes() / 8 + (width() + chunk) / 2 + 4 * staged() + kOtherRegisters;
        if (hidden() % chunk == 0 && shared_bytes() <= machine.shared_bytes_for(resident) &&
            registers <= 512 / (groups * resident))
          found.push_back({groups, chunk, resident});
      }
    }
    return found;
  }
};

class ChainedMatmuls : public Problem {
 public:
  explicit ChainedMatmuls(Chain chain)
      : Problem({"matmul/chained.cuh", "chained_matmuls", true}, "chained_matmuls", chain.footprint()),
        chain_(std::move(chain)) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants = split_range(chain_.first.m(), {{}, {}, cuts.least, cuts.most}, chain_.first.sizes());
    for (Variant& variant : variants) {
      const int64_t rows = chain_.first.m().evaluate(variant.sample);
      variant.problem = shared_from_this();
      variant.key =
          formatted("chained {} {}x{}x{}x{} cost={} operands={}+{}{}", chain_.first.a.dtype, rows,
                    chain_.depth(), chain_.hidden(), chain_.width(),
                    instructions_in(chain_.first.epilogue.expr), chain_.first.epilogue.operands.size(),
                    chain_.second.epilogue.operands.size(), chain_.stores_hidden ? " stored" : "");
      for (const ChainTiles& tiles : chain_.tiles()) {
        variant.candidates.push_back(
            {formatted("{}x{}{}", tiles.groups * 64, tiles.chunk, tiles.resident > 1 ? "_paired" : ""),
             estimate(rows, tiles), tiles});
      }
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<ChainTiles>();
    return {min(ceil_div(chain_.first.m(), 64), chain_.first.machine.multiprocessors() * tiles.resident),
            tiles.groups * 128, static_cast<int>(chain_.shared_bytes()), 1, tiles.resident};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& [first, second, stores_hidden] = chain_;
    const Names coordinates{"batch", "row", "column"};
    const int own = chain_.run() / 4, lanes = widest_lanes({second.epilogue.result}, second.n(), own);
    Writer writer(*this, candidate, hints);
    writer.alias("Element", stored_type(first.a.dtype));
    writer.constant("depth", chain_.depth()), writer.constant("hidden", chain_.hidden());
    writer.constant("width", chain_.width()), writer.constant("chunk", candidate.as<ChainTiles>().chunk);
    writer.flag("stores_hidden", stores_hidden);
    writer.lanes(lanes);
    writer.size_function("m", first.m());
    writer.direction_function();
    writer.load_function("a", first.a, coordinates, own);
    writer.load_function("first", first.b, coordinates, own);
    writer.load_function("second", second.b, coordinates, own);
    const Names staged = render_staged(writer);
    render_expression(writer, first.epilogue, coordinates, own, &staged, "hidden_");
    if (stores_hidden) writer.address_functions("hidden", first.epilogue.result, coordinates, true);
    render_prefetches(writer, candidate.as<ChainTiles>());
    render_epilogue(writer, second.epilogue, coordinates, lanes);
    return writer.finish();
  }

  bool can_reverse() const override { return outgrows_l2(chain_.first.m() * chain_.padded_sides()); }

 private:
  // Gives each operand's member of `Staged`, if it has one.
  Names render_staged(Writer& writer) const {
    Names members;
    std::vector<View> columns;
    for (const View& operand : chain_.first.epilogue.operands) {
      members.push_back(Chain::is_staged(operand) ? formatted("columns[{}]", columns.size()) : "");
      if (Chain::is_staged(operand)) columns.push_back(operand.regrouped({{2}}));
    }
    writer.constant("columns", std::ssize(columns));
    render_columns(writer, "columns", columns);
    return members;
  }

  // Of residuals, and then of the input too. Too many bytes at once would leave L2 before they are read.
  void render_prefetches(Writer& writer, const ChainTiles& tiles) const {
    constexpr int64_t kMostBytes = 128 << 10;  // for a multiprocessor
    int64_t row_bytes = 0;
    const auto render = [&](const std::string& name, const std::vector<View>& views) {
      Names statements;
      for (const View& view : views) {
        if (view.buffer == View::kNoBuffer || !is_vector(view.layout, 2, row_alignment(view.dtype)) ||
            view.layout.axes != dense(view.layout.shape()).axes)
          continue;
        const int64_t width = view.layout.size(2).constant(), bytes = bytes_for(view.dtype, width);
        statements.push_back(formatted("prefetch_bytes({} + row * {}, count * {});",
                                       writer.pointer(view, false), width, bytes));
        row_bytes += bytes;
      }
      writer.function(formatted("void {}(Index row, Index count)", name), statements);
      return !statements.empty();
    };
    std::vector<View> operands = chain_.first.epilogue.operands;
    std::ranges::copy(chain_.second.epilogue.operands, std::back_inserter(operands));
    const bool has_residual = render("prefetch_operands", operands);
    render("prefetch_input", {chain_.first.a});
    writer.flag("prefetches", has_residual && row_bytes * 64 * tiles.groups * tiles.resident <= kMostBytes);
  }

  // It counts the clocks of the busiest multiprocessor. The more warpgroups, the more of their waits overlap.
  double estimate(int64_t rows, const ChainTiles& tiles) const {
    constexpr double kLaunch = 6000, kChunkWait = 250, kTileWait = 2500, kResult = 3;
    const Machine& machine = chain_.first.machine;
    const auto hidden = static_cast<double>(chain_.hidden());
    const double multiply = 64 * hidden *
                            static_cast<double>(chain_.padded_sides() * chain_.element_bytes()) /
                            machine.target->card.half_flops;
    const double epilogue = hidden / 2 * (kResult + instructions_in(chain_.first.epilogue.expr));
    const double alone = multiply + 2 * epilogue + kChunkWait * hidden / tiles.chunk + kTileWait;
    const auto rounds = static_cast<double>(blocks_of(blocks_of(rows, 64), machine.multiprocessors()));
    return machine.seconds_of(
        kLaunch + rounds * std::hypot(std::max(multiply, epilogue), alone / (tiles.groups * tiles.resident)));
  }

  Chain chain_;
};

}  // namespace

std::shared_ptr<const Problem> chain_of(const Product& first, const Product& second, bool stores_hidden) {
  // One wgmma has 256 columns. Waiting for stores takes more warps than so many sums leave registers for.
  const int64_t widest = stores_hidden ? 128 : 256;
  const int own = row_alignment(first.a.dtype);
  const auto suits = [&](const Product& layer) {
    return layer.is_plain_layer() && is_storage(layer.a.dtype) && divisible(layer.depth(), own);
  };
  if (!suits(first) || !suits(second) || first.epilogue.result != second.a ||
      first.a.dtype != second.a.dtype || first.epilogue.overflow_fault != 0 || second.n().max() > widest)
    return nullptr;
  Chain chain{first, second, stores_hidden};
  return chain.tiles().empty() ? nullptr : std::make_shared<ChainedMatmuls>(std::move(chain));
}

}  // namespace ingot::codegen
