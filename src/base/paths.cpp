#include "base/paths.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "base/format.h"

namespace ingot {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path own_folder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_folder), &info);
  std::error_code ignored;
  return std::filesystem::absolute(info.dli_fname, ignored).parent_path();
}

// Found at load, because the path may be relative to a working directory that changes later.
const std::filesystem::path kFolder = own_folder();

}  // namespace

std::string companion_path(const std::string& library) { return kFolder / library; }

void* load_companion(const std::string& library, const char* function) {
  void* handle = dlopen(companion_path(library).c_str(), RTLD_NOW);
  void* address = handle != nullptr ? dlsym(handle, function) : nullptr;
  if (address == nullptr) {
    fail(ErrorKind::Device, "cannot load {} ({}); install it beside libingot_runtime.so", library, dlerror());
  }
  return address;
}

std::string cache_directory() {
  if (std::string chosen = environment("INGOT_CACHE_DIR"); !chosen.empty()) return chosen;
  const std::string base = environment("XDG_CACHE_HOME");
  return (base.empty() ? environment("HOME") + "/.cache" : base) + "/ingot";
}

}  // namespace ingot
