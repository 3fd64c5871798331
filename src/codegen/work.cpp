#include "codegen/work.h"

#include <algorithm>
#include <map>

#include "ingot/error.h"

namespace ingot::codegen {
namespace {

// Twice the number of pairs of a query and a key that the band leaves.
Size twice_visible_pairs(const ir::Band& band, const Size& queries, const Size& keys) {
  const auto twice_triangle = [](const Size& n) { return max(n, 0) * (max(n, 0) - 1); };
  const auto twice_ramp = [&](const Size& from) {
    return twice_triangle(from + queries) - twice_triangle(from);
  };
  // Of the pairs whose key is below its query plus `offset`.
  const auto twice_below = [&](const Size& offset) { return twice_ramp(offset) - twice_ramp(offset - keys); };
  const auto limits = [&](int64_t reach) {
    return reach != ir::Band::kAll && reach < std::max(queries.max(), keys.max());
  };
  const Size shift = band.from_end ? keys - queries : 0;
  return (limits(band.after) ? twice_below(shift + band.after + 1) : 2 * queries * keys) -
         (limits(band.before) ? twice_below(shift - band.before) : 0);
}

Size attention_operations(const ir::Node& node, const ir::op::Attention& attention) {
  if (attention.block_size > 0) return 0;  // the layout is data
  const Shape &q = node.inputs[0]->shape, &v = node.inputs[2]->shape;
  // So are the lengths of packed sequences. Equal ones make the least work.
  const Size sequences = attention.is_packed() ? node.inputs[3]->shape[0] - 1 : q[0];
  const Size share = attention.is_packed() ? max(sequences, 1) : 1;
  return sequences * q[1] * (q[3] + v[3]) *
         twice_visible_pairs(attention.band, floor_div(q[2], share), floor_div(v[2], share));
}

Size operations_of(const ir::Node& node) {
  if (const auto* attention = node.as<ir::op::Attention>()) return attention_operations(node, *attention);
  if (!node.is<ir::op::MatMul>() && !node.is<ir::op::Convolution>()) return 0;
  const Shape& weight = node.inputs[1]->shape;
  const Size depth = node.is<ir::op::MatMul>() ? weight.back() : weight[1] * weight[2] * weight[3];
  return is_float(node.inputs[0]->dtype) ? 2 * product(node.shape) * depth : 0;
}

// For a node that may skip elements of its first input.
std::optional<Size> elements_picked(const ir::Node& node) {
  if (node.is<ir::op::Gather>() || node.is<ir::op::Blend>()) return product(node.shape);
  if (const auto* pool = node.as<ir::op::Pool>()) return product(node.shape) * pool->size[0] * pool->size[1];
  if (!node.is<ir::op::Convolution>()) return std::nullopt;
  const Shape& filter = node.inputs[1]->shape;
  return node.shape[0] * node.shape[1] * node.shape[2] * filter[1] * filter[2] * node.inputs[0]->shape[3];
}

void account(Rendered& rendered, const Work& work, const Shape& contents) {
  for (const bool is_written : {false, true}) {
    for (const int buffer : is_written ? rendered.launch.writes : rendered.launch.reads) {
      const size_t before = rendered.accesses.size();
      for (Access access : work.accesses) {
        access.whole = contents[buffer];
        if (access.view.buffer == buffer && access.is_written == is_written)
          rendered.accesses.push_back(std::move(access));
      }
      const Size& whole = contents[buffer];
      if (rendered.accesses.size() == before)
        rendered.accesses.push_back({{buffer}, is_written, whole, whole});
    }
  }
  // The kernel before a merge has done the products.
  rendered.launch.operations = rendered.pieces.header == "attention/merge.cuh" ? 0 : work.operations;
  rendered.launch.traffic = traffic_of(rendered.accesses);
}

}  // namespace

Access access_to(const View& view, bool is_written) {
  Size bytes = size_of(view.dtype);
  for (const Axis& axis : view.layout.axes) {
    for (const Mode& mode : axis) bytes = mode.stride == 0 ? bytes : bytes * mode.size;
  }
  return {view, is_written, bytes};
}

Work work_of(const ir::Node& node, const std::vector<View>& inputs, const std::vector<View>& others,
             const View& result, bool is_gated) {
  Work work;
  for (const auto* views : {&inputs, &others}) {
    for (const View& view : *views) work.accesses.push_back(access_to(view, false));
  }
  work.accesses.push_back(access_to(result, true));
  try {
    work.operations = operations_of(node) * (is_gated ? 2 : 1);
    if (const std::optional<Size> picked = elements_picked(node))
      work.accesses[0].bytes = min(work.accesses[0].bytes, *picked * size_of(inputs[0].dtype));
  } catch (const Error&) {
    work.operations = 0;  // a count beyond 64 bits is no reason to refuse a model
  }
  return work;
}

void account_for(std::vector<Variant>& variants, Work work, const std::shared_ptr<const Shape>& contents) {
  const auto shared = std::make_shared<const Work>(std::move(work));
  const auto wrap = [shared, contents](std::vector<Candidate>& candidates) {
    for (Candidate& candidate : candidates) {
      candidate.render = [render = std::move(candidate.render), shared, contents] {
        Rendered rendered = render();
        account(rendered, *shared, *contents);
        return rendered;
      };
    }
  };
  for (Variant& variant : variants) {
    variant.account = wrap;
    wrap(variant.candidates);
  }
}

Size traffic_of(const std::vector<Access>& accesses) {
  std::map<std::pair<int, bool>, std::vector<const Access*>> by_buffer;
  for (const Access& access : accesses) {
    std::vector<const Access*>& seen = by_buffer[{access.view.buffer, access.is_written}];
    if (std::none_of(seen.begin(), seen.end(),
                     [&](const Access* other) { return other->view == access.view; }))
      seen.push_back(&access);
  }
  Size total = 0;
  for (const auto& [buffer, distinct] : by_buffer) {
    Size bytes = 0;
    for (const Access* access : distinct) bytes = bytes + access->bytes;
    total = total + (distinct.size() > 1 ? min(bytes, distinct[0]->whole) : bytes);
  }
  return total;
}

}  // namespace ingot::codegen
