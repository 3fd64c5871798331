// Renders kernels/group_norm.cuh: one launch where a block can take all the pixels of its slab, else two.
#include "codegen/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr int kSlabThreads = 256;
constexpr int kResidentBlocks = kMultiprocessors * 4;

struct Slabs {
  View input;  // [images, pixels, channels]
  int lanes = 1;
  int64_t group_width = 0, groups = 0;  // `groups` are those of one slab

  int64_t count() const { return input.layout.size(2).constant() / (groups * group_width); }
  int64_t rows() const { return kSlabThreads / (groups * group_width / lanes); }
};

// The fewest groups that make whole vectors and a whole line of the cache, or failing that, all.
int64_t groups_in_slab(const Slabs& slabs, int64_t all) {
  for (int64_t groups = 1; groups < all; ++groups) {
    const int64_t width = groups * slabs.group_width;
    if (all % groups == 0 && width % slabs.lanes == 0 && width * size_of(slabs.input.dtype) >= 128)
      return groups;
  }
  return all;
}

Rendered render(Writer& writer, const Slabs& slabs, const std::string& body, const Size& chunks) {
  const Names coordinates{"image", "pixel", "channel"};
  writer.constant("groups", slabs.groups);
  writer.constant("group_width", slabs.group_width);
  writer.constant("slabs", slabs.count());
  writer.member(formatted("static constexpr int lanes = {};", slabs.lanes));
  writer.size_function("pixels", slabs.input.layout.size(1));
  writer.size_function("chunks", chunks);
  writer.load_function("input", slabs.input, coordinates, slabs.lanes);
  writer.load_function("element", slabs.input, coordinates, 1);
  const int shared_bytes = 8 * (static_cast<int>(slabs.groups) + kSlabThreads * slabs.lanes);
  return writer.finish({body, "group_norm.cuh", body, slabs.input.layout.size(0) * chunks * slabs.count(),
                        kSlabThreads, shared_bytes, 1, 2});
}

}  // namespace

Variants lower_group_norm(const Site& site) {
  const auto& norm = *site.node->as<ir::op::Normalize>();
  const Shape& shape = site.node->shape;
  if (norm.kind != ir::op::Normalize::Kind::Standard || shape.size() != 4 || norm.axes != std::vector{1, 3} ||
      !(shape[2] * shape[3]).is_constant() || !has_tiled_kernels(site.inputs[0].dtype) || site.finish.live) {
    return {};
  }
  const std::vector<std::vector<int>> by_channel{{0}, {1}, {2, 3}};
  const Finish finish = site.finish.regrouped(by_channel);
  Slabs slabs{site.inputs[0].regrouped(by_channel), 1, shape[3].constant()};
  const Axis& channels = slabs.input.layout.axes[2];
  if (channels.size() != 1 || channels[0].stride != 1) return {};
  slabs.lanes = widest_lanes({slabs.input, finish.result}, channels[0].size);
  slabs.groups = groups_in_slab(slabs, shape[2].constant());
  if (slabs.rows() == 0) return {};

  const Size &images = shape[0], &pixels = shape[1];
  const Size chunks = max(min(ceil_div(pixels, slabs.rows() * 4),
                              max(floor_div(kResidentBlocks, max(images, 1) * slabs.count()),
                                  ceil_div(pixels, slabs.rows() * 256))),  // long sums would lose digits
                          1);
  const Condition is_small = at_most(pixels, slabs.rows() * 16);
  const Names moments_at{"image", "group", "chunk", "field"};
  const auto normalize = [&](const Condition& when, const std::optional<View>& moments) {
    Writer writer;
    writer.configure(formatted("static constexpr float epsilon = {};", literal(norm.epsilon, DType::F32)));
    writer.flag("gathers", moments.has_value());
    if (moments) {
      writer.size_function("stored_chunks", chunks);
      writer.load_function("stored", *moments, moments_at, 4);
    }
    render_finish(writer, finish, {"image", "pixel", "channel"}, slabs.lanes);
    Variant variant = only(render(writer, slabs, "group_norm", moments ? chunks : 1))[0];
    variant.when = when;
    return variant;
  };

  Variants variants;
  if (!is_small.never()) variants.push_back(normalize(is_small, std::nullopt));
  if (is_small.always()) return variants;
  const View moments = site.allocate(DType::F32, dense({images, shape[2], chunks, 4}));
  Writer writer;
  writer.write_function(moments, moments_at, 4);
  Variants first = only(render(writer, slabs, "group_moments", chunks));
  first[0].when = !is_small;
  site.emit(std::move(first), moments);
  variants.push_back(normalize(!is_small, moments));
  return variants;
}

}  // namespace ingot::codegen
