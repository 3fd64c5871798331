// One launch for several independent kernels, its parts. The grid's y index selects the part.
#pragma once

#include "codegen/render/writer.h"

namespace ingot::codegen {

// A candidate's config is a vector with a candidate for each part.
class Grouped : public Problem {
 public:
  using Parts = std::vector<std::shared_ptr<const Problem>>;
  explicit Grouped(Parts parts);

  Resources resources(const Candidate& candidate) const override;  // of one row of the grid
  Rendered render(const Candidate& candidate, const Hints& hints) const override;

 private:
  Parts parts_;
};

// What a part's arguments take at most in a grouped kernel's parameter.
int64_t parameter_bytes_of(const Problem& part);

}  // namespace ingot::codegen
