// Resizing and sampling, and torchvision's detection operators.
#include <cmath>

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

bool is_named(Op op, std::string_view part) { return op.name.find(part) != std::string::npos; }

// floor(size * factor)
Size scaled(const Size& size, double factor) {
  if (size.is_constant()) return static_cast<int64_t>(static_cast<double>(size.constant()) * factor);
  constexpr int64_t kDenominator = 1024;
  const double numerator = factor * kDenominator;
  if (numerator != std::floor(numerator))
    refuse("cannot scale the dynamic size {} by {}; give a size", size, factor);
  return floor_div(size * static_cast<int64_t>(numerator), kDenominator);
}

struct Side {
  Size source, size;
  std::optional<double> factor;
};

// The overloads named "vec" have either sizes or factors; the others have sizes, and end with an optional
// factor for each.
std::vector<Side> sides_of(Op op) {
  const Shape sizes = op["output_size"].sizes();
  const Argument::List factors = op["scale_factors"].list();
  const int count = op.x()->rank() - 2;
  std::vector<Side> sides;
  for (int i = 0; i < count; ++i) {
    std::optional<double> factor;
    if (!factors.empty()) factor = factors.at(i).number();
    constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
    if (!is_named(op, ".vec"))
      factor = op[count == 1 ? "scales" : kNames.at(3 - count + i)].optional_number();
    const Size& source = op.x()->shape[2 + i];
    sides.push_back({source, sizes.empty() ? scaled(source, factor.value()) : sizes.at(i), factor});
  }
  return sides;
}

// PyTorch's kernels for the CPU and for GPUs differ in when they copy a side that keeps its size. The model
// follows those that the module would use.
bool is_on_cpu(Op op) { return op["on_cpu"].flag(); }

// A fractional factor may leave a short side at exactly once or twice its size. Some of the CPU's kernels for
// nearest pixels then ignore the factor: that for small images, and those for channels-last ones.
void follow_cpu_shortcut(Op op, std::vector<Side>& sides) {
  constexpr int64_t kSmallImage = 128, kFewChannels = 3;
  const Condition is_small =
      sides.size() == 2 ? at_least(kSmallImage, sides[0].size + sides[1].size) : Condition{-1};
  const Condition is_plain = (!is_small) & at_least(kFewChannels, op.x()->shape[1]);
  for (auto& [source, size, factor] : sides) {
    const double whole = std::floor(factor.value_or(0)), fraction = factor.value_or(0) - whole;
    if ((whole != 1 && whole != 2) || fraction == 0 || fraction >= 0.5) continue;
    const Condition is_whole = equal(size, source * static_cast<int64_t>(whole)) & at_least(source, 2);
    if (is_small.always() && is_whole.always()) {
      factor.reset();
    } else if (static_cast<double>(source.min()) * fraction <= 1) {
      const Condition is_defined = (!is_whole) | is_plain;
      const std::string remedy = "pass size or recompute_scale_factor=True";
      if (is_defined.never()) {
        refuse("a scale_factor of {} makes {} of {}, where PyTorch's result depends on the layout; {}",
               *factor, size, source, remedy);
      }
      require(is_defined, formatted("{} != {} * {}, or PyTorch's result would depend on the layout ({})",
                                    size, whole, source, remedy));
    }
  }
}

Value upsample_nearest(Op op) {
  Value x = move_axis(op.x(), 1, -1);
  std::vector<Side> sides = sides_of(op);
  const bool is_centred = is_named(op, "exact");
  if (is_on_cpu(op) && !is_centred && sides.size() > 1) follow_cpu_shortcut(op, sides);
  for (int i = 0; i < std::ssize(sides); ++i) {
    const auto& [source, size, factor] = sides[i];
    // One short of double, as where a U-Net undoes a stride of 2, is double with its end cut off. Past the
    // limit PyTorch's rounding could pick a neighbour.
    const bool doubles = !factor && !is_centred && ceil_div(size, 2) == source && size.max() <= 2048;
    x = resize_nearest(x, 1 + i, doubles ? source * 2 : size, factor, is_centred,
                       op.x()->rank() == 4 && !is_on_cpu(op));
  }
  for (int i = 0; i < std::ssize(sides); ++i) x = ir::slice(x, 1 + i, 0, sides[i].size);
  return move_axis(x, -1, 1);
}

Value upsample(Op op) {
  const bool antialiases = is_named(op, "_aa"), aligns = op["align_corners"].flag();
  const DType dtype = op.x()->dtype == DType::F64 ? DType::F64 : DType::F32;
  const std::vector<Side> sides = sides_of(op);
  const bool is_cubic = is_named(op, "cubic");
  Condition keeps_shape{0};
  for (const Side& side : sides) keeps_shape = keeps_shape & equal(side.source, side.size);

  Value x = op.x();
  std::vector<Resampled> axes;
  for (int i = 0; i < std::ssize(sides); ++i) {
    const auto& [source, size, factor] = sides[i];
    const bool by_factor = factor && !aligns;
    // Any other side is blended even if its weights are 0 and 1, which spreads an infinity or NaN.
    Condition is_copy = antialiases ? Condition{-1} : keeps_shape;
    if (is_on_cpu(op)) is_copy = is_cubic && !antialiases ? Condition{-1} : equal(source, size);
    if (is_copy.always()) {
      // The CPU copies by blending each pixel with itself.
      if (is_on_cpu(op) && !antialiases && is_float(x->dtype)) x = build(Term(x) + Term(x) * 0.0);
      continue;
    }
    const Size from = aligns ? source - 1 : source, to = aligns ? size - 1 : size;
    Term step = by_factor ? as_type(1 / *factor, dtype) : where(is_less(0, to), as_type(from, dtype) / to, 0);
    if (by_factor && !is_copy.never()) step = where(is_at_most(0, is_copy.margin), 1, step);
    const Term at = as_type(ir::iota(size), dtype);
    const Term centre = aligns && !antialiases ? at * step : (at + 0.5) * step - 0.5;
    Resampled& side =
        axes.emplace_back(Resampled{2 + i, build(is_cubic || antialiases ? centre : maximum(centre, 0))});
    if (!antialiases) continue;
    side.stretch = maximum(step, 1);
    side.most_stretch = std::max(
        by_factor ? 1 / *factor
                  : static_cast<double>(from.max()) / static_cast<double>(std::max<int64_t>(to.min(), 1)),
        1.0);
  }
  return resample(
      x, axes,
      {is_cubic ? Filter::Kind::Cubic : Filter::Kind::Linear, antialiases ? -0.5 : -0.75, antialiases});
}

Value grid_sampler(Op op) {
  constexpr std::array kKinds{Filter::Kind::Linear, Filter::Kind::Nearest, Filter::Kind::Cubic};
  constexpr std::array kOutsides{Outside::Zeros, Outside::Border, Outside::Reflection};
  return grid_sample(op.x(), op["grid"].tensor(), kKinds.at(op["interpolation_mode"].integer()),
                     kOutsides.at(op["padding_mode"].integer()), op["align_corners"].flag());
}

// Each row of `rois` is an image's index and a box.
Value align_rois(Op op, const std::vector<Value>& features, const std::vector<double>& scales) {
  const Value& rois = op["rois"].tensor();
  const ir::op::RoiAlign options{{op["pooled_height"].integer(), op["pooled_width"].integer()},
                                 scales,
                                 std::max<int64_t>(op["sampling_ratio"].integer(), 0),
                                 op["aligned"].flag()};
  return roi_align(features, options, narrow(rois, 1, 1, 4), ir::cast(select(rois, 1, 0), DType::I64),
                   op["levels"].tensor_or_null());
}

}  // namespace

// The indices of the boxes that stay, by falling score.
Value kept_boxes(Op op) {
  const Value classes = op["classes"].tensor_or_null();
  const auto [order, kept] =
      suppress(unsqueeze(op.x(), 0), unsqueeze(op["scores"].tensor(), 0),
               classes ? unsqueeze(classes, 0) : nullptr, nullptr, op["iou_threshold"].number());
  return product(order->shape) == 0 ? squeeze(order, {0}) : index(squeeze(order, {0}), {squeeze(kept, {0})});
}

Value align_rois_on_levels(Op op) {
  return align_rois(op, op[0].tensors(), transformed(op["scales"].list(), std::mem_fn(&Argument::number)));
}

Table sampling_rows() {
  return {
      {"upsample_nearest1d upsample_nearest1d.vec upsample_nearest2d upsample_nearest2d.vec "
       "upsample_nearest3d upsample_nearest3d.vec _upsample_nearest_exact1d _upsample_nearest_exact1d.vec "
       "_upsample_nearest_exact2d _upsample_nearest_exact2d.vec _upsample_nearest_exact3d "
       "_upsample_nearest_exact3d.vec",
       upsample_nearest},
      {"upsample_linear1d upsample_linear1d.vec upsample_bilinear2d upsample_bilinear2d.vec "
       "upsample_trilinear3d upsample_trilinear3d.vec upsample_bicubic2d upsample_bicubic2d.vec "
       "_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa "
       "_upsample_bicubic2d_aa.vec",
       upsample},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", grid_sampler},
  };
}

Table torchvision_rows() {
  return {
      {"nms", kept_boxes},
      {"roi_align", [](Op op) { return align_rois(op, {op.x()}, {op["spatial_scale"].number()}); }},
  };
}

}  // namespace ingot::importer
