#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/format.h"
#include "base/process.h"
#include "codegen/render/headers.h"
#include "gpu/hip_runtime.h"
#include "plan/disk.h"
#include "tune/cache.h"
#include "tune/compilers.h"
#include "tune/rtc.h"

namespace ingot::tune {
namespace {

namespace fs = std::filesystem;

constexpr int kOldestClang = 18, kNewestClang = 30;  // older ones round a float's exp and log badly

// Kernels read shared memory and vectors through pointers of other types, and let integers wrap. ROCm
// before 6.3 loads no code object of a later version than 5.
const std::vector<const char*> kAmdOptions{"-std=c++20", "-O3", "-fno-strict-aliasing",
                                           "-fwrapv",    "-w",  "-mcode-object-version=5"};

struct AmdCompiler {
  std::string title;
  std::optional<Rtc> hiprtc;
  std::string clang;
};

AmdCompiler find_amd_compiler() {
  if (void* library = gpu::open_rocm_library("libhiprtc.so")) {
    Rtc hiprtc{library, "hiprtc", "hipRTC"};
    Dl_info info{};
    dladdr(hiprtc.find("Version"), &info);  // that function gives the same for every release
    return {formatted("hipRTC ({})", fs::weakly_canonical(info.dli_fname).string()), hiprtc};
  }
  for (int version = kNewestClang; version >= kOldestClang - 1; --version) {
    const std::string program = version >= kOldestClang ? formatted("clang-{}", version) : "clang";
    const std::string said = run_program({program, "--version"}).output;
    const size_t number = said.find(" version ");
    if (number != std::string::npos && std::strtol(&said[number + 9], nullptr, 10) >= kOldestClang)
      return {formatted("{} ({})", said.substr(0, said.find('\n')), program), std::nullopt, program};
  }
  fail(ErrorKind::Device,
       "compiling for an AMD GPU needs hipRTC from ROCm 6 or later, or else clang {} or later with lld; "
       "install "
       "one, and set ROCM_PATH if ROCm is not in /opt/rocm",
       kOldestClang);
}

const AmdCompiler& amd_compiler() {
  static const AmdCompiler kCompiler = find_amd_compiler();
  return kCompiler;
}

std::string run_clang(const AmdCompiler& compiler, const plan::Kernel& kernel,
                      const std::string& architecture) {
  std::error_code ignored;  // making the folder reports it
  std::string name = fs::temp_directory_path(ignored) / "ingot.XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    fail(ErrorKind::File, "cannot make the folder '{}' for clang; set TMPDIR to a writable one", name);
  const fs::path folder = name;
  const std::shared_ptr<void> owner(nullptr, [&](void* /*unused*/) { fs::remove_all(folder, ignored); });
  auto files = codegen::headers_of(kernel);
  files.emplace("kernel.hip", kernel.source);
  for (const auto& [path, text] : files) {
    fs::create_directories((folder / path).parent_path(), ignored);
    if (!(std::ofstream(folder / path) << text << std::flush))
      fail(ErrorKind::File, "cannot write to '{}' for clang; set TMPDIR to a folder with room", name);
  }
  std::vector<std::string> words{compiler.clang,           architecture, "--cuda-device-only",
                                 "--no-gpu-bundle-output", "-nogpuinc",  "-nogpulib",
                                 "-fuse-cuid=none",        "-iquote",    folder,
                                 folder / "kernel.hip",    "-o",         folder / "kernel.co"};
  words.insert(words.end(), kAmdOptions.begin(), kAmdOptions.end());
  const Finished finished = run_program(words);
  if (!finished.succeeded && finished.output.find("lld\" doesn't exist") != std::string::npos)
    fail(ErrorKind::Device, "{} has no linker for AMD GPUs; install lld of the same version", compiler.title);
  if (!finished.succeeded) reject_kernel(compiler.title, kernel, finished.output);
  return std::string(plan::read_bytes(folder / "kernel.co").bytes);
}

// The code object's note is MessagePack, in which a key's small integer follows it.
int count_in_note(const std::string& code, const std::string& key) {
  const size_t at = code.find(key);
  if (at == std::string::npos) fail(ErrorKind::Internal, "a code object's note has no {}", key);
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(code.at(at + key.size() + i)); };
  return byte(0) < 0x80 ? byte(0) : byte(0) == 0xcc ? byte(1) : byte(1) << 8 | byte(2);
}

}  // namespace

std::string amd_compiler_version() { return amd_compiler().title; }

void compile_for_amd(plan::Kernel& kernel, const Target& target) {
  const AmdCompiler& compiler = amd_compiler();
  const std::string architecture = formatted("--offload-arch={}", target.architecture);
  const std::string key = formatted("{} {} {} {}\n{}", compiler.title, architecture,
                                    join({kAmdOptions.begin(), kAmdOptions.end()}, " "),
                                    codegen::checksum_of_headers(kernel), kernel.source);
  std::optional<std::string> code = cache_get("kernels", key);
  if (!code) {
    std::vector<const char*> options = kAmdOptions;
    options.push_back(architecture.c_str());
    code = compiler.hiprtc ? compiler.hiprtc->compile(kernel, options, {"Code"})[1]
                           : run_clang(compiler, kernel, architecture);
    cache_put("kernels", key, *code);
  }
  // Scalar registers spill into vector registers, not into memory.
  kernel.spilled_bytes = 4 * count_in_note(*code, ".vgpr_spill_count");
  kernel.binary = *std::move(code);
}

}  // namespace ingot::tune
