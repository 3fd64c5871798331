// What reading and writing by indices share.
#pragma once

#include "import/composites/composites.h"

namespace ingot::importer {

// NumPy's x[i, :, j], taken apart. A mask counts as the coordinates of its true elements.
struct Indexing {
  Axes order;                  // of x's axes: those with an index first
  std::vector<Value> indices;  // for those
  Shape shape;                 // of each index
  int place = 0;               // where the result has that shape among the other axes
};
Indexing indexing_of(const Value& x, const std::vector<Value>& indices);

inline bool is_mask(const Value& index) { return index->dtype == DType::Bool || index->dtype == DType::U8; }
// As I64 within `size`. One that is out of range is an error of the run.
Value checked_indices(const Value& indices, const Size& size, bool wrap_negative);

}  // namespace ingot::importer
