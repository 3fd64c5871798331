// The small kernels around packed tensors: checking offsets, and searching them.
#include "codegen/map.h"

namespace ingot::codegen {

Variants lower_check_offsets(const Site& site) {
  constexpr int kThreads = 256;
  const auto& check = *site.node->as<ir::op::CheckOffsets>();
  Writer writer;
  const auto fault_if = [&](const std::string& condition, const std::string& message) {
    return formatted("if ({}) return {};", condition, writer.integer(site.fault(message)));
  };
  const auto shown = [](const Size& size) { return size.is_constant() ? formatted(" of {}", size) : ""; };
  writer.size_function("count", site.node->shape[0]);
  writer.load_function("offset", site.inputs[0], {"i"}, 1);
  writer.function("u32* error_word()", {formatted("return {};", writer.error_word())});
  writer.function(
      "i64 fault(i64 previous, i64 offset)",
      {fault_if(formatted("previous < 0 || offset < 0 || offset > {}", writer.integer(check.rows)),
                "an offset is outside the tokens; offsets must lie between 0 and the number of tokens" +
                    shown(check.rows)),
       formatted("if (previous > {}) return 0;", writer.integer(check.rows)),
       fault_if("offset < previous", "the offsets decrease; each must be at least the one before it"),
       fault_if("offset - previous > " + writer.integer(check.longest),
                "a sequence is above the stated maximum length" + shown(check.longest) + "; raise that"),
       "return 0;"});
  writer.write_function(site.finish.result, {"i"}, 1);
  return only(
      writer.finish({"check_offsets", "offsets.cuh", "check_offsets", 1, kThreads, kThreads / 32 * 8}));
}

Variants lower_search(const Site& site) {
  Writer writer;
  const std::string value = writer.load(site.inputs[1].flattened(), {"i"}, 1);
  return finish_map(
      writer, "search", "map.cuh", site.finish, 1,
      {formatted("const auto value = {}.lane[0];", value),
       formatted(
           "return splat<1>(i64(count_leading<Index>({}, [&](Index at) {{ return {}.lane[0] <= value; }})));",
           writer.size(site.inputs[0].layout.size(0)), writer.load(site.inputs[0], {"at"}, 1))});
}

}  // namespace ingot::codegen
