// A stand-in for libcuda.so.1. Its device memory is host memory, and it logs what the main thread puts on
// streams. It takes no lock, which would hide races from ThreadSanitizer.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

struct MockCuda {
  int version = 13000;
  std::vector<std::pair<std::string, int>> gpus{{"NVIDIA H100", 90},
                                                {"NVIDIA H100", 90}};  // with major*10 + minor
  size_t free_bytes = size_t{64} << 20;
  std::map<std::string, std::function<void(const void* parameters)>> kernels;  // by name; others do nothing
  void* capturing = nullptr;  // a stream that the caller is capturing
  std::vector<std::shared_ptr<void>>
      captured_objects;  // that its graph holds; clear it to destroy that graph
  bool refuses_graphs = false;

  bool logs = true;
  std::vector<std::string> log;  // with NVTX ranges as "{ label" and "}", if `traces` is on too
  bool traces = false;
  std::vector<std::string> replayed;    // the nodes of the last graph
  std::vector<std::vector<int>> edges;  // for each of those, the nodes that it waits for
  int objects = 0;                      // of all kinds, that are not yet released
};

extern thread_local std::vector<int> mock_contexts;  // the stack of current ones, by device

extern MockCuda mock_cuda;
