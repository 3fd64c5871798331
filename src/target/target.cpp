#include "target/target.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/format.h"

namespace ingot {
namespace {

constexpr int kKiB = 1024;

constexpr Card kH100{"H100", 132, 1.7e9, 228 * kKiB, 65536, 4096, 256, 128};
// AMD's published figures. An MI250X is two GPUs, and this is one of them.
constexpr Card kMi250x{"MI250X", 110, 1.7e9, 64 * kKiB, 131072, 1024, 256, 128, 1, true};
constexpr Card kMi300x{"MI300X", 304, 2.1e9, 64 * kKiB, 131072, 2048, 256, 128, 8};

// CUDA allows 32764 bytes of parameters since 12.1. HIP allows 4096, and adds 256 of its own.
constexpr int kCudaParameters = 16 * kKiB, kHipParameters = 3840;

constexpr Target cdna(std::string_view name, std::string_view hardware, const Card& card) {
  return {.name = name,
          .vendor = Vendor::Amd,
          .hardware = hardware,
          .architecture = name,
          .cores = MatrixCores::Mfma,
          .wave_threads = 64,
          .shared_bytes = 64 * kKiB,
          .portable_shared_bytes = 64 * kKiB,
          .parameter_bytes = kHipParameters,
          .card = card,
          .measured_card = kH100};
}

constexpr std::array kTargets{
    Target{.name = "sm_90",
           .vendor = Vendor::Nvidia,
           .hardware = "NVIDIA Hopper's tensor cores (H100, H200)",
           .architecture = "sm_90a",
           .has_wgmma = true,
           .has_int8 = true,
           .has_fp8 = true,
           .has_dependent_launch = true,
           .largest_cluster = 8,
           .shared_bytes = 227 * kKiB,
           .portable_shared_bytes = 99 * kKiB,
           .parameter_bytes = kCudaParameters,
           .card = kH100,
           .measured_card = kH100},
    // Its GPUs have from 20 to 188 multiprocessors. The H100 is the one that its kernels were timed on.
    Target{.name = "sm_80",
           .vendor = Vendor::Nvidia,
           .hardware = "the tensor cores of NVIDIA's Ampere (A100) or later",
           .architecture = "sm_80",
           .runs_on_later_gpus = true,
           .has_int8 = true,
           .shared_bytes = 99 * kKiB,
           .portable_shared_bytes = 99 * kKiB,
           .parameter_bytes = kCudaParameters,
           .card = kH100,
           .measured_card = kH100},
    cdna("gfx942", "an AMD Instinct MI300", kMi300x),
    cdna("gfx90a", "an AMD Instinct MI200", kMi250x),
};

// 86 for "sm_86", and 0 for what is not NVIDIA's.
int compute_capability(std::string_view architecture) {
  int number = 0;
  if (architecture.starts_with("sm_")) std::from_chars(architecture.begin() + 3, architecture.end(), number);
  return number;
}

}  // namespace

std::span<const Target> all_targets() { return kTargets; }

const Target* find_target(std::string_view name) {
  const auto* found = std::ranges::find(kTargets, name, &Target::name);
  return found == kTargets.end() ? nullptr : found;
}

const Target& target_named(std::string_view name) {
  const Target* target = find_target(name);
  if (target == nullptr)
    fail(ErrorKind::Device, "the target '{}' is unknown to this version of Ingot; upgrade it", name);
  return *target;
}

std::vector<std::string> targets_for(std::string_view architecture) {
  std::vector<std::string> names;
  for (const Target& target : kTargets) {
    const bool is_later = compute_capability(architecture) > compute_capability(target.name);
    if (target.name == architecture || (target.runs_on_later_gpus && is_later))
      names.emplace_back(target.name);
  }
  return names;
}

const Target& default_target(Vendor vendor) {
  const auto rank = [&](const Target& each) {
    return std::pair(each.vendor == vendor, each.runs_on_later_gpus);
  };
  return *std::ranges::max_element(kTargets, {}, rank);
}

}  // namespace ingot
