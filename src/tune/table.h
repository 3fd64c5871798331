// The choices that the tuner made on an H100 for common layers. They serve where nothing can be timed.
#pragma once

#include <string>

namespace ingot::tune {

// A candidate's name, or nothing.
std::string tabled_choice(const std::string& key);

}  // namespace ingot::tune
