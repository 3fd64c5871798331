#pragma once

#include "codegen/render/writer.h"

namespace ingot::codegen {

// Statements that end by returning the expression's value. `result` is the type that it will be rounded to.
Names render_expr(Writer& writer, const ir::Expr& expr, const Names& operands, DType result);

// Renders `fetch` and `epilogue`. `staged`, if given, adds a parameter of that name to `epilogue`, and has
// for each operand its member of that struct, or nothing to fetch it as usual. The `prefix` goes before their
// names.
void render_expression(Writer& writer, const Epilogue& epilogue, const Names& coordinates, int lanes,
                       const Names* staged = nullptr, const std::string& prefix = "");
// The same, and `write`.
void render_epilogue(Writer& writer, const Epilogue& epilogue, const Names& coordinates, int lanes);
// `name(column)` loads an element of each view. A spare lane keeps the vector from being empty.
void render_columns(Writer& writer, const std::string& name, const std::vector<View>& views);

// Whether an operand of [batch, rows, columns] is floats that vary by column alone.
bool is_column_operand(const View& view);

// The most lanes, of 16 bytes at most, that divide `unit` and are a vector along each view's last axis.
int widest_lanes(const std::vector<View>& views, const Size& unit, int most = 8);

}  // namespace ingot::codegen
