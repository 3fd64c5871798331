#include <algorithm>
#include <bit>

#include "base/format.h"
#include "gpu/gpus.h"
#include "gpu/hip_runtime.h"

namespace ingot::gpu {
namespace {

// Selects a GPU for a scope, in the capture mode that lets a wait or a free pass amid someone's capture.
class Selected {
 public:
  explicit Selected(int ordinal) : own_(ordinal) {
    hip_.hipGetDevice(&callers_);
    if (callers_ != own_) hip_.hipSetDevice(own_);  // if it fails, so does the next call, and says why
    hip_.hipThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Selected() {
    hip_.hipThreadExchangeStreamCaptureMode(&mode_);
    if (callers_ != own_) hip_.hipSetDevice(callers_);
  }
  Selected(const Selected&) = delete;
  Selected& operator=(const Selected&) = delete;

 private:
  const HipRuntime& hip_ = hip_runtime();
  int own_, callers_ = 0, mode_ = HipRuntime::kRelaxed;
};

struct HipFunction {
  std::string image;  // HIP does not promise to copy it
  std::shared_ptr<void> module;
  void* handle = nullptr;
  std::string name;
  unsigned threads = 0, shared_bytes = 0;
};

// Members go last to first. HIP does not promise that a graph may be destroyed while it runs.
struct HipGraph {
  std::vector<Function> functions;
  std::shared_ptr<void> source, ready;
  Event finished;  // its release waits for it
};

class HipDevice final : public Device {
 public:
  explicit HipDevice(const Description& gpu) : Device(gpu, {}) {}

  Memory allocate_own(int64_t bytes) override {
    const Selected selected(description.ordinal);
    void* data = nullptr;
    const int status = hip_.hipMalloc(&data, std::max<int64_t>(bytes, 1));
    if (status == HipRuntime::kOutOfMemory) {
      size_t free = 0, total = 0;
      hip_.hipGetLastError();
      hip_.hipMemGetInfo(&free, &total);
      throw OutOfMemory(description.device, bytes, free, total);
    }
    hip_.check(status, "allocate device memory");
    return {std::bit_cast<Address>(data), nullptr, own(data, hip_.hipFree)};
  }

  Memory allocate_mapped(int64_t bytes) override {
    auto host = create("allocate mapped memory", hip_.hipHostFree, hip_.hipHostMalloc, bytes,
                       HipRuntime::kMapped | HipRuntime::kCoherent);
    void* address = nullptr;
    call("map host memory", hip_.hipHostGetDevicePointer, &address, host.get(), 0);
    return {std::bit_cast<Address>(address), host.get(), host};
  }

  // It waits, since HIP may pin the caller's memory and read it later.
  void upload(Address to, const void* from, int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    call("copy to the GPU", hip_.hipMemcpyAsync, pointer(to), from, bytes, HipRuntime::kToDevice, stream);
    synchronize(stream);
  }

  void download(void* to, Address from, int64_t bytes, Stream stream) override {
    if (bytes != 0)
      call("copy from the GPU", hip_.hipMemcpyAsync, to, pointer(from), bytes, HipRuntime::kToHost, stream);
    synchronize(stream);
  }

  void copy(Address to, Address from, int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    call("copy on the GPU", hip_.hipMemcpyAsync, pointer(to), pointer(from), bytes, HipRuntime::kOnDevice,
         stream);
  }

  void fill(Address to, uint8_t byte, int64_t bytes, Stream stream) override {
    if (bytes != 0) call("fill device memory", hip_.hipMemsetAsync, pointer(to), byte, bytes, stream);
  }

  Function load(const plan::Kernel& kernel, const std::map<std::string, std::string>& /*headers*/) override {
    const std::string action = formatted("load kernel '{}'", kernel.name);
    auto function = std::make_shared<HipFunction>(HipFunction{kernel.binary, nullptr, nullptr, kernel.name,
                                                              static_cast<unsigned>(kernel.threads),
                                                              static_cast<unsigned>(kernel.shared_bytes)});
    function->module = create(action, hip_.hipModuleUnload, hip_.hipModuleLoadData, function->image.data());
    call(action, hip_.hipModuleGetFunction, &function->handle, function->module.get(), kernel.name.c_str());
    return function;
  }

  EncodedMap encode(const TensorMapShape& /*shape*/) override {
    fail(ErrorKind::File, "the model is for {} but has a tensor map, which only Hopper reads",
         description.target);
  }

  void launch(const BoundLaunch& launch, Stream stream) override {
    const auto& function = *static_cast<const HipFunction*>(launch.function.get());
    const auto [x, y, z] = launch.grid;
    check_amd_grid(function.name, x, function.threads);
    void* parameter = const_cast<std::byte*>(launch.arguments.data());
    const Selected selected(description.ordinal);
    const int status = hip_.hipModuleLaunchKernel(function.handle, x, y, z, function.threads, 1, 1,
                                                  function.shared_bytes, stream, &parameter, nullptr);
    if (status != 0) hip_.check(status, formatted("launch '{}' on {} x {} blocks", function.name, x, y));
  }

  Executable build(const std::vector<BoundLaunch>& launches) override {
    if (launches.empty()) return nullptr;
    auto built = std::make_shared<HipGraph>();
    const OwnStream stream = create_stream();
    call("begin a graph", hip_.hipStreamBeginCapture, stream.get(), HipRuntime::kRelaxed);
    void* graph = nullptr;
    try {
      for (const BoundLaunch& each : launches) {
        launch(each, stream.get());
        built->functions.push_back(each.function);
      }
    } catch (...) {
      if (hip_.hipStreamEndCapture(stream.get(), &graph) == 0) hip_.hipGraphDestroy(graph);
      throw;
    }
    call("end a graph", hip_.hipStreamEndCapture, stream.get(), &graph);
    built->source = own(graph, hip_.hipGraphDestroy);
    built->ready =
        create("instantiate a graph", hip_.hipGraphExecDestroy, hip_.hipGraphInstantiateWithFlags, graph, 0);
    const auto wait_and_destroy = [&hip = hip_, waiter = waiter_](void* event) {
      if (hip.hipStreamWaitEvent(waiter.get(), event, 0) == 0) hip.hipStreamSynchronize(waiter.get());
      hip.hipEventDestroy(event);
    };
    built->finished =
        create("create an event", wait_and_destroy, hip_.hipEventCreateWithFlags, HipRuntime::kNoTiming);
    return built;
  }

  void update(const Executable& /*executable*/, size_t /*position*/, const BoundLaunch& /*launch*/) override {
    fail(ErrorKind::Internal, "a HIP graph cannot be updated");
  }

  void replay(const Executable& executable, Stream stream) override {
    if (!executable) return;
    const auto& graph = *static_cast<const HipGraph*>(executable.get());
    call("launch a graph", hip_.hipGraphLaunch, graph.ready.get(), stream);
    record(graph.finished, stream);
  }

  void synchronize(Stream stream) override {
    call("finish the GPU's work", hip_.hipStreamSynchronize, stream);
  }

  bool is_capturing(Stream stream) override {
    int status = HipRuntime::kNotCapturing;
    if (stream != nullptr) call("use the stream", hip_.hipStreamIsCapturing, stream, &status);
    return status != HipRuntime::kNotCapturing;
  }

  OwnStream create_stream() override {
    return create("create a stream", hip_.hipStreamDestroy, hip_.hipStreamCreateWithFlags,
                  HipRuntime::kNonBlocking);
  }

  Event create_event(bool is_timed) override {
    return create("create an event", hip_.hipEventDestroy, hip_.hipEventCreateWithFlags,
                  is_timed ? 0 : HipRuntime::kNoTiming);
  }
  void record(const Event& event, Stream stream) override {
    call("record an event", hip_.hipEventRecord, event.get(), stream);
  }

  void wait_on_stream(const Event& event, Stream stream) override {
    call("wait for another stream", hip_.hipStreamWaitEvent, stream, event.get(), 0);
  }

  void wait_on_host(const Event& event) override {
    wait_on_stream(event, waiter_.get());
    synchronize(waiter_.get());
  }

 private:
  double seconds_between(const Event& start, const Event& end) override {
    float milliseconds = 0;
    call("read a timer", hip_.hipEventElapsedTime, &milliseconds, start.get(), end.get());
    return milliseconds * 1e-3;
  }

  static void* pointer(Address address) { return std::bit_cast<void*>(address); }

  template <class Entry, class... Arguments>
  void call(std::string_view action, Entry entry, Arguments... arguments) const {
    const Selected selected(description.ordinal);
    hip_.check(entry(arguments...), action);
  }

  template <class Release>
  std::shared_ptr<void> own(void* handle, Release release) const {
    return {handle, [ordinal = description.ordinal, release](void* released) {
              const Selected selected(ordinal);
              release(released);
            }};
  }

  // For an entry whose first parameter receives a handle.
  template <class Release, class Entry, class... Arguments>
  std::shared_ptr<void> create(std::string_view action, Release release, Entry entry,
                               Arguments... arguments) const {
    void* handle = nullptr;
    call(action, entry, &handle, arguments...);
    return own(handle, release);
  }

  const HipRuntime& hip_ = hip_runtime();
  // The host waits for events through it. hipEventSynchronize reads the stream that an event was recorded on,
  // which its owner may have destroyed.
  OwnStream waiter_ = create_stream();
};

}  // namespace

std::shared_ptr<Device> open_hip(const Description& description) {
  return std::make_shared<HipDevice>(description);
}

}  // namespace ingot::gpu
