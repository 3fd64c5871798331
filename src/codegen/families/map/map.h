// Kernels in which each thread makes one vector of results: kernels/map/map.cuh.
#pragma once

#include "codegen/families/families.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {

constexpr Family kMap{"map/map.cuh", "map", false, Grouping::Light, 32};

// The lanes of such a kernel, where no vector may straddle a multiple of `unit` elements.
int map_lanes(const Epilogue& epilogue, const Size& unit);
// `value` renders the body of `value(i)`, which reads `inputs` and returns `lanes` elements.
Variants lower_map(const Family& family, std::string name, Footprint inputs, const Epilogue& epilogue,
                   int lanes, std::function<Names(Writer&)> value);

// What an epilogue starts from, if that can be computed at any width of vector.
struct Elements {
  Footprint inputs;
  Size unit;                                       // as in Inlined
  std::function<Names(Writer&, int lanes)> value;  // statements that return those from `i` on; may be empty
};

class Inlinable : public Described {
 public:
  Inlinable(const Variants& alone, Elements start, Epilogue end)
      : Described(alone), elements(std::move(start)), epilogue(std::move(end)) {}

  View inlined() const;  // what a reader can take in place of the stored result

  const Elements elements;  // without a value for pointwise work
  const Epilogue epilogue;
};

// What the epilogue makes of the elements, for a reader to compute. `inputs` is all that both read.
View inline_elements(const Footprint& inputs, const Elements& elements, const Epilogue& epilogue);
// As lower_map, but the problem is Inlinable. `extra` renders further members of its own kernel.
Variants lower_elements(std::string name, Elements elements, const Epilogue& epilogue, int lanes,
                        const std::function<void(Writer&)>& extra = nullptr);
bool is_transposed(const View& view);  // contiguous along an axis other than its last
// Empty unless the pointwise chain transposes an operand.
Variants lower_transpose(const std::string& name, const Epilogue& epilogue);

}  // namespace ingot::codegen
