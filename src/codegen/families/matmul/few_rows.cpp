// A linear layer of few rows: kernels/matmul/few_rows.cuh.
#include <algorithm>
#include <cmath>

#include "codegen/families/matmul/product.h"
#include "codegen/render/epilogue.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

struct Streams {
  int columns, warps, held;  // `held` loads of 16 bytes, from each of a lane's rows of weights
};

class FewRows : public Problem {
 public:
  FewRows(const Product& product, int rows)
      : Problem({"matmul/few_rows.cuh", "few_rows", true}, "few_rows", product.footprint()),
        product_(product),
        rows_(rows) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants = split_range(product_.m(), {{8}, {}, cuts.least, cuts.most}, product_.sizes());
    for (Variant& variant : variants) {
      const int rows = variant.most <= 8 ? 8 : kFewRows;
      variant.problem = std::make_shared<FewRows>(product_, rows);
      variant.key = formatted("few rows {} {}x{}x{}", product_.a.dtype, rows, product_.n(), product_.depth());
      for (const int columns : {16, 32}) {
        for (const int warps : {4, 8, 16}) {
          for (const int held : {2, 4}) {
            const Streams streams{columns, warps, held};
            variant.candidates.push_back(
                {formatted("{}_warps{}_held{}", columns, warps, held), estimate(streams, rows), streams});
          }
        }
      }
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& streams = candidate.as<Streams>();
    return {ceil_div(product_.n(), streams.columns), streams.warps * 32,
            streams.warps * rows_ * streams.columns * 4};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& streams = candidate.as<Streams>();
    const Names coordinates{"batch", "row", "column"};
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(product_.a.dtype));
    writer.constant("rows", rows_), writer.constant("columns", streams.columns),
        writer.constant("held", streams.held);
    writer.size_function("m", product_.m());
    writer.size_function("n", product_.n());
    writer.size_function("k", product_.depth());
    writer.load_function("a", product_.a, coordinates, 8);
    writer.load_function("b", product_.b, coordinates, 8);
    render_epilogue(writer, product_.epilogue, coordinates, 1);
    return writer.finish();
  }

 private:
  // The bytes in flight bound the rate, until memory does. Each block also reads the input.
  double estimate(const Streams& streams, int rows) const {
    constexpr double kLaunch = 3000, kLatency = 1200, kMemoryRate = 1750, kInputShare = 0.05;
    const Machine& machine = product_.machine;
    const int64_t blocks = blocks_of(product_.n().constant(), streams.columns),
                  turn = int64_t{streams.warps} * streams.held * 32;
    const int registers = (streams.held * (streams.columns + rows) / 2 + 40) * streams.warps * 32;
    const int64_t resident =
        int64_t{machine.multiprocessors()} * std::max(machine.target->card.registers / registers, 1);
    const auto turns =
        static_cast<double>(blocks_of(blocks, resident) * (blocks_of(product_.depth().constant(), turn) + 1));
    const auto bytes =
        static_cast<double>(bytes_for(product_.b.dtype, product_.n() * product_.depth()).constant());
    return machine.seconds_of(
        kLaunch +
        std::hypot(turns * kLatency, bytes / kMemoryRate * (1 + kInputShare * rows / streams.columns)));
  }

  Product product_;
  int rows_;  // that the kernel has room for
};

}  // namespace

std::shared_ptr<const Problem> few_rows_of(const Product& product) {
  return std::make_shared<FewRows>(product, kFewRows);
}

}  // namespace ingot::codegen
