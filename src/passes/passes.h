// Graph to graph. pipeline.cpp gives the order; each pass's file says what it does.
#pragma once

#include <functional>
#include <optional>
#include <set>

#include "ir/graph.h"

namespace ingot::passes {

struct Precision {
  DType dtype = DType::F32;
  std::vector<std::string> keep_fp32;  // as in layer_patterns.h
};

struct Quantization {
  std::optional<DType> activations;  // F8 or Q8; without it, only weights are narrow
  std::optional<DType> weights;   // Q8, F8, or I32 for words of eight nibbles; without it, as they are given
  std::vector<std::string> kept;  // layers, as in layer_patterns.h
  // Runs a graph on the calibration data, and gives the greatest value of each element of its one output.
  std::function<std::vector<float>(const ir::Graph&)> measure;
};

// Sees the graph after each pass.
using Observer = std::function<void(const std::string& pass, const ir::Graph& graph)>;

// An output whose size along these axes depends on the data.
struct CountedOutput {
  int output = 0;
  std::vector<int> axes;
};

// What the target's kernels can do, where that decides the best form of the graph.
struct Abilities {
  bool folds_norms = false, has_halo_kernel = false, reads_transposed = false;
  bool has_int8 = true, narrows_attention = true;  // so that `cpu` rounds as the best target does
};

// The passes that every imported graph needs. They remove the dimensions that only importers may make.
std::vector<CountedOutput> legalize(ir::Graph& graph, const Observer& observe = nullptr);
void optimize(ir::Graph& graph, const std::optional<Precision>& precision,
              const std::optional<Quantization>& quantization, bool removes_padding,
              const Abilities& abilities, const Observer& observe = nullptr);

// For each output that it returns, it adds an output "<name>.shape" at the end, in the same order.
std::vector<CountedOutput> bound_counted(ir::Graph& graph);
void pack_jagged(ir::Graph& graph);
void simplify(ir::Graph& graph);
void recognize_attention(ir::Graph& graph);
void recognize_norms(ir::Graph& graph);
void recognize_gelu(ir::Graph& graph);
void hoist_slices(ir::Graph& graph);
void transpose_linears(ir::Graph& graph);
void sink_views(ir::Graph& graph);
void absorb_padding(ir::Graph& graph);
void gather_within_rows(ir::Graph& graph);
void narrow_indices(ir::Graph& graph);
void merge_duplicates(ir::Graph& graph);
void fold_batch_norm(ir::Graph& graph, const std::optional<Precision>& precision);
void absorb_scales(ir::Graph& graph, const std::optional<Precision>& precision);
void merge_parallel_matmuls(ir::Graph& graph);
void split_gated_matmuls(ir::Graph& graph);
void check_kept_layers(const ir::Graph& graph, std::string_view option,
                       const std::vector<std::string>& patterns);
// Returns the layers in which it made a 16-bit store, for the last two passes.
std::set<std::string> convert_precision(ir::Graph& graph, const Precision& precision);
void multiply_levels(ir::Graph& graph, bool has_int8);
void widen_narrow_convolutions(ir::Graph& graph, bool has_halo_kernel);
void expand_short_products(ir::Graph& graph);
void fold_input_scales(ir::Graph& graph);
void fold_norm_scales(ir::Graph& graph);
void fuse_pointwise(ir::Graph& graph);
void fuse_attention_masks(ir::Graph& graph);
void remove_padding(ir::Graph& graph);
void propagate_faults(ir::Graph& graph);
void fuse_concatenations(ir::Graph& graph);
void split_over_parts(ir::Graph& graph);
void lift_views(ir::Graph& graph);
void derive_layouts(ir::Graph& graph);
void fuse_epilogues(ir::Graph& graph);
void hoist_rolls(ir::Graph& graph);
void fold_upsampling(ir::Graph& graph);
void nest_concatenations(ir::Graph& graph);
void quantize_activations(ir::Graph& graph, const Quantization& quantization);
void quantize_attention(ir::Graph& graph, const Quantization& quantization);
void quantize_weights(ir::Graph& graph, const Quantization& quantization);
void round_before_tests(ir::Graph& graph, const std::set<std::string>& narrowed);
void check_overflow(ir::Graph& graph, const std::set<std::string>& narrowed);

}  // namespace ingot::passes
