// The small kernels around packed tensors: checking offsets, and searching them.
#include "codegen/families/map/map.h"

namespace ingot::codegen {

Variants lower_op(const ir::op::CheckOffsets& op, const NodeContext& context) {
  constexpr Family kCheck{"indexed/offsets.cuh", "check_offsets", false, Grouping::Light, 32};
  constexpr int kThreads = 256;
  const auto shown = [](const Size& size) { return size.is_constant() ? formatted(" of {}", size) : ""; };
  const int outside =
      context.fault("an offset is outside the tokens; offsets must lie between 0 and the number of tokens" +
                    shown(op.rows));
  const int decreases = context.fault("the offsets decrease; each must be at least the one before it");
  const int too_long =
      context.fault("a sequence is above the stated maximum length" + shown(op.longest) + "; raise that");
  const View &offsets = context.inputs[0], &result = context.epilogue.result;
  return untuned(
      kCheck, "check_offsets", Footprint{.integers = 7}.read(offsets).write(result),
      {1, kThreads, kThreads / 32 * 8}, [=](Writer& writer) {
        const auto fault_if = [&](const std::string& condition, int code) {
          return formatted("if ({}) return {};", condition, writer.integer(code));
        };
        writer.size_function("count", result.layout.size(0));
        writer.load_function("offset", offsets, {"i"}, 1);
        writer.function("u32* error_word()", {formatted("return {};", writer.error_word())});
        writer.function(
            "i64 fault(i64 previous, i64 offset)",
            {fault_if("previous < 0 || offset < 0 || offset > " + writer.integer(op.rows), outside),
             formatted("if (previous > {}) return 0;", writer.integer(op.rows)),
             fault_if("offset < previous", decreases),
             fault_if("offset - previous > " + writer.integer(op.longest), too_long), "return 0;"});
        writer.write_function(result, {"i"}, 1);
      });
}

Variants lower_op(const ir::op::Search& /*op*/, const NodeContext& context) {
  const std::vector<View>& inputs = context.inputs;
  return lower_map(kMap, "search", Footprint().read(inputs), context.epilogue, 1, [=](Writer& writer) {
    return Names{formatted("const auto value = {}.lane[0];", writer.load(inputs[1].flattened(), {"i"}, 1)),
                 formatted("return splat<1>(i64(count_leading<Index>({}, [&](Index at) {{ return {}.lane[0] "
                           "<= value; }})));",
                           writer.size(inputs[0].layout.size(0)), writer.load(inputs[0], {"at"}, 1))};
  });
}

}  // namespace ingot::codegen
