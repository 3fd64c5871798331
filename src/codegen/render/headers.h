// The files under kernels/, which the build embeds.
#pragma once

#include "plan/plan.h"

namespace ingot::codegen {

const std::map<std::string, std::string>& kernel_headers();  // by path
// Those that a kernel may reach. The views are of whole strings, so each ends in a null.
std::map<std::string_view, std::string_view> headers_of(const plan::Kernel& kernel);
// These change whenever one of the headers does, and so outdate what was cached.
const std::string& kernel_headers_checksum();
std::string checksum_of_headers(const plan::Kernel& kernel);

}  // namespace ingot::codegen
