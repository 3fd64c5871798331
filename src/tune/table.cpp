#include "tune/table.h"

#include <map>
#include <sstream>

namespace ingot::tune {

// The files of src/tune/tables, by name. A line is a key up to its semicolon, and then the choice.
const std::map<std::string, std::string>& embedded_tables();

std::string tabled_choice(const std::string& key) {
  static const auto kChoices = [] {
    std::map<std::string, std::string> choices;
    std::istringstream lines(embedded_tables().at("sm_90.txt"));
    for (std::string line; std::getline(lines, line);) {
      if (const size_t end = line.find("; "); end != std::string::npos)
        choices[line.substr(0, end)] = line.substr(end + 2);
    }
    return choices;
  }();
  const auto found = kChoices.find(key.substr(0, key.find(';')));
  return found == kChoices.end() ? "" : found->second;
}

}  // namespace ingot::tune
