#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "base/format.h"
#include "base/types.h"
#include "gpu/cuda_driver.h"
#include "gpu/gpus.h"
#include "gpu/tensor_map.h"
#include "gpu/trace.h"

namespace ingot::gpu {
namespace {

// Makes a context current for a scope. Pushing and popping leaves the caller's current device as it was.
// It also relaxes the capture mode: a garbage collector or another thread may call amid someone's stream
// capture, which a wait, an allocation or a free would break in the default mode.
class Current {
 public:
  explicit Current(CUcontext context) : outer_(std::exchange(entered_, context)) {
    if (outer_ == context) return;
    const CudaDriver& cu = cuda_driver();
    CUcontext callers = nullptr;
    cu.cuCtxGetCurrent(&callers);
    pushed_ = callers != context && cu.cuCtxPushCurrent(context) == CUDA_SUCCESS;
    cu.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Current() {
    if (std::exchange(entered_, outer_) == outer_) return;
    cuda_driver().cuThreadExchangeStreamCaptureMode(&mode_);
    CUcontext ours = nullptr;
    if (pushed_) cuda_driver().cuCtxPopCurrent(&ours);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  static inline thread_local CUcontext entered_ = nullptr;
  CUcontext outer_;
  bool pushed_ = false;  // if a push fails, so does the next call, and says why
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct CudaFunction {
  std::shared_ptr<void> module;
  CUfunction handle = nullptr;
  std::string name;
  unsigned threads = 0, shared_bytes = 0, cluster = 1;
};

struct CudaGraph {
  std::vector<Function> functions;      // a graph needs their modules loaded
  std::vector<CUgraphNode> nodes;       // by launch
  std::shared_ptr<void> source, ready;  // the CUgraph that owns the nodes, and the CUgraphExec
};

const CudaFunction& function_of(const BoundLaunch& launch) {
  return *static_cast<const CudaFunction*>(launch.function.get());
}

CUgraphExec handle_of(const CudaGraph& graph) { return static_cast<CUgraphExec>(graph.ready.get()); }
CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream); }
CUevent handle_of(const Event& event) { return static_cast<CUevent>(event.get()); }

// The result points at `parameter`.
CUDA_KERNEL_NODE_PARAMS node_of(const BoundLaunch& launch, void*& parameter) {
  const auto& function = function_of(launch);
  parameter = const_cast<std::byte*>(launch.arguments.data());
  return {.func = function.handle,
          .gridDimX = launch.grid[0],
          .gridDimY = launch.grid[1],
          .gridDimZ = launch.grid[2],
          .blockDimX = function.threads,
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = function.shared_bytes,
          .kernelParams = &parameter};
}

std::string launching(const BoundLaunch& launch) {
  const auto& function = function_of(launch);
  return formatted("launch '{}' on {} x {} x {} blocks of {} threads, in clusters of {}", function.name,
                   launch.grid[0], launch.grid[1], launch.grid[2], function.threads, function.cluster);
}

CUtensorMapDataType data_type(const TensorMapShape& shape) {
  const DType dtype = shape.dtype;
  if (shape.rounds_to_tf32) return CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  if (is_half(dtype))
    return dtype == DType::F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  switch (size_of(dtype)) {
    case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4: return is_float(dtype) ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_INT32;
    default: return is_float(dtype) ? CU_TENSOR_MAP_DATA_TYPE_FLOAT64 : CU_TENSOR_MAP_DATA_TYPE_INT64;
  }
}

CUtensorMapSwizzle swizzle_mode(int bytes) {
  switch (bytes) {
    case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
    case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
    case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
    default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

// NVRTC stamps PTX with its own version, which an older driver refuses unread. Ampere's kernels need nothing
// past CUDA 12.4's, and the driver checks each instruction against the version that is claimed.
std::string backdated(std::string ptx) {
  const size_t line = ptx.find("\n.version ");
  return line == std::string::npos ? ptx
                                   : ptx.replace(line, ptx.find('\n', line + 1) - line, "\n.version 8.4");
}

// It works in the primary context, which PyTorch and the CUDA runtime use too.
class CudaDevice final : public Device, public std::enable_shared_from_this<CudaDevice> {
 public:
  explicit CudaDevice(const Description& gpu) : Device(gpu, {.builds_on_any_thread = true}) {
    cu_.check(cu_.cuDevicePrimaryCtxRetain(&context_, device_), "open " + description.device);
  }
  ~CudaDevice() override { cu_.cuDevicePrimaryCtxRelease(device_); }

  Memory allocate_own(int64_t bytes) override {
    const Current current(context_);
    CUdeviceptr address = 0;
    const CUresult status = cu_.cuMemAlloc(&address, std::max<int64_t>(bytes, 1));
    if (status == CUDA_ERROR_OUT_OF_MEMORY) {
      size_t free = 0, total = 0;
      cu_.cuMemGetInfo(&free, &total);
      throw OutOfMemory(description.device, bytes, free, total);
    }
    cu_.check(status, "allocate device memory");
    return {address, nullptr, own(this, [address](auto* self) { self->cu_.cuMemFree(address); })};
  }

  Memory allocate_mapped(int64_t bytes) override {
    void* host = nullptr;
    call("allocate mapped memory", cu_.cuMemHostAlloc, &host, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    auto owner = own(host, cu_.cuMemFreeHost);
    CUdeviceptr address = 0;
    call("map host memory", cu_.cuMemHostGetDevicePointer, &address, host, 0);
    return {address, host, std::move(owner)};
  }

  void upload(Address to, const void* from, int64_t bytes, Stream stream) override {
    if (bytes != 0) call("copy to the GPU", cu_.cuMemcpyHtoDAsync, to, from, bytes, handle_of(stream));
  }

  void download(void* to, Address from, int64_t bytes, Stream stream) override {
    if (bytes != 0) call("copy from the GPU", cu_.cuMemcpyDtoHAsync, to, from, bytes, handle_of(stream));
    synchronize(stream);
  }

  void copy(Address to, Address from, int64_t bytes, Stream stream) override {
    if (bytes != 0) call("copy on the GPU", cu_.cuMemcpyDtoDAsync, to, from, bytes, handle_of(stream));
  }

  void fill(Address to, uint8_t byte, int64_t bytes, Stream stream) override {
    if (bytes != 0) call("fill device memory", cu_.cuMemsetD8Async, to, byte, bytes, handle_of(stream));
  }

  Function load(const plan::Kernel& kernel, const std::map<std::string, std::string>& /*headers*/) override {
    const int limit = cu_.attribute(device_, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    if (kernel.shared_bytes > limit) {
      fail(ErrorKind::Device,
           "kernel '{}' needs {} bytes of shared memory, but {} has {}; compile for this GPU", kernel.name,
           kernel.shared_bytes, description.name, limit);
    }
    const Current current(context_);
    const std::string action = formatted("load kernel '{}'", kernel.name);
    CUmodule module = nullptr;
    const bool is_newer =
        !kernel.ptx.empty() && cu_.attribute(device_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) > 8;
    const CUresult status = cu_.cuModuleLoadData(&module, (is_newer ? kernel.ptx : kernel.binary).c_str());
    if (status != CUDA_ERROR_UNSUPPORTED_PTX_VERSION ||
        cu_.cuModuleLoadData(&module, backdated(kernel.ptx).c_str()) != CUDA_SUCCESS) {
      cu_.check(status, action);
    }
    auto function = std::make_shared<CudaFunction>(CudaFunction{
        own(module, cu_.cuModuleUnload), nullptr, kernel.name, static_cast<unsigned>(kernel.threads),
        static_cast<unsigned>(kernel.shared_bytes), static_cast<unsigned>(kernel.cluster)});
    cu_.check(cu_.cuModuleGetFunction(&function->handle, module, kernel.name.c_str()), action);
    const auto set = [&](CUfunction_attribute which, int value) {
      cu_.check(cu_.cuFuncSetAttribute(function->handle, which, value), action);
    };
    if (kernel.shared_bytes > 0) set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes);
    if (kernel.skips_l1)
      set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
    if (kernel.cluster > 8) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    return function;
  }

  void batch(const std::function<void()>& work) override {
    const Current current(context_);
    work();
  }

  EncodedMap encode(const TensorMapShape& shape) override {
    const Current current(context_);
    CUtensorMap encoded{};
    void* address = std::bit_cast<void*>(shape.base);
    std::array<cuuint32_t, TensorMapShape::kMaxRank> box{}, steps{1, 1, 1, 1, 1};
    std::copy(shape.box.begin(), shape.box.end(), box.begin());
    if (shape.im2col) {
      std::copy(shape.traversal.begin(), shape.traversal.end(), steps.begin() + 1);
      const std::array<int, 3> lower{shape.lower[0], shape.lower[1], shape.lower[2]},
          upper{shape.upper[0], shape.upper[1], shape.upper[2]};
      cu_.check(cu_.cuTensorMapEncodeIm2col(
                    &encoded, data_type(shape), shape.rank, address, shape.sizes.data(), shape.strides.data(),
                    lower.data(), upper.data(), box[0], box[1], steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle_mode(shape.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                "encode an im2col tensor map");
    } else {
      cu_.check(cu_.cuTensorMapEncodeTiled(
                    &encoded, data_type(shape), shape.rank, address, shape.sizes.data(), shape.strides.data(),
                    box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_mode(shape.swizzle),
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                "encode a tensor map");
    }
    // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB.
    if (cu_.version <= 13010 && shape.span_bytes() < 131072) encoded.opaque[1] &= ~(uint64_t{1} << 21);
    return std::bit_cast<EncodedMap>(encoded);
  }

  void launch(const BoundLaunch& launch, Stream stream) override {
    const auto& function = function_of(launch);
    std::array<CUlaunchAttribute, 2> attributes{};
    unsigned count = 0;
    if (launch.is_dependent) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (function.cluster > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {function.cluster, 1, 1};
    }
    const CUlaunchConfig config{.gridDimX = launch.grid[0],
                                .gridDimY = launch.grid[1],
                                .gridDimZ = launch.grid[2],
                                .blockDimX = function.threads,
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = function.shared_bytes,
                                .hStream = handle_of(stream),
                                .attrs = attributes.data(),
                                .numAttrs = count};
    void* parameter = const_cast<std::byte*>(launch.arguments.data());
    const Current current(context_);
    std::optional<TraceRange> range;
    if (launch.label != nullptr) range.emplace(launch.label);
    const CUresult status = cu_.cuLaunchKernelEx(&config, function.handle, &parameter, nullptr);
    if (status != CUDA_SUCCESS) cu_.raise(status, launching(launch));
  }

  // Each kernel waits for those that it follows, so by induction for all before them. The graph is not
  // captured from a stream, since another thread's cudaDeviceSynchronize would fail during a capture.
  Executable build(const std::vector<BoundLaunch>& launches) override {
    constexpr std::string_view kAction = "build a graph";
    if (launches.empty()) return nullptr;
    const Current current(context_);
    auto built = std::make_shared<CudaGraph>();
    CUgraph graph = nullptr;
    cu_.check(cu_.cuGraphCreate(&graph, 0), kAction);
    built->source = own(graph, cu_.cuGraphDestroy);
    for (const BoundLaunch& each : launches) {
      CUgraphNode node = add_node(graph, each);
      CUgraphEdgeData edge{};
      if (each.is_dependent)
        edge = {CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
      const auto position = static_cast<int>(built->nodes.size());
      for (const int earlier : each.after.value_or(std::vector(std::min(position, 1), position - 1)))
        cu_.check(cu_.cuGraphAddDependencies_v2(graph, &built->nodes.at(earlier), &node, &edge, 1), kAction);
      built->functions.push_back(each.function);
      built->nodes.push_back(node);
    }
    CUgraphExec executable = nullptr;
    cu_.check(cu_.cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph");
    built->ready = own(executable, cu_.cuGraphExecDestroy);
    return built;
  }

  void update(const Executable& executable, size_t position, const BoundLaunch& launch) override {
    const auto& graph = *static_cast<const CudaGraph*>(executable.get());
    void* parameter = nullptr;
    const CUDA_KERNEL_NODE_PARAMS node = node_of(launch, parameter);
    call("update a graph", cu_.cuGraphExecKernelNodeSetParams, handle_of(graph), graph.nodes.at(position),
         &node);
  }

  void replay(const Executable& executable, Stream stream) override {
    if (!executable) return;
    call("launch a graph", cu_.cuGraphLaunch, handle_of(*static_cast<const CudaGraph*>(executable.get())),
         handle_of(stream));
  }

  void synchronize(Stream stream) override {
    call("finish the GPU's work", cu_.cuStreamSynchronize, handle_of(stream));
  }

  bool is_capturing(Stream stream) override {
    if (stream == nullptr) return false;  // the default stream cannot be captured
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    call("use the stream", cu_.cuStreamIsCapturing, handle_of(stream), &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  OwnStream create_stream() override {
    CUstream stream = nullptr;
    call("create a stream", cu_.cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return own(stream, cu_.cuStreamDestroy);
  }

  Event create_event(bool is_timed) override {
    CUevent event = nullptr;
    call("create an event", cu_.cuEventCreate, &event, is_timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
    return own(event, cu_.cuEventDestroy);
  }

  void record(const Event& event, Stream stream) override {
    call("record an event", cu_.cuEventRecord, handle_of(event), handle_of(stream));
  }

  void wait_on_stream(const Event& event, Stream stream) override {
    call("wait for another stream", cu_.cuStreamWaitEvent, handle_of(stream), handle_of(event), 0);
  }

  void wait_on_host(const Event& event) override {
    call("finish the GPU's work", cu_.cuEventSynchronize, handle_of(event));
  }

 private:
  // Clones and instances of a graph share its user objects, and a replay holds them until it has finished.
  void watch_capture(Stream stream, void* ticket) override {
    constexpr std::string_view kAction = "join the stream's capture";
    const Current current(context_);
    CUuserObject object = nullptr;
    cu_.check(cu_.cuUserObjectCreate(&object, ticket, mark_unused, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
              kAction);
    const auto reference = own(object, [this](CUuserObject ours) { cu_.cuUserObjectRelease(ours, 1); });
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = nullptr;
    cu_.check(
        cu_.cuStreamGetCaptureInfo_v3(handle_of(stream), &status, nullptr, &graph, nullptr, nullptr, nullptr),
        kAction);
    // A capture that has failed has no graph, and the first launch says so.
    if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
      cu_.check(cu_.cuGraphRetainUserObject(graph, object, 1, 0), kAction);
  }

  double seconds_between(const Event& start, const Event& end) override {
    float milliseconds = 0;
    call("read a timer", cu_.cuEventElapsedTime, &milliseconds, handle_of(start), handle_of(end));
    return milliseconds * 1e-3;
  }

  CUgraphNode add_node(CUgraph graph, const BoundLaunch& launch) const {
    const auto& function = function_of(launch);
    std::optional<TraceRange> range;
    if (launch.label != nullptr) range.emplace(launch.label);
    void* parameter = nullptr;
    const CUDA_KERNEL_NODE_PARAMS parameters = node_of(launch, parameter);
    CUgraphNode node = nullptr;
    CUresult status = cu_.cuGraphAddKernelNode(&node, graph, nullptr, 0, &parameters);
    if (status == CUDA_SUCCESS && function.cluster > 1) {
      CUkernelNodeAttrValue cluster{};
      cluster.clusterDim = {function.cluster, 1, 1};
      status = cu_.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster);
    }
    if (status != CUDA_SUCCESS) cu_.raise(status, launching(launch));
    return node;
  }

  template <class Entry, class... Arguments>
  void call(std::string_view action, Entry entry, Arguments... arguments) const {
    const Current current(context_);
    cu_.check(entry(arguments...), action);
  }

  // Releases a driver object with its last reference, and keeps the context alive until then.
  template <class Handle, class Release>
  std::shared_ptr<void> own(Handle* handle, Release release) {
    return std::shared_ptr<Handle>(handle, [self = shared_from_this(), release](Handle* released) {
      const Current current(self->context_);
      release(released);
    });
  }

  const CudaDriver& cu_ = cuda_driver();
  CUdevice device_ = cu_.device(description.ordinal);
  CUcontext context_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_cuda(const Description& description) {
  return std::make_shared<CudaDevice>(description);
}

}  // namespace ingot::gpu
