// The Hopper matmul's cost model with other constants, for benchmarks/fit_cost_model.py.

#include <algorithm>
#include <bit>

#include "base/format.h"
#include "bindings.h"
#include "codegen/families/matmul/sm90_tiles.h"

namespace ingot::python {
namespace {

using namespace codegen;
using Fields = std::map<std::string, int>;

class CostModel {
 public:
  CostModel(const std::vector<std::pair<Fields, std::string>>& rows, int multiprocessors) {
    const Machine machine{&*std::ranges::find(all_targets(), true, &Target::has_wgmma), multiprocessors};
    for (const auto& [x, name] : rows) {
      const int64_t k_tiles = blocks_of(x.at("k"), panel_width(DType::F16));
      const MatmulShape shape{.machine = machine,
                              .batches = x.at("batches"),
                              .m = x.at("m"),
                              .n = x.at("n"),
                              .k_tiles = k_tiles,
                              .least_k_tiles = k_tiles,
                              .convolution = x.at("convolution") != 0,
                              .transposed_b = x.at("transposed") != 0,
                              .tma_store = x.at("scattered") == 0,
                              .tile_operand = x.at("residual") != 0,
                              .gated = x.at("gated") != 0,
                              .column_operands = x.at("columns"),
                              .epilogue_cost = x.at("cost")};
      const std::vector<MatmulTiles> candidates = matmul_candidates(shape);
      const auto found =
          std::ranges::find(candidates, name, [](const auto& each) { return to_string(each); });
      if (found == candidates.end())
        fail(ErrorKind::Input, "'{}' has no candidate {}", to_string(shape), name);
      rows_.emplace_back(shape, *found);
    }
  }

  std::vector<double> seconds(const std::array<double, sizeof(MatmulCosts) / sizeof(double)>& costs) const {
    return transformed(rows_, [&](const auto& row) {
      return estimate_seconds(row.first, row.second, std::bit_cast<MatmulCosts>(costs));
    });
  }

 private:
  std::vector<std::pair<MatmulShape, MatmulTiles>> rows_;
};

}  // namespace

void bind_cost_model(nb::module_& core) {
  nb::class_<CostModel>(core, "MatmulCostModel")
      .def(nb::init<const std::vector<std::pair<Fields, std::string>>&, int>())
      .def("seconds", &CostModel::seconds);
}

}  // namespace ingot::python
