// Channels-last group norm: one launch where a cluster can hold all the pixels of its slab, else two.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

constexpr int kCellPixels = 16;  // the height of a cell: see kernels/matmul/sm90_norm.cuh

struct GroupNorm {
  Machine machine;
  View input;  // [images, pixels, channels], as are the epilogue's views
  Epilogue epilogue;
  int64_t width;  // the channels of a group
  double epsilon;
  // The moments of the input's cells, as [2, rows / kCellPixels, cells], if the kernel that wrote it stored
  // them.
  std::optional<View> cells;

  int cell_width() const;  // 0 unless it gains from such moments
  Shape moments_shape() const;
  // The second of two launches.
  std::shared_ptr<const Problem> apply(const View& moments) const;
};

// The first of two launches. It gives the moments of each chunk, from the input or from those of its cells.
class GroupMoments : public Problem {
 public:
  GroupMoments(GroupNorm of, View result);

  Resources resources(const Candidate& candidate) const override;
  Rendered render(const Candidate& candidate, const Hints& hints) const override;

  const GroupNorm norm;
  const View moments;
};

// Empty unless the node is a group norm, and its input is channels-last or worth making so.
Variants lower_group_norm(const ir::op::Normalize& op, const NodeContext& context);

}  // namespace ingot::codegen
