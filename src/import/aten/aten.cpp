#include "import/aten/aten.h"

#include <map>

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

using Rows = std::map<std::string, Row, std::less<>>;

Rows all_rows() {
  Rows rows;
  const auto add = [&](const std::string& space, const Table& table) {
    for (const Row& row : table) {
      for (std::string name : words_of(row.names)) {
        if (name.find('.') == std::string::npos) name += ".default";
        if (!rows.emplace(space + name, row).second)
          fail(ErrorKind::Internal, "{}{} has two rows", space, name);
      }
    }
  };
  for (const auto table :
       {pointwise_rows, shape_rows, creation_rows, reduction_rows, layer_rows, indexing_rows, sampling_rows})
    add("aten.", table());
  add("torchvision.", torchvision_rows());
  add("ingot.", ingot_rows());
  return rows;
}

// "aten.add_.Tensor" and "aten.__iand__.Tensor" are "aten.add.Tensor" and "aten.__and__.Tensor" in place.
std::string out_of_place(std::string_view name) {
  std::string result(name);
  if (name.starts_with("aten.__i")) return result.erase(name.find("__i") + 2, 1);
  const size_t end = name.rfind("_.");
  return end == std::string::npos || name.starts_with("aten.__") ? result : result.erase(end, 1);
}

const Rows& rows() {
  static const Rows rows = all_rows();
  return rows;
}

}  // namespace

bool supports_aten(std::string_view name) { return rows().contains(out_of_place(name)); }

std::vector<std::string> aten_names() {
  return transformed(rows(), [](const auto& row) { return row.first; });
}

Argument import_aten(ir::Graph& graph, const Operation& operation) {
  const Scope scope(graph, operation.layer);
  if (!supports_aten(operation.name)) refuse("{} is not supported", operation.name);
  Argument result = rows().at(out_of_place(operation.name)).run(operation);
  if (out_of_place(operation.name) != operation.name)
    result.value = ir::cast(result.tensor(), operation.x()->dtype);
  return result;
}

}  // namespace ingot::importer
