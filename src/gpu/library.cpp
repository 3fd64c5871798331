#include "gpu/library.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/format.h"

namespace ingot::gpu {
namespace {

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

}  // namespace ingot::gpu
