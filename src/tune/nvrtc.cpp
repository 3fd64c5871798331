#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <semaphore>

#include "base/format.h"
#include "base/paths.h"
#include "base/process.h"
#include "codegen/render/headers.h"
#include "plan/disk.h"
#include "tune/cache.h"
#include "tune/compilers.h"
#include "tune/rtc.h"

namespace ingot::tune {
namespace {

constexpr const char* kRemedy =
    "run: pip install 'nvidia-cuda-nvrtc==13.0.*', or install the CUDA toolkit, 12.4 or later";

struct Nvrtc {
  Rtc rtc;
  std::string release, library;
  bool has_cache;
};

Nvrtc open(const std::vector<std::string>& libraries) {
  std::vector<std::string> reasons;
  for (const std::string& library : libraries) {
    void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      reasons.emplace_back(dlerror());
      continue;
    }
    Nvrtc nvrtc{.rtc = {handle, "nvrtc", library}, .library = library};
    int major = 0, minor = 0;
    reinterpret_cast<int (*)(int*, int*)>(nvrtc.rtc.find("Version"))(&major, &minor);
    nvrtc.release = formatted("{}.{}", major, minor);
    if (major * 100 + minor < 1204)
      fail(ErrorKind::Device, "NVRTC {} is too old; {}", nvrtc.release, kRemedy);
    nvrtc.has_cache = major * 100 + minor >= 1209;
    nvrtc.rtc.title = "NVRTC " + nvrtc.release;
    // NVRTC opens this by its bare name, which finds a copy beside it only if that is loaded already.
    dlopen(std::filesystem::path(library).replace_filename("libnvrtc-builtins.so." + nvrtc.release).c_str(),
           RTLD_NOW);
    return nvrtc;
  }
  fail(ErrorKind::Device, "compiling GPU kernels needs NVRTC, which was not found ({}); {}",
       join(reasons, "; "), kRemedy);
}

struct Loader {
  std::mutex mutex;
  std::vector<std::string> libraries{"libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"};
  std::optional<Nvrtc> loaded;
} loader;

Nvrtc load() {
  const std::lock_guard lock(loader.mutex);
  if (!loader.loaded) loader.loaded = open(loader.libraries);
  return *loader.loaded;
}

// From ptxas's report: "0 bytes stack frame, 8 bytes spill stores, 8 bytes spill loads".
std::string spilled_bytes_in(const std::string& log) {
  const size_t end = log.find(" bytes spill stores");
  if (end == std::string::npos)
    fail(ErrorKind::Internal, "NVRTC's report says nothing of registers:\n{}", log);
  const size_t start = log.rfind(' ', end - 1) + 1;
  return log.substr(start, end - start);
}

// The spilled bytes, a space, the PTX, a null, then the binary. PTX that runs on no later GPU is left out.
std::string run_compiler(const Nvrtc& nvrtc, const plan::Kernel& kernel, const Target& target) {
  const std::string architecture = formatted("-arch={}", target.architecture);
  std::vector options{architecture.c_str(), "-std=c++20", "-default-device", "--ptxas-options=-v"};
  // It shortens the front end, which NVRTC runs for one thread at a time. Users may want what it leaves out.
  if (!kernel.has_users_code) options.push_back("--minimal");
  if (nvrtc.has_cache) options.push_back("--no-cache");  // a hit in it would come without ptxas's report
  const std::vector<std::string> made = nvrtc.rtc.compile(kernel, options, {"PTX", "CUBIN"});
  return spilled_bytes_in(made[0]) + ' ' + (target.runs_on_later_gpus ? made[1] : std::string(1, '\0')) +
         made[2];
}

// The same in a process of its own, which replaces the source in a file with the result.
std::optional<std::string> run_helper(const Nvrtc& nvrtc, const plan::Kernel& kernel, const Target& target) {
  const int descriptor = memfd_create("kernel", MFD_CLOEXEC);
  const std::shared_ptr<void> owner(nullptr, [&](void* /*unused*/) { close(descriptor); });
  const std::string file = formatted("/proc/self/fd/{}", descriptor);
  Dl_info library{};
  dladdr(nvrtc.rtc.find("Version"), &library);
  std::vector<std::string> words{companion_path("ingot-nvrtc"), library.dli_fname,
                                 codegen::kernel_headers_checksum(), std::string(target.name),
                                 "/proc/self/fd/0"};
  words.insert(words.end(), kernel.includes.begin(), kernel.includes.end());
  const bool succeeded =
      std::ofstream(file) << kernel.source << std::flush && run_program(words, descriptor).succeeded;
  return succeeded ? std::optional(std::string(plan::read_bytes(file).bytes)) : std::nullopt;
}

// NVRTC's front end serves one thread of a process at a time, so 16 threads would take thrice as long as 16
// processes. What a helper fails at is done here, which raises the error.
std::string run_anywhere(const Nvrtc& nvrtc, const plan::Kernel& kernel, const Target& target) {
  static std::counting_semaphore<> places(2);
  if (places.try_acquire()) {
    const std::shared_ptr<void> owner(nullptr, [](void* /*unused*/) { places.release(); });
    return run_compiler(nvrtc, kernel, target);
  }
  const std::optional<std::string> code =
      kernel.has_users_code ? std::nullopt : run_helper(nvrtc, kernel, target);
  return code ? *code : run_compiler(nvrtc, kernel, target);
}

}  // namespace

int run_nvrtc_helper(const std::vector<std::string>& arguments) {
  try {
    // An upgrade may have replaced this program while its caller ran.
    if (arguments.size() < 4 || arguments[1] != codegen::kernel_headers_checksum())
      fail(ErrorKind::Internal, "ingot-nvrtc serves only the Ingot library that it came with");
    const plan::Kernel kernel{.source = std::string(plan::read_bytes(arguments[3]).bytes),
                              .includes = {arguments.begin() + 4, arguments.end()}};
    const std::string code = run_compiler(open({arguments[0]}), kernel, target_named(arguments[2]));
    return std::ofstream(arguments[3], std::ios::binary) << code << std::flush ? 0 : 1;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

void set_nvrtc_path(const std::string& library) {
  const std::lock_guard lock(loader.mutex);
  loader.libraries = {library};
  loader.loaded.reset();
}

std::string nvrtc_version() {
  const Nvrtc nvrtc = load();
  return formatted("NVRTC {} ({})", nvrtc.release, nvrtc.library);
}

void compile_for_nvidia(plan::Kernel& kernel, const Target& target) {
  const Nvrtc nvrtc = load();
  const std::string key = formatted("{} {} {}\n{}", nvrtc.release, target.architecture,
                                    codegen::checksum_of_headers(kernel), kernel.source);
  std::optional<std::string> code = cache_get("kernels", key);
  if (!code) {
    code = run_anywhere(nvrtc, kernel, target);
    cache_put("kernels", key, *code);
  }
  const size_t ptx = code->find(' ') + 1, binary = code->find('\0') + 1;
  kernel.spilled_bytes = std::stoi(code->substr(0, ptx));
  kernel.ptx = code->substr(ptx, binary - 1 - ptx);
  kernel.binary = code->substr(binary);
}

}  // namespace ingot::tune
