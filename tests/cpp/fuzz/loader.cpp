// A libFuzzer target for the loader, with checksums off. A file that it accepts is also prepared and run on
// the mock driver, whose device memory is the heap, so AddressSanitizer sees any copy that leaves its block.
// The seeds are compiled files without their kernels, which would only slow it down.
#include <cstring>

#include "../driver/mock_cuda.h"
#include "ir/graph.h"
#include "runtime/engine.h"

namespace ingot {
namespace {

constexpr int64_t kMostBytes = 1 << 16;

// False if a test cannot afford them.
bool make_tensors(const std::vector<plan::Port>& ports, const SymbolValues& symbols,
                  std::vector<HostTensor>& tensors, std::vector<TensorView>& views) {
  for (const plan::Port& port : ports) {
    const std::vector<int64_t> shape = runtime::evaluate(port.shape, symbols);
    int64_t bytes = size_of(port.dtype);
    for (const int64_t size : shape) {
      if (size < 0 || size > kMostBytes || (bytes *= std::max<int64_t>(size, 1)) > kMostBytes) return false;
    }
    views.push_back(view_of(tensors.emplace_back(HostTensor::allocate(port.dtype, shape))));
  }
  return true;
}

void load_and_run(std::string_view bytes) {
  plan::File file = plan::read_file({.bytes = bytes}, plan::Checksums::Ignore);
  if (file.plans[0].target == "cpu") {
    ir::deserialize(file.plans[0].graph);  // to evaluate it could take any time
    return;
  }
  runtime::Placement placement = runtime::place(file.plans[0].target, "cuda:0");
  runtime::Engine engine(std::move(file), std::move(placement));
  const SymbolValues symbols = runtime::largest_symbols(engine.plan());
  std::vector<HostTensor> tensors;
  std::vector<TensorView> inputs, outputs;
  if (make_tensors(engine.plan().inputs, symbols, tensors, inputs) &&
      make_tensors(engine.plan().outputs, symbols, tensors, outputs)) {
    engine.run(inputs, outputs, nullptr);
  }
}

}  // namespace
}  // namespace ingot

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  mock_cuda.logs = false;
  try {
    ingot::load_and_run({data, size});
  } catch (const ingot::Error&) {  // any other exception is a finding
  }
  return 0;
}

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);

// Most bytes are weights and binaries, which the loader only copies. So this changes a short stretch of the
// header, whose length it then corrects, or of the data. Now and then it changes the file as it comes.
extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  constexpr size_t kStretch = 24;
  uint64_t header = 0;
  if (size >= sizeof(header)) std::memcpy(&header, data, sizeof(header));
  if (seed % 16 == 0 || header <= kStretch || header > size - sizeof(header) || size + kStretch > most)
    return LLVMFuzzerMutate(data, size, most);

  const bool in_header = seed % 4 != 1;
  const size_t start = sizeof(header) + seed / 16 % ((in_header ? header : size - sizeof(header)) - kStretch);
  std::array<char, 2 * kStretch> stretch{};
  std::memcpy(stretch.data(), data + start, kStretch);
  size_t length = LLVMFuzzerMutate(stretch.data(), kStretch, stretch.size());
  if (!in_header) length = kStretch;
  std::memmove(data + start + length, data + start + kStretch, size - start - kStretch);
  std::memcpy(data + start, stretch.data(), length);
  header += length - kStretch;
  std::memcpy(data, &header, sizeof(header));
  return size + length - kStretch;
}
