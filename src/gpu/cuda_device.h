#pragma once

#include "gpu/device.h"

namespace ingot::gpu {

std::shared_ptr<Device> open_cuda(int ordinal);

}  // namespace ingot::gpu
