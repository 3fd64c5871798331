// The GPUs that Ingot compiles for, a row each. Other code asks a row what its GPUs can do, never its name.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ingot {

enum class Vendor { Nvidia, Amd };

// The matrix instructions that the tiled kernels use.
enum class MatrixCores { Mma, Mfma };

// The GPU that a target's cost models describe.
struct Card {
  std::string_view name;
  int multiprocessors;
  double hertz;
  int shared_bytes, registers;  // of a multiprocessor
  // What a multiprocessor does in one clock: operations on halves and on floats, and bytes of shared memory.
  int half_flops, float_flops, shared_rate;
  unsigned dies = 1;            // with an L2 each
  bool flushes_halves = false;  // its matrix cores take subnormal ones as zero
};

struct Target {
  std::string_view name;
  Vendor vendor;
  std::string_view hardware;        // for messages: "the model needs ..."
  std::string_view architecture;    // for the kernel compiler
  bool runs_on_later_gpus = false;  // through PTX

  MatrixCores cores = MatrixCores::Mma;
  int wave_threads = 32;                   // that share a matrix core
  bool has_wgmma = false;                  // and TMA
  bool has_int8 = false, has_fp8 = false;  // in the matrix instructions that the kernels use
  bool has_dependent_launch = false;
  int largest_cluster = 1;

  int shared_bytes;           // the most that a block may have
  int portable_shared_bytes;  // the most for kernels that also serve other targets of the vendor
  int parameter_bytes;        // the most that a grouped kernel may take
  Card card;
  // The rules for filling a GPU, such as what to group and to split, were measured on this one. They keep to
  // its figures unless a device is at hand.
  Card measured_card;
};

// Within a vendor, the best first.
std::span<const Target> all_targets();
const Target* find_target(std::string_view name);  // null for "cpu", which has no row
const Target& target_named(std::string_view name);
// The names of the targets whose models run on a GPU of this architecture ("sm_86"), the best first.
std::vector<std::string> targets_for(std::string_view architecture);
// What to compile for when the GPU is unknown.
const Target& default_target(Vendor vendor);

}  // namespace ingot
