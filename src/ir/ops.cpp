#include "ir/ops.h"

namespace ingot::ir {
namespace {

struct OpTraits {
  const char* name;
  bool takes_epilogue = false;
};

const OpTraits& traits_of(const Op& op) {
  // In the order of Op.
  // clang-format off
  static constexpr auto kTraits = std::to_array<OpTraits>({
      {"input"}, {"weight"}, {"iota"}, {"pointwise"}, {"reshape"}, {"permute"}, {"slice"}, {"broadcast"},
      {"pad", true}, {"concat"}, {"gather", true}, {"blend", true}, {"scatter", true}, {"overwrite"},
      {"sort", true}, {"reduce", true}, {"scan", true}, {"normalize", true}, {"matmul", true},
      {"convolution", true}, {"pool", true}, {"search", true}, {"check_offsets"}, {"reduce_sequences", true},
      {"attention"}, {"suppress", true}, {"roi_align", true}, {"check", true}, {"custom"}, {"dequantize"}});
  // clang-format on
  static_assert(kTraits.size() == std::variant_size_v<Op>);
  return kTraits.at(op.index());
}

}  // namespace

std::string name_of(const Op& op) { return traits_of(op).name; }
bool takes_epilogue(const Op& op) { return traits_of(op).takes_epilogue; }

std::string to_string(Reduction kind) {
  return std::array{"sum", "mean", "product", "min", "max", "argmin", "argmax"}.at(static_cast<size_t>(kind));
}

std::string to_string(Merge kind) {
  return std::array{"assign", "sum", "product", "min", "max"}.at(static_cast<size_t>(kind));
}

std::string to_string(op::Normalize::Kind kind) {
  return std::array{"standard", "rms", "softmax", "log_softmax"}.at(static_cast<size_t>(kind));
}

std::string to_string(op::Attention::Zeroed zeroed) {
  return std::array{"hidden", "none", "all"}.at(static_cast<size_t>(zeroed));
}

}  // namespace ingot::ir
