#pragma once

#include <map>
#include <string>

namespace ingot::codegen {

// The files under kernels/, by path. The build embeds them.
const std::map<std::string, std::string>& kernel_headers();

}  // namespace ingot::codegen
