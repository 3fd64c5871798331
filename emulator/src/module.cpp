#include "module.h"

#include <dlfcn.h>
#include <link.h>

#include <random>
#include <span>

#include "base/format.h"
#include "base/paths.h"
#include "base/process.h"
#include "plan/checksum.h"
#include "plan/disk.h"

namespace ingot::emulator {
namespace {

namespace fs = std::filesystem;

// entry.h explains the sanitizers. A shell splits $CXX into words, as make does.
constexpr std::string_view kCommand =
    "exec ${CXX:-c++} -std=c++20 -O1 -pipe -w -fPIC -shared -fwrapv -fno-strict-aliasing -fno-exceptions "
    "-fno-math-errno -fvisibility-inlines-hidden -fsanitize=thread,integer-divide-by-zero -nostdlib "
    "-Wl,-Bsymbolic \"$@\" -lm -lc -lgcc";

void build(const std::string& name, const std::string& source, const fs::path& headers,
           const std::string& stem) {
  plan::replace_file(stem + ".cpp", {source});
  const std::string partial = formatted("{}.{:08x}", stem, std::random_device()());
  const Finished built = run_program({"/bin/sh", "-c", std::string(kCommand), "sh", "-iquote", headers,
                                      stem + ".cpp", companion_path("libingot_emulator.so"), "-o", partial});
  if (!built.succeeded || rename(partial.c_str(), (stem + ".so").c_str()) != 0) {
    fail(ErrorKind::Device,
         "the emulator cannot compile kernel '{}'; it needs a C++20 compiler as c++ or in CXX\n{}", name,
         built.output.substr(0, 4000));
  }
}

// The addresses that the loader gave the library which holds `inside`.
gpu::Extent image_around(const void* inside) {
  gpu::Extent image{reinterpret_cast<uintptr_t>(inside)};
  const auto visit = [](dl_phdr_info* info, size_t /*size*/, void* data) {
    auto& found = *static_cast<gpu::Extent*>(data);
    uint64_t end = 0;
    for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      if (segment.p_type == PT_LOAD) end = std::max<uint64_t>(end, segment.p_vaddr + segment.p_memsz);
    }
    if (found.address - info->dlpi_addr >= end) return 0;
    found = {info->dlpi_addr, static_cast<int64_t>(end)};
    return 1;
  };
  dl_iterate_phdr(visit, &image);
  return image;
}

}  // namespace

fs::path install_headers(std::map<std::string, std::string> headers) {
  for (const auto& [name, text] : embedded_headers()) headers[name] = text;
  std::string everything(kCommand);
  for (const auto& [name, text] : headers) everything += formatted("{} {} {}", name, text.size(), text);
  fs::path folder = fs::path(cache_directory()) / "emulator" / plan::checksum(everything);
  for (const auto& [name, text] : headers) {
    if (name.starts_with('/') || name.find("..") != std::string::npos) {
      fail(ErrorKind::File, "the model names the header '{}', which is not a path under kernels/", name);
    }
    const fs::path path = folder / name;
    std::error_code ignored;  // writing reports it
    if (fs::exists(path, ignored)) continue;
    fs::create_directories(path.parent_path(), ignored);
    plan::replace_file(path, {text});
  }
  return folder;
}

Module compile_module(const plan::Kernel& kernel, const fs::path& headers) {
  const std::string source =
      formatted("{}\n#include \"entry.h\"\nINGOT_ENTRY(::{})\n", kernel.source, kernel.name);
  const std::string stem = headers / plan::checksum(source), path = stem + ".so";
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (library == nullptr) {
    build(kernel.name, source, headers, stem);
    library = dlopen(path.c_str(), RTLD_NOW);
  }
  if (library == nullptr)
    fail(ErrorKind::Device, "the emulator cannot load kernel '{}': {}", kernel.name, dlerror());
  Module module{{library, dlclose}};
  const auto find = [&](const char* symbol) {
    void* address = dlsym(library, symbol);
    if (address == nullptr)
      fail(ErrorKind::Device, "kernel '{}' is not declared with INGOT_KERNEL", kernel.name);
    return address;
  };
  module.entry = reinterpret_cast<decltype(module.entry)>(find("emulated_entry"));
  module.parameter_bytes = *static_cast<const size_t*>(find("emulated_parameter_bytes"));
  module.max_threads = *static_cast<const int*>(find("emulated_max_threads"));
  module.image = image_around(find("emulated_entry"));
  return module;
}

}  // namespace ingot::emulator
