// The .ingot file, as docs/file-format.md specifies it.
#pragma once

#include "plan/disk.h"
#include "plan/plan.h"

namespace ingot::plan {

struct File {
  std::vector<Plan> plans;
  std::vector<HostTensor> weights;  // in the order of the first plan's; the data of those left out is null
};

enum class Checksums { Check, Ignore };  // a fuzzer would never get past them

// Checks version, checksums and the plan.
File read_file(const std::string& path);
File read_file(const FileBytes& file, Checksums checksums);
void write_file(const std::string& path, const std::vector<Plan>& plans,
                const std::vector<HostTensor>& weights);

}  // namespace ingot::plan
