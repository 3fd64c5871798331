#pragma once

#include <algorithm>
#include <vector>

namespace ingot {

template <class List, class T>
bool contains(const List& list, const T& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

// The function's result for each element, in order.
template <class List, class Function>
auto transformed(const List& list, const Function& function) {
  std::vector<std::decay_t<decltype(function(*list.begin()))>> results;
  results.reserve(list.size());
  for (const auto& element : list) results.push_back(function(element));
  return results;
}

}  // namespace ingot
