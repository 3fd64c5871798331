#pragma once

#include <string>
#include <vector>

namespace ingot {

struct Finished {
  bool succeeded = false;
  std::string output;  // both streams; or why it did not start
};

// Runs a program from PATH, without a shell, and waits for it. `input` is a descriptor for it to read.
Finished run_program(std::vector<std::string> words, int input = 0);

}  // namespace ingot
