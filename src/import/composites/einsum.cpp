#include <algorithm>
#include <cctype>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

// A tensor with a character for each axis. Those of an ellipsis get the codes 1, 2, ... from its end.
struct Labelled {
  Value x;
  std::string labels;

  int axis(char label) const { return static_cast<int>(labels.find(label)); }
};

bool is_letter(unsigned char label) { return std::isalpha(label) != 0; }

// `spare` is how many axes an ellipsis stands for.
std::string labels_of(const std::string& term, int64_t spare) {
  std::string labels = term;
  const size_t ellipsis = labels.find("...");
  if (ellipsis != std::string::npos) labels.erase(ellipsis, 3);
  if (!std::ranges::all_of(labels, is_letter)) refuse("'{}' must be letters and at most one ellipsis", term);
  for (char code = 1; ellipsis != std::string::npos && code <= std::min<int64_t>(spare, ' '); ++code)
    labels.insert(ellipsis, 1, code);
  return labels;
}

Labelled labelled(const std::string& term, const Value& x) {
  Labelled result{x, labels_of(term, x->rank() + 3 - std::ssize(term))};
  std::string& labels = result.labels;
  if (std::ssize(labels) != x->rank()) refuse("'{}' does not fit a tensor of {}", term, x->shape);
  for (const char label : std::string(labels)) {
    while (labels.find(label) != labels.rfind(label)) {
      const int first = result.axis(label), second = static_cast<int>(labels.rfind(label));
      result.x = diagonal(conform(result.x, second, result.x->shape[first]), 0, first, second);
      labels.erase(second, 1).erase(first, 1).push_back(label);
    }
  }
  return result;
}

Labelled summed_but(Labelled a, const std::string& kept) {
  Axes axes;
  for (const char label : a.labels) {
    if (!contains(kept, label)) axes.push_back(a.axis(label));
  }
  if (axes.empty()) return a;
  std::erase_if(a.labels, [&](char label) { return !contains(kept, label); });
  return {ir::cast(reduce_over(Reduction::Sum, a.x, axes, false), a.x->dtype), a.labels};
}

// With its axes in this order, and one of size 1 for each label that it lacks.
Value arranged(const Labelled& a, const std::string& labels) {
  Axes order;
  Shape shape;
  for (const char label : labels) {
    if (contains(a.labels, label)) order.push_back(a.axis(label));
    shape.push_back(contains(a.labels, label) ? a.x->shape[a.axis(label)] : 1);
  }
  return ir::reshape(ir::permute(a.x, order), shape);
}

Labelled contracted(Labelled a, Labelled b, const std::string& needed) {
  a = summed_but(a, needed + b.labels);
  b = summed_but(b, needed + a.labels);
  std::string batch, rows, columns, depth;
  for (const char label : a.labels)
    (!contains(b.labels, label) ? rows : contains(needed, label) ? batch : depth) += label;
  for (const char label : b.labels) columns.append(contains(a.labels, label) ? 0 : 1, label);
  const std::string labels = batch + rows + columns;
  if (depth.empty()) return {build(Term(arranged(a, labels)) * arranged(b, labels)), labels};

  const auto sizes = [&](const std::string& some) {
    return transformed(some, [&](char label) {
      const auto in = [&](const Labelled& c) {
        return contains(c.labels, label) ? Shape{c.x->shape[c.axis(label)]} : Shape{};
      };
      return common_shape(in(a), in(b))[0];
    });
  };
  const auto matrices = [&](const Labelled& c, const std::string& own) {
    Shape shape = sizes(batch);
    shape.insert(shape.end(), {product(sizes(own)), product(sizes(depth))});
    return ir::reshape(broadcast_to(arranged(c, batch + own + depth), sizes(batch + own + depth)), shape);
  };
  return {ir::reshape(ir::matmul(matrices(a, rows), matrices(b, columns)), sizes(labels)), labels};
}

// The axes of the ellipsis, then the letters that appear once, in order.
std::string implicit_result(const std::string& inputs) {
  std::string letters = inputs;
  std::erase_if(letters,
                [&](char label) { return !is_letter(label) || inputs.find(label) != inputs.rfind(label); });
  std::sort(letters.begin(), letters.end());
  return "..." + letters;
}

}  // namespace

Value einsum(std::string_view equation, const std::vector<Value>& operands) {
  std::string text(equation);
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  const std::string inputs = text.substr(0, arrow);
  if (std::count(inputs.begin(), inputs.end(), ',') + 1 != std::ssize(operands))
    refuse("'{}' does not describe {} operands", equation, operands.size());
  std::vector<Labelled> terms;
  std::string all;
  int64_t spare = 0;
  for (size_t start = 0; const Value& operand : operands) {
    const std::string term = inputs.substr(start, inputs.find(',', start) - start);
    const std::string& labels = terms.emplace_back(labelled(term, operand)).labels;
    spare = std::max(spare, std::ssize(labels) - std::ranges::count_if(labels, is_letter));
    all += labels;
    start += term.size() + 1;
  }
  const std::string wanted =
      labels_of(arrow == std::string::npos ? implicit_result(inputs) : text.substr(arrow + 2), spare);
  for (const char label : wanted) {
    if (!contains(all, label) || wanted.find(label) != wanted.rfind(label))
      refuse("the result of '{}' has '{}' twice, or no operand has it", equation, label);
  }
  Labelled result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = wanted;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contracted(result, terms[i], needed);
  }
  return arranged(summed_but(result, wanted), wanted);
}

}  // namespace ingot::importer
