// The forms in which other kernels compute what a kernel of this family would store.
#include "codegen/families/map/map.h"

namespace ingot::codegen {
namespace {

void add_statements(Names& statements, const Names& more) {
  statements.insert(statements.end(), more.begin(), more.end());
}

// It rounds as a store would, so a reader sees the same bits in both forms.
Names render_inlined(Writer& writer, const Elements& elements, const Epilogue& epilogue, int lanes) {
  Names statements, operands;
  if (elements.value) {
    statements = as_lambda("start", "", elements.value(writer, lanes));
    statements.emplace_back("const auto started = start();");
    operands.emplace_back("started.lane[lane]");
  }
  for (size_t i = 0; i < epilogue.operands.size(); ++i) {
    statements.push_back(
        formatted("const auto x{} = {};", i, writer.load(epilogue.operands[i].flattened(), {"i"}, lanes)));
    operands.push_back(formatted("widen(x{}.lane[lane])", i));
  }
  add_statements(statements, as_lambda("result", "[[maybe_unused]] int lane",
                                       epilogue.expr.empty() ? Names{"return started.lane[lane];"}
                                                             : render_expr(writer, epilogue.expr, operands,
                                                                           epilogue.result.dtype)));
  statements.push_back(formatted("const auto results = each_lane<{}>(result);", lanes));
  if (epilogue.overflow_fault != 0) {
    const std::string word = writer.error_word();
    statements.push_back(formatted("if (overflows_f16(results)) report_fault({}, {});", word,
                                   writer.integer(epilogue.overflow_fault)));
  }
  statements.push_back(
      formatted("return each_lane<{}>([&](int j) {{ return convert<{}>(results.lane[j]); }});", lanes,
                stored_type(epilogue.result.dtype)));
  return statements;
}

View view_of_inlined(Inlined inlined, DType dtype, const Shape& shape) {
  return {.dtype = dtype, .layout = dense(shape), .inlined = std::make_shared<Inlined>(std::move(inlined))};
}

}  // namespace

View inline_elements(const Footprint& inputs, const Elements& elements, const Epilogue& epilogue) {
  const auto render = [=](Writer& writer, int lanes) {
    return render_inlined(writer, elements, epilogue, lanes);
  };
  return view_of_inlined({inputs, elements.unit, render}, epilogue.result.dtype,
                         epilogue.result.layout.shape());
}

View Inlinable::inlined() const {
  Footprint inputs = footprint;
  std::erase_if(inputs.accesses, [](const Access& access) { return access.is_written; });
  return inline_elements(inputs, elements, epilogue);
}

Variants lower_elements(std::string name, Elements elements, const Epilogue& epilogue, int lanes,
                        const std::function<void(Writer&)>& extra) {
  // An epilogue that transposes an operand needs the kernel for that, which takes the elements as another.
  if (Epilogue chain = epilogue; elements.value && !chain.expr.empty()) {
    const Epilogue bare{.value = chain.value,
                        .result = {.dtype = chain.value.value(), .layout = chain.result.layout}};
    chain.operands.insert(chain.operands.begin(), inline_elements(elements.inputs, elements, bare));
    chain.value.reset();
    if (Variants turned = lower_transpose(name, chain); !turned.empty()) return turned;
  }
  const Variants alone =
      lower_map(kMap, std::move(name), elements.inputs, epilogue, lanes, [=](Writer& writer) {
        if (extra) extra(writer);
        return elements.value ? elements.value(writer, lanes) : Names{"return splat<lanes>(false);"};
      });
  return only<Inlinable>(alone, std::move(elements), epilogue);
}

View inline_concatenation(const std::vector<View>& parts, int axis, const Shape& shape) {
  // Each part as a matrix, whose rows are joined.
  const std::vector<View> matrices = transformed(parts, [&](const View& part) {
    return part.regrouped({axis_range(0, axis), axis_range(axis, part.layout.rank())});
  });
  int unit = 8;
  for (const View& matrix : matrices) {
    while (!divisible(matrix.layout.size(1), unit)) unit /= 2;
  }
  const auto render = [=](Writer& writer, int lanes) {
    const std::string width = writer.size(divisor(product({shape.begin() + axis, shape.end()})));
    Names statements{formatted("[[maybe_unused]] Index row = i / {0}, at = i % {0};", width)};
    for (size_t i = 0; i + 1 < matrices.size(); ++i) {
      const std::string length = writer.size(matrices[i].layout.size(1));
      statements.push_back(
          formatted("if (at < {}) return {};", length, writer.load(matrices[i], {"row", "at"}, lanes)));
      statements.push_back(formatted("at -= {};", length));
    }
    statements.push_back(formatted("return {};", writer.load(matrices.back(), {"row", "at"}, lanes)));
    return statements;
  };
  const int sizes = static_cast<int>(parts.size()) + 1;
  return view_of_inlined({Footprint{.integers = sizes}.read(parts), unit, render}, parts[0].dtype, shape);
}

}  // namespace ingot::codegen
