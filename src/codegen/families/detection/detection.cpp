// Non-maximum suppression and RoIAlign: kernels/detection/detection.cuh.
#include "codegen/families/map/map.h"

namespace ingot::codegen {

Variants lower_op(const ir::op::Suppress& op, const NodeContext& context) {
  constexpr int kFrontBytes = 32 * 48;  // the candidates that a warp settles; a byte for each box follows
  const int most = context.machine.target->portable_shared_bytes - kFrontBytes;
  const View &boxes = context.inputs[0], &classes = context.inputs[1];
  const Epilogue& epilogue = context.epilogue;
  const Size count = boxes.layout.size(1);
  if (count.max() > most) {
    fail(ErrorKind::Compile,
         "non-maximum suppression may get {} boxes, and takes at most {}; keep the best with topk first",
         count.max(), most);
  }
  const Resources resources{boxes.layout.size(0), std::max(power_of_two(count.max(), 1024), 32),
                            kFrontBytes + static_cast<int>(count.max())};
  return untuned({"detection/detection.cuh", "suppress"}, "suppress",
                 Footprint().read(context.inputs).finish(epilogue), resources, [=](Writer& writer) {
                   writer.alias("Number", computed_type(boxes.dtype));
                   writer.typed("Number", "threshold", literal(op.threshold, boxes.dtype));
                   writer.size_function("count", count);
                   writer.load_function("box", boxes, {"list", "i", "corner"}, 4);
                   writer.load_function("group", classes, {"list", "i"}, 1);
                   render_epilogue(writer, epilogue, {"list", "i"}, 1);
                 });
}

Variants lower_op(const ir::op::RoiAlign& op, const NodeContext& context) {
  const std::vector<View>& inputs = context.inputs;
  const DType dtype = inputs[0].dtype;
  const Size& channels = context.node->shape[3];
  const int lanes = map_lanes(context.epilogue, channels);
  return lower_map(
      {"detection/detection.cuh", "map"}, "roi_align", Footprint().read(inputs), context.epilogue, lanes,
      [=](Writer& writer) {
        writer.alias("Number", computed_type(dtype));
        writer.constant("rows", op.size[0]);
        writer.constant("columns", op.size[1]);
        writer.constant("samples", op.samples);
        writer.flag("aligned", op.aligned);
        writer.load_function("box", inputs[0], {"i", "corner"}, 4);
        writer.load_function("image", inputs[1], {"i"}, 1);
        writer.load_function("level", inputs[2], {"i"}, 1);

        const auto by_level = [&](const std::string& signature,
                                  const std::function<std::string(size_t, const View&)>& value) {
          Names statements;
          for (size_t level = 0; level < op.scales.size(); ++level) {
            const std::string test = level + 1 < op.scales.size() ? formatted("if (at == {}) ", level) : "";
            statements.push_back(formatted("{}return {};", test, value(level, inputs[3 + level])));
          }
          writer.function(signature, statements);
        };
        by_level("Config::Number scale(Index at)",
                 [&](size_t level, const View&) { return literal(op.scales[level], dtype); });
        by_level("Index height(Index at)",
                 [&](size_t, const View& view) { return writer.size(view.layout.size(1)); });
        by_level("Index width(Index at)",
                 [&](size_t, const View& view) { return writer.size(view.layout.size(2)); });
        by_level("auto feature(Index at, Index n, Index h, Index w, Index c)", [&](size_t, const View& view) {
          return formatted("widen_lanes({})", writer.load(view, {"n", "h", "w", "c"}, lanes));
        });
        return Names{
            formatted("return roi_align<Config>(*this, i / {0}, i % {0});", writer.size(divisor(channels)))};
      });
}

}  // namespace ingot::codegen
