// Compiles one kernel for a process whose own NVRTC is busy.
#include "tune/compilers.h"

int main(int count, char** words) { return ingot::tune::run_nvrtc_helper({words + 1, words + count}); }
