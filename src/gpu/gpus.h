// The machine's GPUs, of either vendor.
#pragma once

#include "gpu/device.h"
#include "target/target.h"

namespace ingot::gpu {

// Neither creates a context. If the vendor has no GPU here, the error says why.
std::vector<Description> list_gpus(Vendor vendor);
std::vector<Description> all_gpus();
std::string driver_version(Vendor vendor);  // "CUDA 13.0"

// "cuda:N", "hip:N" or "emulator", which plays a GPU for `target`. The error says what is missing and what to
// do.
std::shared_ptr<Device> open_device(const std::string& name, const Target& target = all_targets()[0]);

// Each vendor's part of the above.
std::vector<Description> list_cuda_gpus();
std::string cuda_version();
std::shared_ptr<Device> open_cuda(const Description& description);
std::vector<Description> list_hip_gpus();
std::string hip_version();
std::shared_ptr<Device> open_hip(const Description& description);

}  // namespace ingot::gpu

// The one entry of the emulator's library.
extern "C" void ingot_make_emulator(const ingot::Target& target, std::shared_ptr<ingot::gpu::Device>* device);
