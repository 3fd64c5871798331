// The .ingot file, as docs/file-format.md specifies it.
#pragma once

#include "plan/plan.h"

namespace ingot::plan {

struct File {
  Plan plan;
  std::vector<HostTensor> weights;  // in the order of Plan::weights; the data of those left out is null
};

// Checks version, checksums and the plan. The weights point into a mapping of the file.
File read_file(const std::string& path);
void write_file(const std::string& path, const Plan& plan, const std::vector<HostTensor>& weights);

}  // namespace ingot::plan
