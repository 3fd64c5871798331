// It includes cuda.h, so each function has the signature and the versioned name that the driver's has.
#include "mock_cuda.h"

#include <cuda.h>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <thread>

MockCuda mock_cuda;
thread_local std::vector<int> mock_contexts;

struct CUmod_st {
  std::string function;
};
struct CUevent_st {};
struct CUgraphNode_st {
  size_t position;
  std::string name;
  std::vector<char> parameters;
  std::string description;
  std::vector<int> after;
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};
struct CUuserObject_st {
  std::shared_ptr<void> reference;  // the creator's
};
struct CUstream_st {};

namespace {

constexpr size_t kSizeBytes = 16;  // before each allocation
const std::thread::id kMainThread = std::this_thread::get_id();

bool is_logged() { return std::this_thread::get_id() == kMainThread && mock_cuda.logs; }

template <class T>
T add(T& counter, int64_t amount) {
  return std::atomic_ref(counter).fetch_add(static_cast<T>(amount), std::memory_order_relaxed);
}

// Like the driver, it needs a current context.
CUresult done(const std::string& entry = "") {
  if (mock_contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (!entry.empty() && is_logged()) mock_cuda.log.push_back(entry);
  return CUDA_SUCCESS;
}

std::string on(CUstream stream) { return " on " + std::to_string(std::bit_cast<uintptr_t>(stream)); }

template <class T>
CUresult create(T** handle, const std::string& entry = "") {
  *handle = new T;
  add(mock_cuda.objects, 1);
  return done(entry);
}

template <class T>
CUresult destroy(T* handle) {
  delete handle;
  add(mock_cuda.objects, mock_contexts.empty() ? 0 : -1);
  return done();
}

template <class T, class Value>
CUresult give(T* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

CUresult move(void* to, const void* from, size_t bytes, const std::string& name, CUstream stream) {
  std::memcpy(to, from, bytes);
  return done(name + " " + std::to_string(bytes) + on(stream));
}

char* host(CUdeviceptr address) { return std::bit_cast<char*>(address); }

// A kernel that has a body takes three words.
std::vector<char> copy_of_parameters(const std::string& kernel, void** parameters) {
  const auto* bytes = static_cast<const char*>(*parameters);
  return {bytes, bytes + (mock_cuda.kernels.contains(kernel) ? 24 : 0)};
}

}  // namespace

CUresult cuDriverGetVersion(int* version) { return give(version, mock_cuda.version); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR_MOCK"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "the mock refuses"); }
CUresult cuInit(unsigned) { return mock_cuda.gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return give(count, static_cast<int>(mock_cuda.gpus.size())); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, size_t{80} << 20); }
CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = mock_cuda.free_bytes;
  return cuDeviceTotalMem(total, 0);
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  add(mock_cuda.objects, -1);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  const intptr_t device = mock_contexts.empty() ? -1 : mock_contexts.back();
  return give(context, std::bit_cast<CUcontext>(device + 1));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  mock_contexts.push_back(static_cast<int>(std::bit_cast<intptr_t>(context)) - 1);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  mock_contexts.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuMemHostAlloc(void** memory, size_t, unsigned) {
  return create(reinterpret_cast<uint64_t**>(memory));
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* memory, unsigned) {
  return give(address, std::bit_cast<CUdeviceptr>(memory));
}
CUresult cuMemFreeHost(void* memory) { return destroy(static_cast<uint64_t*>(memory)); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return move(host(to), from, bytes, "upload", stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return move(to, host(from), bytes, "download", stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return move(host(to), host(from), bytes, "copy", stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream) {
  std::memset(host(to), byte, bytes);
  return done();
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return create(module); }
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  module->function = name;
  return give(function, reinterpret_cast<CUfunction>(module));
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return done(); }

CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return done("synchronize" + on(stream)); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) { return done("wait" + on(stream)); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return give(status, stream == mock_cuda.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                    : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuGraphCreate(CUgraph* graph, unsigned) { return create(graph); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(reinterpret_cast<CUgraph>(graph)); }

CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent, CUstream stream) { return done("record" + on(stream)); }
CUresult cuEventSynchronize(CUevent) { return done("synchronize"); }

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return give(milliseconds, 1.0F);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  mock_cuda.gpus.at(device).first.copy(name, length - 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, mock_cuda.gpus.at(device).second / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, mock_cuda.gpus.at(device).second % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, 227 * 1024);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  add(mock_cuda.objects, 1);
  return give(context, std::bit_cast<CUcontext>(intptr_t{device} + 1));
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > add(mock_cuda.free_bytes, 0)) return CUDA_ERROR_OUT_OF_MEMORY;
  auto* block = static_cast<size_t*>(::operator new(kSizeBytes + bytes));
  *block = bytes;
  *address = std::bit_cast<CUdeviceptr>(block) + kSizeBytes;
  add(mock_cuda.free_bytes, -static_cast<int64_t>(bytes));
  add(mock_cuda.objects, 1);
  return done("allocate " + std::to_string(bytes));
}

CUresult cuMemFree(CUdeviceptr address) {
  auto* block = std::bit_cast<size_t*>(address - kSizeBytes);
  add(mock_cuda.free_bytes, static_cast<int64_t>(*block));
  ::operator delete(block);
  add(mock_cuda.objects, -1);
  return done();
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*,
                                const cuuint64_t* sizes, const cuuint64_t*, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  std::memset(map, 0xFF, sizeof(*map));
  return done("tiled, last size " + std::to_string(sizes[rank - 1]) + ", last box " +
              std::to_string(box[rank - 1]) + ", swizzle " + std::to_string(swizzle));
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*,
                                 const cuuint64_t*, const cuuint64_t*, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  std::memset(map, 0xFF, sizeof(*map));
  std::string entry = "im2col";
  for (const int64_t n :
       std::initializer_list<int64_t>{lower[0], lower[1], upper[0], upper[1], channels, pixels}) {
    entry += " " + std::to_string(n);
  }
  for (cuuint32_t axis = 0; axis < rank; ++axis) entry += " " + std::to_string(steps[axis]);
  return done(entry);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const std::string& name = reinterpret_cast<CUmodule>(function)->function;
  std::string entry = name + " x " + std::to_string(config->gridDimX);
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      entry += ", cluster " + std::to_string(attribute.value.clusterDim.x * attribute.value.clusterDim.y);
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      entry += attribute.value.programmaticStreamSerializationAllowed != 0 ? ", dependent" : "";
    }
  }
  const auto body = mock_cuda.kernels.find(name);
  if (body != mock_cuda.kernels.end()) body->second(*parameters);
  return done("launch " + entry + on(config->hStream));
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
  if (mock_cuda.refuses_graphs) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::string& name = reinterpret_cast<CUmodule>(launch->func)->function;
  graph->nodes.push_back({graph->nodes.size(), name, copy_of_parameters(name, launch->kernelParams),
                          name + " x " + std::to_string(launch->gridDimX)});
  *node = &graph->nodes.back();
  return done();
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID,
                                       const CUkernelNodeAttrValue* value) {
  node->description += ", cluster " + std::to_string(value->clusterDim.x);
  return done();
}

CUresult cuGraphAddDependencies_v2(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edge, size_t) {
  if ((*from)->position >= (*to)->position) return CUDA_ERROR_INVALID_VALUE;
  (*to)->after.push_back(static_cast<int>((*from)->position));
  if (edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) (*to)->description += ", dependent";
  return done();
}

CUresult cuStreamGetCaptureInfo_v3(CUstream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
  *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return done();
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn on_destroy, unsigned, unsigned) {
  const CUresult status = create(object);
  (*object)->reference = {data, on_destroy};
  return status;
}
CUresult cuUserObjectRelease(CUuserObject object, unsigned) { return destroy(object); }
CUresult cuGraphRetainUserObject(CUgraph, CUuserObject object, unsigned, unsigned) {
  mock_cuda.captured_objects.push_back(object->reference);
  return done();
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode source,
                                        const CUDA_KERNEL_NODE_PARAMS* launch) {
  CUgraphNode_st& node = reinterpret_cast<CUgraph>(executable)->nodes.at(source->position);
  node.parameters = copy_of_parameters(node.name, launch->kernelParams);
  return done("update " + node.name + " x " + std::to_string(launch->gridDimX));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  *executable = reinterpret_cast<CUgraphExec>(new CUgraph_st(*graph));
  add(mock_cuda.objects, 1);
  return done("instantiate");
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  if (is_logged()) mock_cuda.replayed.clear(), mock_cuda.edges.clear();
  for (const CUgraphNode_st& node : reinterpret_cast<CUgraph>(executable)->nodes) {
    if (is_logged()) mock_cuda.replayed.push_back(node.description), mock_cuda.edges.push_back(node.after);
    if (!node.parameters.empty()) mock_cuda.kernels.at(node.name)(node.parameters.data());
  }
  return done("replay" + on(stream) + " of cuda:" + std::to_string(mock_contexts.back()));
}

// A profiler's side of NVTX, which opens this library where NVTX_INJECTION64_PATH names it.
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t table_of) {
  NvtxFunctionTable slots = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(table_of(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &slots, &size);
  const nvtxDomainRangePushEx_impl_fntype push = [](nvtxDomainHandle_t, const nvtxEventAttributes_t* range) {
    if (is_logged() && mock_cuda.traces) mock_cuda.log.push_back(std::string("{ ") + range->message.ascii);
    return 0;
  };
  const nvtxDomainRangePop_impl_fntype pop = [](nvtxDomainHandle_t) {
    if (is_logged() && mock_cuda.traces) mock_cuda.log.emplace_back("}");
    return 0;
  };
  *slots[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *slots[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
