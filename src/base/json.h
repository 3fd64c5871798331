// What the JSON of a plan and that of a stored graph have in common.
#pragma once

#include <nlohmann/json.hpp>
#include <utility>

#include "base/condition.h"
#include "base/format.h"

namespace ingot {

using Json = nlohmann::json;

// The library itself would wrap a number that is too large, and cut off a fraction.
template <class T>
T integer_of(const Json& json) {
  const bool fits = json.is_number_unsigned()
                        ? std::in_range<T>(json.get<uint64_t>())
                        : json.is_number_integer() && std::in_range<T>(json.get<int64_t>());
  if (!fits)
    fail(ErrorKind::File, "it has a {} where an integer of {} bits belongs", json.type_name(), 8 * sizeof(T));
  return json.get<T>();
}

inline std::string dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// A struct's `fields` calls field(key, member) for each member that is stored, and so serves both reading and
// writing. INGOT_FIELDS stores members under their own names, so one that is renamed must keep its key with
// `field`.
#define INGOT_FIELD(member) field(#member, object.member);
#define INGOT_FIELDS(...) NLOHMANN_JSON_PASTE(INGOT_FIELD, __VA_ARGS__)

void fields(auto& field, Symbol& object) { INGOT_FIELDS(name, min, max); }

void fields(auto& field, Guard& guard) {
  field("margin", guard.condition.margin);
  field("text", guard.text);
}

}  // namespace ingot
