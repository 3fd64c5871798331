#pragma once

#include <algorithm>
#include <cstdint>

#include "base/parallel.h"

namespace ingot::reference {

// So many elements are worth a task of their own.
constexpr int64_t kTaskElements = 1 << 15;

inline int64_t blocks_in(int64_t total, int64_t block) { return (total + block - 1) / block; }

// Calls body(first, count) in parallel over `total` items of `item_elements` each. The blocks do not depend
// on the number of cores, so neither do results.
template <class Body>
void for_each_block(int64_t total, int64_t item_elements, const Body& body) {
  const int64_t block = blocks_in(kTaskElements, std::max<int64_t>(item_elements, 1));
  parallel_for(blocks_in(total, block),
               [&](int64_t i) { body(i * block, std::min(block, total - i * block)); });
}

}  // namespace ingot::reference
