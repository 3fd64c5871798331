// The outputs of a transposed convolution that lie alike within their stride, in one *phase*, use the same
// taps. So it is an ordinary convolution with a set of channels for each phase, whose result is then
// interleaved. Phases with other taps than their neighbours get a convolution of their own: padding their
// filters with zeros would carry a NaN or an infinity to outputs that never read it.
#include <algorithm>
#include <numeric>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

// With `gap` zeros between neighbours along the axis.
Value spread(const Value& x, int axis, int64_t gap) {
  Shape after(x->rank() + 1, 0);
  after[axis + 1] = gap;
  const Value padded =
      flatten(ir::pad(unsqueeze(x, axis + 1), Shape(after.size(), 0), after), axis, axis + 1);
  return ir::slice(padded, axis, 0, padded->shape[axis] - gap);
}

// Neighbouring phases whose output j reads the pixels from j - farthest to j - nearest.
struct PhaseRun {
  int64_t first = 0, count = 0;
  int64_t nearest = 0, farthest = -1;

  bool has_taps() const { return farthest >= 0; }
};

struct TransposedSide {
  std::vector<PhaseRun> runs;
  int64_t tap_step = 1;
  int64_t skipped = 0, added = 0;  // each phase has the outputs from `skipped` up to the pixels plus `added`
};

TransposedSide plan_side(int64_t taps, int64_t stride, int64_t dilation, int64_t before, int64_t after) {
  std::vector<PhaseRun> phases(stride);
  for (int64_t at = 0; at < taps * dilation; at += dilation) {
    PhaseRun& phase = phases[at % stride];
    if (!phase.has_taps()) phase.nearest = at / stride;
    phase.farthest = at / stride;
  }
  TransposedSide side{.tap_step = dilation / std::gcd(stride, dilation),
                      .skipped = floor_div(before, stride).constant(),
                      .added = floor_div((taps - 1) * dilation - after, stride).constant()};
  for (int64_t i = 0; i < stride; ++i) {
    const PhaseRun& phase = phases[i];
    if (i == 0 || phase.nearest != phases[i - 1].nearest || phase.farthest != phases[i - 1].farthest)
      side.runs.push_back({i, 0, phase.nearest, phase.farthest});
    ++side.runs.back().count;
    if (!phase.has_taps()) continue;
    // No convolution may need negative padding.
    side.skipped = std::min(side.skipped, phase.farthest);
    side.added = std::max(side.added, phase.nearest);
  }
  return side;
}

// A filter is [group, in, out, (tap, phase)...], and a result [batch, sides..., group, phases..., out].
struct PhaseConvolutions {
  const Value &x, &bias;  // the bias is [group, 1, out], or null
  const std::vector<TransposedSide>& sides;

  int count() const { return static_cast<int>(sides.size()); }

  // For every phase of the sides from `side` on, and the chosen runs of those before.
  Value over_runs(const Value& filter, int side, const Sliding& sliding) const {
    if (side == count()) return convolve(filter, sliding);
    const TransposedSide& plan = sides[side];
    const int axis = 3 + 2 * side;
    std::vector<Value> parts;
    for (const PhaseRun& run : plan.runs) {
      const int64_t taps = run.has_taps() ? (run.farthest - run.nearest) / plan.tap_step + 1 : 0;
      const Value own = ir::slice(ir::slice(filter, axis + 1, run.first, run.count), axis,
                                  std::max<int64_t>(run.farthest, 0), taps, -plan.tap_step);
      Sliding inner = sliding;
      inner.dilation[side] = plan.tap_step;
      inner.pad_before[side] = run.farthest - plan.skipped;
      inner.pad_after[side] = plan.added - run.nearest;
      parts.push_back(over_runs(own, side + 1, inner));
    }
    return parts.size() == 1 ? parts[0] : ir::concat(parts, 2 + count() + side);
  }

  Value convolve(const Value& filter, const Sliding& sliding) const {
    Axes order{0};
    for (int side = 0; side < count(); ++side) order.push_back(4 + 2 * side);
    order.insert(order.end(), {2, 1});
    for (int side = 0; side < count(); ++side) order.push_back(3 + 2 * side);
    const Value arranged = ir::permute(filter, order);
    const Shape channels(arranged->shape.begin(), arranged->shape.begin() + count() + 2);
    const Size phases = product({channels.begin() + 1, channels.end() - 1});
    const Value repeated = bias ? flatten(expand(bias, {-1, phases, -1}), 0, -1) : nullptr;
    if (product({arranged->shape.end() - count(), arranged->shape.end()}) != 0) {
      const Value y =
          convolution(x, flatten(arranged, 0, count() + 1), repeated, sliding, channels[0].constant());
      return unflatten(move_axis(y, 1, -1), -1, channels);
    }
    Shape shape{x->shape[0]};
    for (int side = 0; side < count(); ++side)
      shape.push_back(x->shape[2 + side] + sides[side].added - sides[side].skipped);
    const Value filling =
        repeated ? ir::cast(repeated, x->dtype) : ir::full({product(channels)}, Size(0), x->dtype);
    return ir::broadcast(ir::reshape(filling, channels), joined(shape, channels));
  }
};

}  // namespace

Value transposed_convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                             int64_t groups) {
  const int sides = static_cast<int>(sliding.stride.size());
  if (x->rank() == sides + 1)
    return squeeze(transposed_convolution(unsqueeze(x, 0), weight, bias, sliding, groups), {0});
  if (x->rank() != sides + 2 || weight->rank() != sides + 2 || groups < 1 ||
      !divisible(weight->shape[0], groups))
    refuse("a weight of {} in {} groups does not fit an input of {}", weight->shape, groups, x->shape);

  Value filter = weight;
  std::vector<TransposedSide> plans(sides);
  Shape starts(sides), lengths(sides);
  for (int side = sides - 1; side >= 0; --side) {
    const int axis = 2 + side;
    const int64_t stride = sliding.stride[side], dilation = sliding.dilation[side],
                  before = sliding.pad_before[side], after = sliding.pad_after[side];
    if (std::min(stride, dilation) < 1) refuse("strides and dilations must be positive");
    const int64_t taps = weight->shape[axis].constant(), extent = (taps - 1) * dilation + 1;
    // No convolution reads these zeros: they only put each tap at [tap, phase].
    Shape zeros(filter->rank(), 0), rest = zeros;
    rest[axis] = round_up(extent, stride) - extent;
    filter = unflatten(ir::pad(spread(filter, axis, dilation - 1), zeros, rest), axis, {-1, stride});
    plans[side] = plan_side(taps, stride, dilation, before, after);
    starts[side] = before - plans[side].skipped * stride;
    lengths[side] = (x->shape[axis] - 1) * stride + extent - before - after;
  }

  const Size& out = weight->shape[1];
  const Value biases = bias ? ir::reshape(conform(bias, {out * groups}), {groups, 1, out}) : nullptr;
  const Sliding unit{Integers(sides, 1), Integers(sides, 1), Integers(sides), Integers(sides)};
  Value y = PhaseConvolutions{x, biases, plans}.over_runs(unflatten(filter, 0, {groups, -1}), 0, unit);

  // To [batch, (side, phase)..., (group, out)].
  Shape shape{y->shape[0]};
  Axes order{0};
  for (int side = 0; side < sides; ++side) {
    order.insert(order.end(), {1 + side, 2 + sides + side});
    shape.push_back(y->shape[1 + side] * sliding.stride[side]);
  }
  order.insert(order.end(), {1 + sides, 2 + 2 * sides});
  shape.push_back(out * groups);
  y = ir::reshape(ir::permute(y, order), shape);
  for (int side = 0; side < sides; ++side) y = narrow(y, 1 + side, starts[side], lengths[side]);
  return move_axis(y, -1, 1);
}

}  // namespace ingot::importer
