#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "gpu/device.h"

namespace ingot::emulator {

// A kernel's source, compiled for the host with the emulator's headers in place of kernels/arch/.
struct Module {
  std::shared_ptr<void> library;
  void (*entry)(const void* parameters) = nullptr;
  size_t parameter_bytes = 0;
  int max_threads = 0;
  gpu::Extent image;
};

// Writes the headers into the cache, and returns their folder. Its name stands for their contents.
std::filesystem::path install_headers(std::map<std::string, std::string> headers);
Module compile_module(const plan::Kernel& kernel, const std::filesystem::path& headers);

// The files under emulator/include/, by their path there.
const std::map<std::string, std::string>& embedded_headers();

}  // namespace ingot::emulator
