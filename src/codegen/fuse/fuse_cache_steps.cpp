// A write to a cache computes the pointwise work that it stores, such as a rotary embedding. On Hopper,
// attention of one query over a cache does all that comes between it and its projections: that work, the same
// on its queries, an RMS norm of each head, and the writes.
#include <algorithm>

#include "codegen/families/attention/decode.h"
#include "codegen/families/map/map.h"
#include "codegen/families/norm/row_norm.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

bool is_by_head(const View& view, const NormOfRows& norm) {
  const Size size = view.layout.size(3);
  return size == norm.input.layout.size(1) && is_vector(view.layout, 3, static_cast<int>(size.constant()));
}

class CacheFuser {
 public:
  explicit CacheFuser(Program& program) : program_(program), uses_(program) {}

  void run() {
    for (size_t i = 0; i < program_.steps.size(); ++i) {
      const auto* kernel =
          program_.steps[i].variants.empty() ? nullptr : program_.steps[i].variants[0].as<FastAttention>();
      if (kernel != nullptr && suits_decoding(kernel->attention) && is_state(kernel->attention.inputs[1]))
        fuse_decoding(i, {kernel->attention});
    }
    for (Step& step : program_.steps) {
      const auto* write = step.as<Overwrite>();
      if (write == nullptr) continue;
      Slices slices = *write;
      slices.updates = computed_in(step, slices.updates, false);
      step.variants[0].problem = std::make_shared<Overwrite>(slices);
    }
  }

 private:
  bool is_state(const View& view) const { return program_.buffers[view.buffer].is_state; }

  // The view, inlined if a light step writes it for this reader alone. That step is then dropped.
  View computed_in(Step& reader, const View& view, bool takes_norms) {
    const int buffer = view.buffer;
    if (buffer == View::kNoBuffer || view.is_weight || is_state(view) || uses_.is_output[buffer] ||
        uses_.writers[buffer].size() != 1 || uses_.readers[buffer].size() != 1)
      return view;
    const auto is_there = [&](const Access& access) { return access.view.buffer == buffer; };
    Step& writer = program_.steps[uses_.writers[buffer][0]];
    const Size elements = product(writer.result.layout.shape());
    if (std::ranges::count_if(reader.variants[0].problem->footprint.accesses, is_there) != 1 ||
        view.layout.distinct_elements() != elements)
      return view;
    std::optional<View> inlined;
    const auto is_dense = [&](const Epilogue& end) {
      return !end.live && end.result.flattened().layout == dense({elements});
    };
    if (const auto* map = writer.as<Inlinable>(); map != nullptr && is_dense(map->epilogue))
      inlined = map->inlined();
    if (const auto* norm = writer.as<RowNorm>();
        takes_norms && norm != nullptr && is_dense(norm->epilogue) && is_by_head(view, *norm))
      inlined = inline_across_lanes(*norm);
    if (!inlined) return view;
    ir::add_layers(reader.layers, writer.layers);
    writer.variants.clear();
    return inlined->with(view.layout);
  }

  // The step that writes one row of the keys or values, with its views turned to have their axes.
  std::optional<Slices> write_of(size_t attention, View read) const {
    const std::vector<size_t>& writers = uses_.writers[read.buffer];
    const auto* write = writers.size() == 1 ? program_.steps[writers[0]].as<Overwrite>() : nullptr;
    const auto is_sooner = [&](size_t reader) { return reader > writers[0] && reader < attention; };
    if (write == nullptr || write->indices.layout.size(0) != 1 || write->data.layout.rank() != 4 ||
        std::ranges::any_of(uses_.readers[read.buffer], is_sooner))
      return std::nullopt;
    if (repeats_of(read) > 1) read.layout.axes[1].pop_back();
    Slices slices = *write;
    if (slices.op.axis == 1) {
      for (View* view : {&slices.data, &slices.updates}) *view = view->regrouped({{0}, {2}, {1}, {3}});
      slices.op.axis = 2;
    }
    return slices.op.axis == 2 && slices.data == read ? std::optional(slices) : std::nullopt;
  }

  void fuse_decoding(size_t index, Decoding decoding) {
    Step& step = program_.steps[index];
    std::vector<View>& inputs = decoding.attention.inputs;
    const std::optional<Slices> key = write_of(index, inputs[1]), value = write_of(index, inputs[2]);
    const bool writes = key && value && inputs[1].buffer != inputs[2].buffer &&
                        key->indices == value->indices && key->op == value->op &&
                        repeats_of(inputs[1]) == repeats_of(inputs[2]);
    for (Slices slices : writes ? std::vector{*key, *value} : std::vector<Slices>{}) {
      Step& write = program_.steps[uses_.writers[slices.data.buffer][0]];
      slices.updates = computed_in(write, slices.updates, true);
      decoding.writes.push_back(slices);
      ir::add_layers(step.layers, write.layers);
      write.variants.clear();
    }
    inputs[0] = computed_in(step, inputs[0], true);
    const ir::op::Attention& op = decoding.attention.op;
    decoding.reads_early = (writes || (inputs[1].is_settled() && inputs[2].is_settled())) &&
                           (!op.band.placed || inputs[op.place_input()].is_settled());
    step.variants = {{decode_attention(decoding)[0].problem, has_elements(step.result)}};
  }

  Program& program_;
  const Uses uses_;
};

}  // namespace

void fuse_cache_steps(Program& program) {
  if (!program.states.empty()) CacheFuser(program).run();
}

}  // namespace ingot::codegen
