#include "tune/rtc.h"

#include <dlfcn.h>

#include <memory>

#include "base/format.h"
#include "base/interrupt.h"
#include "codegen/render/headers.h"

namespace ingot::tune {

void* Rtc::find(const std::string& name) const {
  void* address = dlsym(library, (prefix + name).c_str());
  if (address == nullptr) fail(ErrorKind::Device, "{} has no {}{}; install it again", title, prefix, name);
  return address;
}

std::vector<std::string> Rtc::compile(const plan::Kernel& kernel, std::vector<const char*> options,
                                      const std::vector<std::string>& products) const {
  const auto call = [&]<class... Arguments>(const std::string& name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...);
  };
  const auto check = [&](int status) {
    if (status != 0)
      fail(ErrorKind::Device, "{} failed with status {} on kernel {}", title, status, kernel.name);
  };
  std::vector<const char*> paths, texts;
  for (const auto& [path, text] : codegen::headers_of(kernel)) {
    paths.push_back(path.data());
    texts.push_back(text.data());
  }
  void* program = nullptr;
  check(call("CreateProgram", &program, kernel.source.c_str(), +"kernel.cu", static_cast<int>(paths.size()),
             texts.data(), paths.data()));
  const std::shared_ptr<void> owner(nullptr, [&](void* /*unused*/) { call("DestroyProgram", &program); });
  const auto fetch = [&](const std::string& what) {
    size_t size = 0;
    check(call("Get" + what + "Size", program, &size));
    std::string contents(size, '\0');
    if (size > 0) check(call("Get" + what, program, contents.data()));
    return contents;
  };
  // NVRTC has this from 12.8 on. Without it, an interrupt waits for the kernel.
  InterruptScope* scope = InterruptScope::current();
  if (scope != nullptr && dlsym(library, (prefix + "SetFlowCallback").c_str()) != nullptr) {
    const auto cancels = +[](void* payload, void* /*reserved*/) -> int {
      return static_cast<InterruptScope*>(payload)->is_interrupted() ? 1 : 0;
    };
    check(call("SetFlowCallback", program, cancels, static_cast<void*>(scope)));
  }
  const int status = call("CompileProgram", program, static_cast<int>(options.size()), options.data());
  check_interrupt();
  std::vector results{fetch("ProgramLog")};
  if (status != 0) reject_kernel(title, kernel, results[0].substr(0, results[0].find('\0')));
  for (const std::string& product : products) results.push_back(fetch(product));
  return results;
}

void reject_kernel(const std::string& compiler, const plan::Kernel& kernel, const std::string& log) {
  fail(kernel.has_users_code ? ErrorKind::Compile : ErrorKind::Internal, "{} rejects kernel {}:\n{}\n{}",
       compiler, kernel.name, log, kernel.source);
}

}  // namespace ingot::tune
