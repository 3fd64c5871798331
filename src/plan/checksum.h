#pragma once

#include <string>
#include <string_view>

namespace ingot::plan {

// XXH64 with seed 0, as 16 hexadecimal digits. It finds damage at the speed of memory; it stops no forger.
std::string checksum(std::string_view bytes);

}  // namespace ingot::plan
