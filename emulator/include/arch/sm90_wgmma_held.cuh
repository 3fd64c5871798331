// The emulator's wgmma takes every form.
#pragma once

#include "arch/sm90_wgmma.cuh"
