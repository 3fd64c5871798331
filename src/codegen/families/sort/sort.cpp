// Sorting and top-k: kernels/sort/. Top-k first shortens a long row to the best of each tile. What then fits
// a tile is sorted there, and anything longer by radix.
#include <algorithm>

#include "codegen/families/reduce/reduce.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr int kSortThreads = 256, kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kHeldEntries = 8, kUsualTile = kSortThreads * kHeldEntries;

// What one step hands to the next, as [rows, length].
struct Elements {
  View values;
  std::optional<View> positions;  // without them, each is still in its first place

  Size rows() const { return values.layout.size(0); }
  Size length() const { return values.layout.size(1); }
  int key_bits() const { return bits_of(values.dtype); }
};

// Where a step puts the first `count` elements of its order.
struct Destination {
  Epilogue positions;
  std::optional<View> values;
  Size count;
};

void render_keys(Writer& writer, const Elements& from, bool descending) {
  writer.alias("Key", from.key_bits() > 32 ? "u64" : "u32");
  writer.flag("descending", descending);
  writer.size_function("length", from.length());
  writer.load_function("input", from.values, {"row", "at"}, 1);
}

class SortLowering {
 public:
  SortLowering(const ir::op::Sort& op, const NodeContext& context)
      : op_(op),
        context_(context),
        groups_(rows_and_length(context.node->rank(), {op.axis})),
        elements_{context.inputs[0].regrouped(groups_)} {}

  Variants run() {
    if (elements_.length().max() > INT32_MAX)
      fail(ErrorKind::Compile, "it may sort {} elements, and the limit is {}; narrow the dynamic ranges",
           elements_.length().max(), INT32_MAX);
    while (elements_.length().max() > kUsualTile &&
           op_.count.max() <= std::min<int64_t>(kUsualTile, elements_.length().max() / 2))
      select();
    const Destination result{context_.epilogue.regrouped(groups_), std::nullopt, op_.count};
    if (elements_.length().max() <= (elements_.key_bits() > 32 ? 1 : 2) * kUsualTile)
      return sort_tiles(result);
    const int last = elements_.key_bits() - kDigitBits;
    for (int shift = 0; shift < last; shift += kDigitBits) {
      const Destination next = allocate(elements_.length(), elements_.length());
      hand_on(move_by_digit(shift, next), next);
    }
    return move_by_digit(last, result);
  }

 private:
  Destination allocate(const Size& length, const Size& count) const {
    const Layout layout = dense({elements_.rows(), length});
    return {{.value = DType::I64, .result = context_.allocate(DType::I32, layout)},
            context_.allocate(elements_.values.dtype, layout),
            count};
  }

  void emit(Variants variants, const View& result) const {
    for (Variant& variant : variants) variant.when = variant.when & at_least(op_.count, 1);
    context_.emit(std::move(variants), result);
  }

  void hand_on(Variants variants, const Destination& next) {
    emit(std::move(variants), next.positions.result);
    elements_ = {*next.values, next.positions.result};
  }

  // A kernel that moves elements. `footprint` and `members` have what is its own.
  Variants moving(const Family& family, const std::string& name, const Destination& to, Footprint footprint,
                  Resources resources, std::function<void(Writer&)> members) const {
    const Elements& from = elements_;
    footprint.read(from.values).finish(to.positions);
    if (from.positions) footprint.read(*from.positions);
    if (to.values) footprint.write(*to.values);
    return untuned(family, name, footprint, std::move(resources),
                   [=, descending = op_.descending, members = std::move(members)](Writer& writer) {
                     const Names at{"row", "at"};
                     render_keys(writer, from, descending);
                     writer.flag("keeps_values", to.values.has_value());
                     writer.size_function("count", to.count);
                     writer.function("i32 position(Index row, Index at)",
                                     {from.positions ? formatted("return {}.lane[0];",
                                                                 writer.load(*from.positions, at, 1))
                                                     : "return i32(at);"});
                     if (to.values) writer.write_function(*to.values, at, 1, 0, "keep");
                     render_epilogue(writer, to.positions, at, 1);
                     members(writer);
                   });
  }

  void select() {
    const View values = elements_.values;
    const Size length = elements_.length();
    const int held = power_of_two(blocks_of(length.max(), kSortThreads), 32), tile = held * kSortThreads;
    const auto kept_of = [&](const Size& all, const Size& count) {
      const Size full = floor_div(all, tile);
      return full * count + min(count, all - full * tile);
    };
    const Destination next =
        allocate(max(min(kept_of(length, op_.count), kept_of(length.max(), op_.count.max())), 0), op_.count);
    const int lanes = widest_lanes({values}, length);
    hand_on(moving({"sort/select.cuh", "select_from_tiles"}, "select", next, {},
                   {elements_.rows() * ceil_div(length, tile), kSortThreads, kSortThreads / 32 * 4},
                   [=](Writer& writer) {
                     writer.constant("held", held);
                     writer.constant("key_bits", bits_of(values.dtype));
                     writer.lanes(lanes);
                     writer.load_function("vector", values, {"row", "at"}, lanes);
                   }),
            next);
  }

  Variants sort_tiles(const Destination& to) const {
    const Size rows = elements_.rows();
    const int bits = elements_.key_bits(), entry_bytes = bits > 32 ? 16 : bits > 16 ? 8 : 4;
    const int tile = std::max(power_of_two(elements_.length().max(), 2 * kUsualTile), kHeldEntries);
    const int entries = std::max(tile, kUsualTile / 2);
    return moving(
        {"sort/tile.cuh", "sort_tiles"}, "sort", to, {},
        {ceil_div(rows, entries / tile), entries / kHeldEntries, entries * entry_bytes}, [=](Writer& writer) {
          writer.alias("Entry", bits > 32 ? "WideEntry" : formatted("PackedEntry<u{}>", 8 * entry_bytes));
          writer.constant("tile", tile);
          writer.size_function("rows", rows);
        });
  }

  Variants move_by_digit(int shift, const Destination& to) const {
    const Size rows = elements_.rows(), length = elements_.length();
    const int bytes = size_of(elements_.values.dtype), processors = context_.machine.multiprocessors();
    // Larger tiles write longer runs, and leave fewer counts to add up.
    const int held =
        (rows * length).max() > int64_t{processors} * kUsualTile ? 2 * kHeldEntries : kHeldEntries;
    const auto counters_bytes = [](int threads) { return 4 * (threads / 32 + (threads / 32 + 1) * kDigits); };
    const auto moving_bytes = [&](int threads) {
      return counters_bytes(threads) + threads * held * (4 + bytes);
    };
    const bool is_large = (rows * length).max() > int64_t{processors} * 2 * kUsualTile &&
                          moving_bytes(2 * kDigits) <= context_.machine.target->shared_bytes;
    const int threads = is_large ? 2 * kDigits : kDigits, tile = held * threads;
    // Every block reads the counts of all its row's chunks, so those must be few.
    const int most_chunks = (length.max() > int64_t{2} * processors * tile ? 2 : 1) * processors;
    const Size chunks = min(ceil_div(length, tile), most_chunks);
    const View counts = context_.allocate(
        DType::I32, dense({rows, min(blocks_of(length.max(), tile), most_chunks), kDigits}));
    const auto render_pass = [=](Writer& writer) {
      writer.constant("held", held);
      writer.size_function("chunks", chunks);
      // An argument, so that passes share a kernel.
      writer.function("u32 shift()", {formatted("return u32({});", writer.integer(shift))});
    };
    emit(untuned({"sort/radix.cuh", "count_digits"}, "count_digits",
                 Footprint().read(elements_.values).write(counts),
                 {rows * chunks, threads, counters_bytes(threads)},
                 [=, from = elements_, descending = op_.descending](Writer& writer) {
                   render_keys(writer, from, descending);
                   render_pass(writer);
                   writer.write_function(counts, {"row", "chunk", "digit"}, 1);
                 }),
         counts);
    return moving({"sort/radix.cuh", "move_by_digit"}, "move_by_digit", to, Footprint().read(counts),
                  {rows * chunks, threads, moving_bytes(threads)}, [=](Writer& writer) {
                    render_pass(writer);
                    writer.load_function("counted", counts, {"row", "chunk", "digit"}, 1);
                  });
  }

  const ir::op::Sort& op_;
  const NodeContext& context_;
  std::vector<std::vector<int>> groups_;
  Elements elements_;
};

}  // namespace

Variants lower_op(const ir::op::Sort& op, const NodeContext& context) {
  return SortLowering(op, context).run();
}

}  // namespace ingot::codegen
