// Resizing and sampling.
#include <algorithm>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

struct Side {
  int axis = 0;
  Size from, to;
  std::optional<double> scale;  // where it is not to/from
  double start = 0, end = 1;    // the region of interest
  Condition is_copied{-1};

  bool grows_by(const Size& factor) const {
    return to == from * factor && (!scale || *scale == static_cast<double>(factor.constant()));
  }
};

std::string_view transformation(Op op) {
  return op.choice("coordinate_transformation_mode",
                   {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
                    "tf_half_pixel_for_nn", "tf_crop_and_resize"});
}

std::string_view rounding(Op op) {
  return op.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
}

// In fp32, as ONNX's shape inference has it.
Size scaled_size(const Size& size, double scale) {
  std::optional<Number> result = compute(Fn::Cast, DType::F32, {size});
  if (result) result = compute(Fn::Mul, DType::F32, {*result, scale});
  if (result) result = compute(Fn::Cast, DType::I64, {*result});
  if (!result || !(scale > 0))
    refuse("cannot scale a size of {} by {}; give sizes, or make it static", size, scale);
  return std::get<Size>(*result);
}

void keep_aspect_ratio(std::vector<Side>& sides, bool shrinks) {
  auto scale = static_cast<float>(shrinks ? kInfinity : 0);
  for (const Side& side : sides) {
    if (!side.from.is_constant() || !side.to.is_constant())
      refuse("keep_aspect_ratio_policy needs fixed sizes, not {} and {}; make them static", side.from,
             side.to);
    const float ratio = static_cast<float>(side.to.constant()) / static_cast<float>(side.from.constant());
    scale = shrinks ? std::min(scale, ratio) : std::max(scale, ratio);
  }
  for (Side& side : sides) {
    side.scale = scale;
    side.to = std::llround(scale * static_cast<float>(side.from.constant()));
  }
}

std::vector<Side> sides_of(Op op) {
  const Axes axes = op.has("axes") ? op.axes(4, op.x()->rank()) : all_axes(op.x());
  const std::vector<double> scales = op.numbers(2);
  const Shape sizes = op.sizes(3);
  const bool crops = transformation(op) == "tf_crop_and_resize";
  const std::vector<double> region = crops ? op.numbers(1) : std::vector<double>{};
  if (scales.empty() == sizes.empty() || scales.size() + sizes.size() != axes.size())
    refuse("it needs either scales or sizes for the axes {}, but has {} and {}", axes, scales.size(),
           sizes.size());
  if (crops && region.size() != 2 * axes.size())
    refuse("roi must have two numbers for each of the axes {}", axes);
  std::vector<Side> sides;
  for (size_t i = 0; i < axes.size(); ++i) {
    Side& side = sides.emplace_back(Side{axes[i], size_of(op.x(), axes[i])});
    if (sizes.empty()) side.scale = scales[i];
    side.to = sizes.empty() ? scaled_size(side.from, scales[i]) : sizes[i];
    if (crops) side.start = region[i], side.end = region[axes.size() + i];
  }
  const std::string_view policy =
      op.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy != "stretch" && !sizes.empty()) keep_aspect_ratio(sides, policy == "not_larger");
  // onnxruntime and PyTorch copy a tensor that keeps its shape, whatever the scales.
  Condition keeps_shape{crops ? -1 : 0};
  for (const Side& side : sides) keeps_shape = keeps_shape & equal(side.from, side.to);
  if (keeps_shape.always()) return {};
  for (Side& side : sides) {
    if (side.scale) side.is_copied = keeps_shape;
  }
  // A side that keeps its scale keeps its pixels, in all modes but the one that shifts them.
  std::erase_if(sides, [&](const Side& side) {
    return side.grows_by(1) && side.start == 0 && side.end == 1 &&
           transformation(op) != "tf_half_pixel_for_nn";
  });
  return sides;
}

// Where each result lies in the source. The steps are in onnxruntime's order, since in fp32 their rounding
// decides between neighbouring pixels.
Term centres_of(const Side& side, std::string_view mode, DType dtype) {
  const auto real = [&](const Term& x) { return as_type(x, dtype); };
  const Term i = real(ir::iota(side.to)), last = real(side.from - 1), steps = real(max(side.to - 1, 1));
  const Term scale = side.scale ? real(*side.scale) : real(side.to) / real(side.from);
  if (mode == "asymmetric") return i / scale;
  if (mode == "tf_half_pixel_for_nn") return (i + 0.5) / scale;
  if (mode == "align_corners") return i * last / steps;
  if (mode == "half_pixel_symmetric") {
    const Term offset = real(side.from) / 2 * (1 - real(side.to) / (scale * real(side.from)));
    return real((as_type(i, DType::F64) + 0.5) / as_type(scale, DType::F64) + as_type(offset, DType::F64) -
                0.5);
  }
  if (mode == "tf_crop_and_resize") {
    // A product that is rounded by itself cannot become part of a fused multiply-add.
    const Term start = real(as_type(last, DType::F64) * side.start);
    return where(is_equal(side.to, 1), last * (real(side.start + side.end) / 2),
                 start + i * real(side.end - side.start) * last / steps);
  }
  const Term centre = (i + 0.5) / scale - 0.5;
  return mode == "half_pixel" ? centre : where(is_equal(side.to, 1), 0, centre);
}

Term centres_of(Op op, const Side& side, DType dtype) {
  const Term centres = centres_of(side, transformation(op), dtype);
  if (side.is_copied.never()) return centres;
  return where(is_at_most(0, side.is_copied.margin), as_type(ir::iota(side.to), dtype), centres);
}

Value nearest(Op op, const Value& x, const Side& side) {
  const std::string_view mode = transformation(op), round = rounding(op);
  const bool repeats = mode == "asymmetric" ? round == "floor"
                                            : mode.find("half_pixel") != std::string::npos &&
                                                  !mode.starts_with("tf") && round.starts_with("round");
  if (const auto factor = exact_div(side.to, side.from);
      repeats && factor && factor->is_constant() && side.grows_by(*factor))
    return repeat_each(x, side.axis, *factor);
  const bool up = round == "ceil" || round == "round_prefer_floor";
  constexpr double kHalf = 0.5 + 1e-6;  // onnxruntime takes what is this near for a tie
  const double shift = round.starts_with("round") ? (up ? -kHalf : kHalf) : 0;
  const Term centre = as_type(centres_of(op, side, DType::F32), DType::F64);
  const Term pixel = as_type(call(up ? Fn::Ceil : Fn::Floor, {centre + shift}), DType::I64);
  return index_select(x, side.axis, build(minimum(maximum(pixel, 0), side.from - 1)));
}

Resampled resampled(Op op, const Side& side) {
  const DType dtype = ir::computed_as(op.x()->dtype);
  Resampled result{side.axis, build(centres_of(op, side, DType::F64), dtype)};
  const double most =
      side.scale ? 1 / *side.scale
                 : static_cast<double>(side.from.max()) / std::max(static_cast<double>(side.to.min()), 1.0);
  if (op.flag("antialias") && most > 1) {
    result.stretch = side.scale ? Term(most) : maximum(as_type(side.from, dtype) / side.to, 1);
    result.most_stretch = most;
  }
  return result;
}

Value resize(Op op) {
  const std::vector<Side> sides = sides_of(op);
  const std::string_view mode = op.choice("mode", {"nearest", "linear", "cubic"});
  Value y = op.x();
  if (mode == "nearest") {
    for (const Side& side : sides) y = nearest(op, y, side);
  } else if (!sides.empty()) {
    if (!is_float(y->dtype)) refuse("mode '{}' needs floats, not {}; cast its input", mode, y->dtype);
    y = resample(y, transformed(sides, [&](const Side& side) { return resampled(op, side); }),
                 {mode == "linear" ? Filter::Kind::Linear : Filter::Kind::Cubic,
                  op.number("cubic_coeff_a", -0.75), op.flag("exclude_outside")});
  }
  if (transformation(op) != "tf_crop_and_resize") return y;
  for (const Side& side : sides) {
    const Term centre = centres_of(op, side, DType::F32);
    const Value outside = build(call(Fn::Or, {is_less(centre, 0), is_less(side.from - 1, centre)}));
    y = build(where(along(outside, side.axis, y->rank()), op.number("extrapolation_value", 0), y), y->dtype);
  }
  return y;
}

Value grid_sample_of(Op op) {
  const std::string_view mode = op.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string_view padding = op.choice("padding_mode", {"zeros", "border", "reflection"});
  const Filter::Kind smooth = mode.ends_with("linear") ? Filter::Kind::Linear : Filter::Kind::Cubic;
  const Outside filled = padding == "border" ? Outside::Border : Outside::Reflection;
  return grid_sample(op.x(), op[1], mode == "nearest" ? Filter::Kind::Nearest : smooth,
                     padding == "zeros" ? Outside::Zeros : filled, op.flag("align_corners"));
}

Value affine_grid(Op op) {
  const Shape size = op.sizes(1);
  const int sides = static_cast<int>(size.size()) - 2;
  if (sides != 2 && sides != 3) refuse("the size {} must have 4 or 5 dimensions", size);
  Value theta = conform(op.x(), {size[0], sides, sides + 1});
  for (int i = 0; i < sides; ++i) theta = unsqueeze(theta, 1);
  Term grid = select(theta, -1, sides);
  for (int i = 0; i < sides; ++i) {
    const Size& side = size[2 + i];
    const Term doubled = as_type(along(ir::iota(side), 1 + i, sides + 2), ir::computed_as(theta->dtype)) * 2;
    const Term place = op.flag("align_corners") ? doubled / max(side - 1, 1) : (doubled + 1) / side;
    grid = grid + (place - 1) * select(theta, -1, sides - 1 - i);
  }
  return build(grid, theta->dtype);
}

}  // namespace

Table resize_rows() {
  return {
      {"Resize",
       "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
       "keep_aspect_ratio_policy mode nearest_mode",
       resize},
      {"GridSample", "align_corners mode padding_mode", grid_sample_of},
      {"AffineGrid", "align_corners", affine_grid},
  };
}

}  // namespace ingot::importer::onnx
