// Kernels that work along some axes, with the tensor seen as [rows, length]: kernels/reduce/.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

class RowReduce : public Described {
 public:
  RowReduce(const Variants& kernel, ir::Reduction how, View rows, Epilogue end,
            std::optional<View> of_chunks = {})
      : Described(kernel),
        kind(how),
        input(std::move(rows)),
        epilogue(std::move(end)),
        totals(std::move(of_chunks)) {}

  const ir::Reduction kind;
  const View input;
  const Epilogue epilogue;
  const std::optional<View> totals;  // if its kernel reads these results of chunks, not the input
};

// In one launch, as a RowReduce. The epilogue's views have one axis.
Variants lower_reduce(const Machine& machine, ir::Reduction kind, const View& input,
                      const Epilogue& epilogue);
Variants lower_scan(const NodeContext& context, ir::Reduction kind, const View& input,
                    const Epilogue& epilogue);

// Few long rows would leave most of the GPU idle, so each is then cut into chunks.
struct Chunks {
  Condition pays;
  Size count, span;         // no chunk is empty
  int64_t most_totals = 0;  // rows times chunks, where it pays
};

// So that there are about `most_blocks`, each with at least `least_span` elements of `rows_each` rows.
Chunks chunks_of(const View& input, Condition pays, int64_t rows_each, int64_t most_blocks,
                 int64_t least_span, int64_t most_chunks);
// Emits a step that reduces each chunk, and returns its results as [rows, chunks].
View emit_totals(const NodeContext& context, ir::Reduction kind, const View& input, const Chunks& chunks);
// `split`, and with chunks, `chunks()` and `span()`.
void render_chunks(Writer& writer, const std::optional<Chunks>& chunks);
void render_reducer(Writer& writer, ir::Reduction kind, DType dtype);
// `lanes`, `rows()`, `length()` and `input(row, at)`, whose lanes lie along `axis`.
void render_rows(Writer& writer, const View& input, int lanes, int axis = 1);

// Whether neighbouring rows lie side by side.
inline bool lies_across(const View& rows) {
  return !rows.layout.axes[0].empty() && rows.layout.axes[0].back().stride == 1;
}
inline View transposed(const View& matrix) { return matrix.regrouped({{1}, {0}}); }
inline int64_t threads_to_fill(const Machine& machine) { return int64_t{machine.multiprocessors()} * 1024; }

}  // namespace ingot::codegen
