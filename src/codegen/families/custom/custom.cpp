// A user's kernel: kernels/custom/custom.cuh.
#include "codegen/families/families.h"

namespace ingot::codegen {

Variants lower_op(const ir::op::Custom& op, const NodeContext& context) {
  if (const int most = context.machine.target->portable_shared_bytes;
      op.shared_bytes < 0 || op.shared_bytes > most)
    fail(ErrorKind::Compile, "{} asks for {} bytes of shared memory; the limit is {}", op.name,
         op.shared_bytes, most);
  if (op.blocks.max() < 1)
    fail(ErrorKind::Compile, "{} asks for {} blocks, but its result has elements; give it at least one",
         op.name, op.blocks);
  std::vector<View> inputs;
  for (const View& input : context.inputs) {
    const Layout plain = dense(input.layout.shape());
    inputs.push_back(input.buffer != View::kNoBuffer && input.layout == plain ? input
                                                                              : context.copy(input, plain));
  }
  const View& result = context.epilogue.result;
  const auto members = [=](Writer& writer) {
    Names statements;
    const auto declare = [&](const std::string& name, const View& view, bool is_written) {
      Names sizes;
      for (const Size& size : view.layout.shape()) sizes.push_back(formatted("i64({})", writer.size(size)));
      statements.push_back(
          formatted("[[maybe_unused]] auto* const {} = {};", name, writer.pointer(view, is_written)));
      if (!sizes.empty())
        statements.push_back(
            formatted("[[maybe_unused]] const i64 {}_shape[] = {{{}}};", name, join(sizes, ", ")));
    };
    for (size_t i = 0; i < inputs.size(); ++i) declare(formatted("x{}", i), inputs[i], false);
    declare("y", result, true);
    statements.push_back(op.code);
    writer.function("void run()", statements);
  };
  Variants variants = untuned({"custom/custom.cuh", "custom"}, "custom",
                              Footprint{.has_users_code = true}.read(inputs).write(result),
                              {op.blocks, op.threads, op.shared_bytes}, members);
  variants[0].when = at_least(op.blocks, 1);
  return variants;
}

}  // namespace ingot::codegen
