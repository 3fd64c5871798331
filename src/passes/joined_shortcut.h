// A 1 x 1 convolution whose epilogue adds another's result, as a residual block adds its projected shortcut,
// is one convolution of both inputs side by side. The shortcut is then never stored.
#pragma once

#include "passes/rewrite.h"

namespace ingot::passes {

struct JoinedShortcut {
  ir::Value shortcut;
  std::array<ir::Value, 2> factors;  // for the filters of the layer and of the shortcut, in fp32
  ir::Value layer;                   // with the epilogue that the joint sum needs
};

std::optional<JoinedShortcut> joined_shortcut(const ir::Value& layer, const Users& users);

}  // namespace ingot::passes
