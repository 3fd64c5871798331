#include <array>
#include <cstring>

#include "base/paths.h"
#include "compiler/api.h"
#include "gpu/gpus.h"
#include "ingot/ingot.h"
#include "plan/checkpoint.h"
#include "threads.h"
#include "tune/compilers.h"

namespace ingot::python {
namespace {

void set_error(ErrorKind kind, const char* message) {
  if (PyErr_Occurred() != nullptr) return;  // Ctrl-C came first, and may be the cause
  constexpr std::array kClasses{"CompileError", "InputError",  "WeightError",
                                "FileError",    "DeviceError", "InternalError"};  // as in ErrorKind
  const nb::object type =
      nb::module_::import_("ingot._runtime.errors").attr(kClasses.at(static_cast<size_t>(kind)));
  // A message may quote a path or a damaged file, which need not be UTF-8.
  const auto length = static_cast<Py_ssize_t>(std::strlen(message));
  PyErr_SetObject(type.ptr(), nb::steal(PyUnicode_DecodeUTF8(message, length, "replace")).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Interrupted&) {
    // The exception of the signal's handler is set already.
    if (PyErr_Occurred() == nullptr) PyErr_SetNone(PyExc_KeyboardInterrupt);
  } catch (const Error& error) {
    set_error(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    set_error(ErrorKind::Device, "out of host memory");
  } catch (const std::exception& error) {
    set_error(ErrorKind::Internal, error.what());
  }
}

void bind_environment(nb::module_& core) {
  core.def("version", &ingot_version);
  // Raises the reason why the target's vendor has no GPU here.
  core.def("driver_version", [](const std::string& target) {
    gpu::list_gpus(target_named(target).vendor);
    return gpu::driver_version(target_named(target).vendor);
  });
  core.def("list_gpus", [] {
    return transformed(gpu::all_gpus(), [](const gpu::Description& each) {
      return std::tuple(each.device, each.name, each.target, each.memory_bytes);
    });
  });
  core.def("resolve_target", &compiler::resolve_target);
  core.def("kernel_compiler_version", &compiler::kernel_compiler_version);
  core.def("set_nvrtc_path", &tune::set_nvrtc_path);
  core.def("gpu_targets", [] {
    nb::list rows;
    for (const Target& target : all_targets()) {
      nb::dict row;
      row["name"] = std::string(target.name);
      row["is_amd"] = target.vendor == Vendor::Amd;
      row["has_wgmma"] = target.has_wgmma;
      row["has_int8"] = target.has_int8, row["has_fp8"] = target.has_fp8;
      rows.append(row);
    }
    return rows;
  });
  core.def("targets_for", [](const std::string& architecture) { return targets_for(architecture); });
  core.def("cache_directory", &cache_directory);
}

void bind_files(nb::module_& core) {
  core.def("checkpoint_files", &plan::checkpoint_files);
  core.def("replace_file", [](const std::string& path, const nb::bytes& contents) {
    const std::string_view bytes(contents.c_str(), contents.size());
    const WithoutGil unlocked;
    plan::replace_file(path, {bytes});
  });
}

}  // namespace
}  // namespace ingot::python

NB_MODULE(_core, core) {
  using namespace ingot::python;
  nb::set_leak_warnings(false);  // a model in a global may rightly outlive the interpreter
  nb::register_exception_translator(translate);
  bind_environment(core);
  bind_files(core);
  bind_threads(core);
  bind_cost_model(core);
  bind_dictionaries(core);
  bind_glance(core);
  bind_graph(core);
  bind_probe(core);
  bind_tensor(core);
  bind_torch_tensor(core);
  bind_model(core);
  bind_parameters(core);
  bind_repeated_call(core);
}
