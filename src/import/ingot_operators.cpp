// Ingot's own operators, which python/ingot/_operators.py declares to PyTorch.
#include <map>

#include "import/aten_table.h"

namespace ingot::importer {
namespace {

Value attention(Op op) {
  const AttentionOptions options{{op["before"].integer(), op["after"].integer(), op["from_end"].flag()},
                                 op["mask"].tensor_or_null(),
                                 op["bias"].tensor_or_null(),
                                 op["scale"].optional_number(),
                                 op["softcap"].optional_number(),
                                 op["layout"].tensor_or_null(),
                                 op["block_size"].integer()};
  const Value &q = op["q"].tensor(), &k = op["k"].tensor(), &v = op["v"].tensor();
  if (op["offsets"].is_none()) return dense_attention(q, k, v, options);
  return packed_attention(
      q, k, v, {op["offsets"].tensor(), op["kv_offsets"].tensor_or_null(), op["max_length"].optional_size()},
      options);
}

Value pool(Op op) {
  static const std::map<std::string, Reduction> kKinds{
      {"sum", Reduction::Sum}, {"mean", Reduction::Mean}, {"min", Reduction::Min}, {"max", Reduction::Max}};
  const auto kind = kKinds.find(op["reduction"].text());
  if (kind == kKinds.end())
    refuse("the reduction is '{}'; give 'sum', 'mean', 'min' or 'max'", op["reduction"].text());
  return pool_sequences(kind->second, op["values"].tensor(), op["offsets"].tensor());
}

}  // namespace

Table ingot_rows() {
  return {
      {"attention", [](Op op) { return attention(op); }},
      {"to_padded",
       [](Op op) {
         return to_padded(op["values"].tensor(), op["offsets"].tensor(), op["length"].size(),
                          op["padding"].number());
       }},
      {"from_padded",
       [](Op op) { return from_padded(op["padded"].tensor(), op["offsets"].tensor(), op["tokens"].size()); }},
      {"pool", [](Op op) { return pool(op); }},
  };
}

}  // namespace ingot::importer
