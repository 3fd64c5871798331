#include "codegen/headers.h"

#include "plan/checksum.h"

namespace ingot::codegen {

const std::string& kernel_headers_checksum() {
  static const std::string kChecksum = [] {
    std::string all;
    for (const auto& [path, text] : kernel_headers()) all.append(path).append(text);
    return plan::checksum(all);
  }();
  return kChecksum;
}

}  // namespace ingot::codegen
