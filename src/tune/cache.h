// A content-addressed store that processes can share. A damaged or read-only cache costs time, nothing else.
#pragma once

#include <optional>
#include <string>

namespace ingot::tune {

// `shelf` names a folder.
std::optional<std::string> cache_get(const std::string& shelf, const std::string& key);
void cache_put(const std::string& shelf, const std::string& key, const std::string& value);

}  // namespace ingot::tune
