#include "codegen/families/norm/group_norm.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr int kSlabThreads = 256, kMostHeldGroups = 16, kResidentSlabs = 4;
constexpr int64_t kFewestTurned = 1 << 17;  // elements that are worth a further launch
constexpr int kLineBytes = 128;

const Names kPixelAt{"image", "pixel", "channel"}, kChunkAt{"image", "group", "chunk", "field"};

struct Slabs {
  View input;  // [images, pixels, channels]
  int lanes = 1;
  int64_t group_width = 0, groups = 0;  // `groups` are those of one slab

  // Of the fewest groups that make whole vectors and at least so many bytes, or failing that, of all.
  Slabs(View view, int vector, int64_t width, int least_bytes)
      : input(std::move(view)), lanes(vector), group_width(width), groups(1) {
    const int64_t all = input.layout.size(2).constant() / width;
    while (groups < all && (all % groups != 0 || groups * width % lanes != 0 ||
                            groups * width * size_of(input.dtype) < least_bytes)) {
      ++groups;
    }
  }

  int64_t count() const { return input.layout.size(2).constant() / (groups * group_width); }
  int64_t rows(int threads = kSlabThreads) const { return threads / (groups * group_width / lanes); }

  Size chunks(const Machine& machine) const {
    const Size images = input.layout.size(0), pixels = input.layout.size(1);
    return max(min(ceil_div(pixels, rows() * 4),
                   max(floor_div(kResidentSlabs * machine.multiprocessors(), max(images, 1) * count()),
                       ceil_div(pixels, rows() * 256))),  // long sums would lose digits
               1);
  }
};

struct Holding {
  int cluster = 1, threads = 0, held = 0;
};

// The smallest cluster that has room and fills the GPU, or leaves its threads little to do. Past these
// limits, which were measured on an H100, two launches are as fast.
std::optional<Holding> holding_for(const Machine& machine, const Slabs& slabs, int64_t images,
                                   int64_t pixels) {
  std::optional<Holding> found;
  if (slabs.groups > kMostHeldGroups) return found;
  for (int cluster = 1; cluster <= machine.target->largest_cluster; cluster *= 2) {
    const auto held_by = [&](int threads) {
      return slabs.rows(threads) == 0 ? INT64_MAX
                                      : blocks_of(blocks_of(pixels, cluster), slabs.rows(threads));
    };
    if (cluster > 1 && images * slabs.count() * cluster > machine.multiprocessors()) break;
    const int threads = held_by(kSlabThreads) <= 3 ? kSlabThreads : 2 * kSlabThreads;
    if (held_by(threads) > (cluster > 1 ? 8 : 12)) continue;
    found = {cluster, threads, static_cast<int>(held_by(threads))};
    if (found->held <= 3 || images * slabs.count() * cluster > machine.multiprocessors() / 2) break;
  }
  return found;
}

Slabs slabs_of(const GroupNorm& norm, int least_bytes) {
  return {norm.input, widest_lanes({norm.input, norm.epilogue.result}, norm.input.layout.size(2)), norm.width,
          least_bytes};
}

// The cells' means or variances, as an image.
Slabs cell_slabs(const GroupNorm& norm, int field) {
  const Layout& both = norm.cells->layout;
  const Size cells = both.size(2);
  const Shape shape{norm.input.layout.size(0), floor_div(norm.input.layout.size(1), kCellPixels), cells};
  const View view = norm.cells->with(reshape(slice(both, 0, field, 1).value(), shape).value());
  return {view, widest_lanes({view}, cells), norm.width / norm.cell_width(), kLineBytes};
}

Slabs measured_slabs(const GroupNorm& norm) {
  return norm.cells ? cell_slabs(norm, 0) : slabs_of(norm, kLineBytes);
}

// With cells, it reads one element of each group from the input.
Footprint footprint_of_moments(const GroupNorm& norm, const View& moments) {
  return norm.cells ? Footprint()
                          .read(*norm.cells)
                          .read(norm.input, moments.layout.size(0) * moments.layout.size(1))
                          .write(moments)
                    : Footprint().read(norm.input).write(moments);
}

void render_slabs(Writer& writer, const GroupNorm& norm, const Slabs& slabs) {
  writer.constant("groups", slabs.groups);
  writer.constant("group_width", slabs.group_width);
  writer.constant("slabs", slabs.count());
  writer.lanes(slabs.lanes);
  writer.size_function("pixels", slabs.input.layout.size(1));
  writer.load_function("input", slabs.input, kPixelAt, slabs.lanes);
  writer.load_function("element", norm.input, kPixelAt, 1);
  writer.function("float origin(Index image, Index group)",
                  {formatted("return widen(element(image, 0, group * {}).lane[0]);", norm.width)});
}

void render_scaling(Writer& writer, const GroupNorm& norm, int lanes) {
  writer.typed("float", "epsilon", literal(norm.epsilon, DType::F32));
  writer.flag("fetches_once", std::ranges::none_of(norm.epilogue.operands, [](const View& view) {
                return varies_along(view.layout, 1);
              }));
  render_epilogue(writer, norm.epilogue, kPixelAt, lanes);
}

void render_chunks(Writer& writer, const GroupNorm& norm, const Slabs& slabs) {
  render_slabs(writer, norm, slabs);
  writer.size_function("chunks", slabs.chunks(norm.machine));
}

Resources resources_of_chunks(const GroupNorm& norm, const Slabs& slabs) {
  return {norm.input.layout.size(0) * slabs.chunks(norm.machine) * slabs.count(), kSlabThreads,
          8 * (static_cast<int>(slabs.groups) + kSlabThreads * slabs.lanes), 1, 2};
}

Variant held_group_norm(const GroupNorm& norm, const Slabs& slabs, const Holding& holding) {
  const int cluster = holding.cluster, threads = holding.threads;
  const int shared_bytes = 16 + static_cast<int>(slabs.groups) * (16 * cluster + 8 + 2 * 4 * threads / 32);
  return untuned(
      {cluster > 1 ? "norm/group_norm_sm90.cuh" : "norm/group_norm_held.cuh", "held_group_norm"},
      "held_group_norm", Footprint().read(norm.input).finish(norm.epilogue),
      {norm.input.layout.size(0) * slabs.count() * cluster, threads, shared_bytes, cluster, 512 / threads},
      [=](Writer& writer) {
        writer.alias("Cluster", cluster > 1 ? formatted("MomentCluster<{}>", cluster) : "NoCluster");
        writer.constant("held", std::max(holding.held, 1));
        render_slabs(writer, norm, slabs);
        render_scaling(writer, norm, slabs.lanes);
      })[0];
}

}  // namespace

int GroupNorm::cell_width() const {
  // With less, the input is still in L2, and reading it costs no more than measuring it in an epilogue.
  constexpr int64_t kFewestElements = int64_t{8} << 20;
  const Shape shape = input.layout.shape();
  if (width % 2 != 0 || !divisible(shape[1], kCellPixels) || product(shape).max() < kFewestElements ||
      holding_for(machine, slabs_of(*this, kSectorBytes), 1, shape[1].max()))
    return 0;
  const int64_t columns = std::gcd(width, 32);
  const View means{.layout = dense({1, 1, floor_div(shape[2], columns)})};
  const Slabs slabs(means, widest_lanes({means}, means.layout.size(2)), width / columns, kLineBytes);
  return slabs.rows() > 0 ? static_cast<int>(columns) : 0;
}

Shape GroupNorm::moments_shape() const {
  return {input.layout.size(0), floor_div(input.layout.size(2), width), measured_slabs(*this).chunks(machine),
          4};
}

std::shared_ptr<const Problem> GroupNorm::apply(const View& moments) const {
  const Slabs slabs = slabs_of(*this, kLineBytes);
  return untuned({"norm/group_norm.cuh", "group_norm"}, "group_norm",
                 Footprint().read(input).read(moments).finish(epilogue), resources_of_chunks(*this, slabs),
                 [norm = *this, slabs, moments](Writer& writer) {
                   writer.size_function("stored_chunks", moments.layout.size(2));
                   writer.load_function("stored", moments, kChunkAt, 4);
                   render_scaling(writer, norm, slabs.lanes);
                   render_chunks(writer, norm, slabs);
                 })[0]
      .problem;
}

GroupMoments::GroupMoments(GroupNorm of, View result)
    : Problem({"norm/group_norm.cuh", "group_moments"}, "group_moments", footprint_of_moments(of, result)),
      norm(std::move(of)),
      moments(std::move(result)) {}

Resources GroupMoments::resources(const Candidate& /*candidate*/) const {
  return resources_of_chunks(norm, measured_slabs(norm));
}

Rendered GroupMoments::render(const Candidate& candidate, const Hints& hints) const {
  Writer writer(*this, candidate, hints);
  const Slabs slabs = measured_slabs(norm);
  if (norm.cells) writer.load_function("variance", cell_slabs(norm, 1).input, kPixelAt, slabs.lanes);
  writer.flag("reads_cells", norm.cells.has_value());
  writer.write_function(moments, kChunkAt, 4);
  render_chunks(writer, norm, slabs);
  return writer.finish();
}

Variants lower_group_norm(const ir::op::Normalize& op, const NodeContext& context) {
  const Shape& shape = context.node->shape;
  if (op.kind != ir::op::Normalize::Kind::Standard || shape.size() != 4 || op.axes != std::vector{1, 3} ||
      !(shape[2] * shape[3]).is_constant() || !has_tiled_kernels(context.inputs[0].dtype) ||
      context.epilogue.live)
    return {};
  const std::vector<std::vector<int>> by_channel{{0}, {1}, {2, 3}};
  GroupNorm norm{context.machine, context.inputs[0].regrouped(by_channel),
                 context.epilogue.regrouped(by_channel), shape[3].constant(), op.epsilon};
  // The result is channels-last, and a transposing copy costs far less than reading the input across its
  // rows.
  const Axis& channels = norm.input.layout.axes[2];
  const bool is_turned = channels.size() != 1 || channels[0].stride != 1;
  const View given =
      std::exchange(norm.input, is_turned ? norm.input.with(dense(norm.input.layout.shape())) : norm.input);
  if (slabs_of(norm, kLineBytes).rows() == 0 ||
      (is_turned && (shape[2] * shape[3] == 1 || product(shape).max() < kFewestTurned)))
    return {};
  if (is_turned) norm.input = context.copy(given, norm.input.layout);

  const Size& pixels = shape[1];
  const Slabs narrow = slabs_of(norm, kSectorBytes);
  Variants variants;
  Condition is_larger;
  for (const int64_t limit : {int64_t{256}, int64_t{1024}, int64_t{4096}, pixels.max()}) {
    // A range that covers less than a doubling is not worth a kernel.
    if (limit < pixels.min() || (limit != pixels.max() && limit * 2 > pixels.max())) continue;
    const auto holding = holding_for(norm.machine, narrow, std::max<int64_t>(shape[0].min(), 1), limit);
    if (!holding) break;
    variants.push_back({held_group_norm(norm, narrow, *holding).problem, is_larger & at_most(pixels, limit)});
    is_larger = at_least(pixels, limit + 1);
  }
  if (is_larger.never()) return variants;

  const View moments = context.allocate(DType::F32, dense(norm.moments_shape()));
  context.emit({{std::make_shared<GroupMoments>(norm, moments), is_larger}}, moments);
  variants.push_back({norm.apply(moments), is_larger});
  return variants;
}

}  // namespace ingot::codegen
