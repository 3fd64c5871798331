#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/format.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "base/types.h"
#include "codegen/render/headers.h"
#include "tune/timers.h"

namespace ingot::tune {
namespace {

constexpr int64_t kFlushBytes = int64_t{128} << 20;  // over twice L2
constexpr int kTrials = 5;
constexpr int64_t kMostRepeats = 24;

// Candidates add in different orders, and an epilogue may be steep, so a few elements may differ freely.
bool agree(const std::vector<float>& a, const std::vector<float>& b) {
  size_t differing = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const bool close = std::abs(a[i] - b[i]) <= 0.01F + 0.02F * std::abs(a[i]);
    if (!close && (std::isfinite(a[i]) || std::isfinite(b[i]))) ++differing;
  }
  return differing <= 2 + a.size() / 100;
}

}  // namespace

KernelTimer::KernelTimer(gpu::Device& device, const codegen::Program& program)
    : device_(device),
      program_(program),
      flush_(device.allocate(kFlushBytes)),
      error_word_(device.allocate(sizeof(uint32_t))),
      noise_(device) {}

void KernelTimer::upload(const codegen::Content& content, const SymbolValues& symbols,
                         const gpu::Bindings& bindings) {
  const codegen::View& view = content.view;
  if (view.buffer == codegen::View::kNoBuffer || bindings.buffers[view.buffer] == 0) return;
  const int64_t width = size_of(view.dtype), start = view.layout.offset.evaluate(symbols);
  std::vector<std::byte> bytes(program_.buffers[view.buffer].bytes);
  for (int64_t i = start; i < std::ssize(bytes) / width; ++i) {
    const int64_t value = content.value(i - start);
    std::memcpy(&bytes[i * width], &value, width);
  }
  device_.upload(bindings.buffers[view.buffer], bytes.data(), std::ssize(bytes), nullptr);
  device_.synchronize(nullptr);
}

// Its first and last elements, where the ragged tiles are.
std::vector<float> KernelTimer::sample_result(const codegen::View& result, const SymbolValues& symbols,
                                              const gpu::Bindings& bindings) {
  // One step of a narrow type is more than `agree` allows, but few sums lie so near to a rounding.
  if (!is_storage(result.dtype) && result.dtype != DType::F32) return {};
  const int64_t width = size_of(result.dtype), span = result.layout.span().evaluate(symbols);
  const int64_t count = std::min<int64_t>(span, 1 << 15);
  const gpu::Address first = bindings.buffers[result.buffer] + result.layout.offset.evaluate(symbols) * width;
  const HostTensor elements = HostTensor::allocate(result.dtype, {count});
  std::vector<float> values;
  for (const int64_t start : {int64_t{0}, span - count}) {
    device_.download(elements.data.get(), first + start * width, elements.bytes(), nullptr);
    for (int64_t i = 0; i < count; ++i) values.push_back(static_cast<float>(load_float(elements, i)));
  }
  return values;
}

std::vector<double> KernelTimer::run(const codegen::Step& step, const codegen::Variant& variant,
                                     const std::vector<codegen::Rendered>& candidates) {
  const auto repeats =
      static_cast<int64_t>(std::clamp(400e-6 / variant.candidates[0].estimate, 4.0, double{kMostRepeats}));
  std::vector<gpu::Bindings> bindings(
      repeats, {std::vector<gpu::Address>(program_.buffers.size()), error_word_.address});
  if (std::exchange(step_, &step) != &step) memory_.clear(), functions_.clear();
  std::vector<int> buffers = candidates[0].launch.reads;
  for (const int buffer : candidates[0].launch.writes) {
    if (buffer != step.result.buffer) buffers.push_back(buffer);
  }
  buffers.push_back(step.result.buffer);
  for (const int buffer : buffers) {
    const codegen::Buffer& info = program_.buffers[buffer];
    const int64_t bytes = round_up(info.bytes, 256).constant();
    const bool is_cold = info.is_weight || info.is_parameter;
    const int64_t copies = is_cold ? std::min(kMostRepeats, 1 + kFlushBytes / bytes) : 1;
    gpu::Memory& memory = memory_[buffer];
    if (!memory.owner) memory = noise_.buffer(info.dtype, bytes * copies);
    for (int64_t i = 0; i < repeats; ++i) bindings[i].buffers[buffer] = memory.address + i % copies * bytes;
  }
  for (const codegen::Content& content : variant.contents) {
    for (int64_t i = 0; i < (content.view.is_settled() ? repeats : 1); ++i)
      upload(content, variant.sample, bindings[i]);
  }
  // A kernel may read one part of a concatenation and write another.
  const bool can_clear = std::count(buffers.begin(), buffers.end(), step.result.buffer) == 1;

  std::vector<gpu::Executable> chains;
  auto functions = transformed(candidates, [&](const auto& each) { return functions_[each.kernel.source]; });
  // Side by side, since the driver may have PTX to compile.
  parallel_for(std::ssize(candidates), [&](int64_t i) {
    if (!functions[i]) functions[i] = device_.load(candidates[i].kernel, codegen::kernel_headers());
  });
  std::vector<float> expected;
  for (const codegen::Rendered& candidate : candidates) {
    check_interrupt();
    functions_[candidate.kernel.source] = functions[chains.size()];
    std::vector<gpu::BoundLaunch> launches;
    for (const gpu::Bindings& each : bindings) {
      launches.push_back(
          gpu::bind(device_, candidate.launch, functions[chains.size()], variant.sample, each));
      launches.back().is_dependent = program_.machine.target->has_dependent_launch;
    }
    chains.push_back(device_.build(launches));
    if (can_clear)
      device_.fill(memory_[step.result.buffer].address, 0, program_.buffers[step.result.buffer].bytes,
                   nullptr);
    device_.replay(chains.back(), nullptr);
    const std::vector<float> result = sample_result(step.result, variant.sample, bindings[0]);
    if (chains.size() == 1) expected = result;
    if (!agree(expected, result)) {
      fail(ErrorKind::Internal, "kernels {} and {} disagree on '{}'; please report this",
           candidates[0].kernel.name, candidate.kernel.name, step.summary);
    }
  }

  // Interleaved, so that a drifting clock treats all alike.
  std::vector<std::array<double, kTrials>> trials(chains.size());
  for (int trial = 0; trial < kTrials; ++trial) {
    for (size_t i = 0; i < chains.size(); ++i) {
      check_interrupt();
      device_.fill(flush_.address, 0, kFlushBytes, nullptr);
      trials[i][trial] = device_.time({chains[i]}, nullptr)[0];
    }
  }
  return transformed(trials, [&](auto times) {
    std::ranges::sort(times);
    return times[kTrials / 2] / static_cast<double>(repeats);
  });
}

}  // namespace ingot::tune
