#include "runtime/weights.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/format.h"
#include "base/json.h"
#include "base/lists.h"
#include "base/types.h"
#include "runtime/layout.h"

namespace ingot::runtime {
namespace {

constexpr size_t kMostListed = 20;

std::string list(std::vector<std::string> items, std::string_view separator) {
  if (items.size() > kMostListed) {
    const size_t rest = items.size() - kMostListed;
    items.resize(kMostListed);
    items.push_back(formatted("and {} more", rest));
  }
  return join(items, separator);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter == b[j] ? 0 : 1)});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

std::string describe_unknown(const std::string& name, const std::map<std::string_view, size_t>& known) {
  if (known.empty()) return formatted("'{}' is unknown (the model has no weights to set)", name);
  std::pair<size_t, std::string_view> nearest{SIZE_MAX, ""};
  for (const auto& [each, index] : known) nearest = std::min(nearest, {edit_distance(name, each), each});
  return formatted("'{}' is unknown (the nearest name is '{}')", name, nearest.second);
}

bool is_same(const WeightValue& a, const WeightValue& b) {
  return a.is_set() && b.is_set() && a.dtype() == b.dtype() && a.shape() == b.shape() && a.has_same_bytes(b);
}

void refuse_dropped(const plan::Plan& plan, const WeightUpdate& update) {
  const auto found = plan.metadata.find("dropped_weights");
  if (found == plan.metadata.end()) return;
  std::vector<std::string> names;
  for (const Json& name : Json::parse(found->second, nullptr, false)) {
    if (name.is_string() && update.contains(name.get<std::string>()))
      names.push_back(formatted("'{}'", name.get<std::string>()));
  }
  if (names.empty()) return;
  fail(ErrorKind::Weight,
       "cannot set {}: the model was compiled with drop_wide_weights, and has only the narrow form of these; "
       "compile it again with the new weights, or without that option",
       list(names, ", "));
}

}  // namespace

std::vector<WeightValue> match_weights(const plan::Plan& plan, const std::vector<WeightValue>& current,
                                       const WeightUpdate& update) {
  refuse_dropped(plan, update);
  const std::vector<plan::Weight>& declared = plan.weights;
  std::map<std::string_view, size_t> swappable, fixed;
  for (size_t i = 0; i < declared.size(); ++i) {
    for (const std::string& name : declared[i].names) (declared[i].swappable ? swappable : fixed)[name] = i;
  }

  std::vector<WeightValue> values(declared.size());
  std::vector<std::string_view> given_as(declared.size());
  std::vector<std::string> problems;
  for (const auto& [name, tensor] : update) {
    // An ONNX model's initializers mix its parameters with shapes, and all of them may be passed.
    if (fixed.contains(name) && is_same(tensor, current[fixed.at(name)])) continue;
    const auto found = swappable.find(name);
    if (found == swappable.end()) {
      // The search for the nearest name is slow, and only the first few are shown.
      problems.push_back(fixed.contains(name)            ? formatted("'{}' was fixed at compile time", name)
                         : problems.size() < kMostListed ? describe_unknown(name, swappable)
                                                         : "");
      continue;
    }
    const size_t index = found->second;
    const plan::Weight& weight = declared[index];
    if (tensor.shape() != weight.shape) {
      problems.push_back(
          formatted("'{}' has shape {}, but the model needs {}", name, tensor.shape(), weight.shape));
    } else if (tensor.dtype() != weight.dtype && !converts_freely(tensor.dtype(), weight.dtype)) {
      problems.push_back(
          formatted("'{}' has type {}, but the model needs {}", name, tensor.dtype(), weight.dtype));
    } else if (!tensor.is_set()) {
      problems.push_back(formatted("'{}' has no data", name));
    } else {
      WeightValue value = tensor.dtype() == weight.dtype
                              ? tensor
                              : WeightValue(convert_floats(tensor.on_host(), weight.dtype));
      if (values[index].is_set() && !value.has_same_bytes(values[index])) {
        problems.push_back(
            formatted("'{}' and '{}' are tied, but their values differ", given_as[index], name));
      }
      values[index] = std::move(value);
      given_as[index] = name;
    }
  }
  if (!problems.empty()) {
    fail(ErrorKind::Weight, "cannot set {} weight{}: {}; the model is unchanged", problems.size(),
         problems.size() == 1 ? "" : "s", list(problems, "; "));
  }
  return values;
}

std::vector<HostTensor> on_host(const std::vector<WeightValue>& values) {
  return transformed(values, std::mem_fn(&WeightValue::on_host));
}

std::vector<plan::Port> settable_weights(const plan::Plan& plan) {
  std::vector<plan::Port> ports;
  for (const plan::Weight& weight : plan.weights) {
    if (!weight.swappable) continue;
    for (const std::string& name : weight.names)
      ports.push_back({name, weight.dtype, Shape(weight.shape.begin(), weight.shape.end())});
  }
  return ports;
}

std::string describe_unset(const plan::Plan& plan, const std::vector<WeightValue>& values) {
  std::vector<std::string> unset;
  for (size_t i = 0; i < values.size(); ++i) {
    const plan::Weight& weight = plan.weights[i];
    const bool is_read = weight.buffer >= 0 || plan.target == "cpu";
    if (is_read && !values[i].is_set())
      unset.push_back(formatted("'{}' {}", weight.names.front(), weight.shape));
  }
  if (unset.empty()) return "";
  if (unset.size() == 1) return formatted("1 weight is not set: {}; pass it to set_weights", unset.front());
  return formatted("{} weights are not set: {}; pass them to set_weights", unset.size(), list(unset, ", "));
}

}  // namespace ingot::runtime
