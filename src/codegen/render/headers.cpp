#include "codegen/render/headers.h"

#include "plan/checksum.h"

namespace ingot::codegen {
namespace {

void add_header(const std::string& path, std::map<std::string_view, std::string_view>& found) {
  const auto& header = *kernel_headers().find(path);
  if (!found.insert(header).second) return;
  for (const auto& other : kernel_headers()) {
    if (header.second.find("#include \"" + other.first) != std::string::npos) add_header(other.first, found);
  }
}

std::string checksum_of(const auto& headers) {
  std::string all;
  for (const auto& [path, text] : headers) all.append(path).append(text);
  return plan::checksum(all);
}

}  // namespace

std::map<std::string_view, std::string_view> headers_of(const plan::Kernel& kernel) {
  if (kernel.has_users_code) return {kernel_headers().begin(), kernel_headers().end()};
  std::map<std::string_view, std::string_view> found;
  for (const std::string& path : kernel.includes) add_header(path, found);
  return found;
}

const std::string& kernel_headers_checksum() {
  static const std::string kChecksum = checksum_of(kernel_headers());
  return kChecksum;
}

std::string checksum_of_headers(const plan::Kernel& kernel) { return checksum_of(headers_of(kernel)); }

}  // namespace ingot::codegen
