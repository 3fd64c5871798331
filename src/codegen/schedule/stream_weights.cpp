// With up to 16 rows, a large linear layer only streams its weights, and tiles of 64 rows would slow that.
// Such sizes get a kernel of their own. Small layers keep theirs, which can share a launch and prefetch for
// the next.
#include "codegen/families/matmul/product.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

bool gains_from_streaming(const Product& product) {
  constexpr int64_t kLeastBytes = 8 << 20;
  return product.is_plain_half_layer() && !product.machine.has_mfma() && product.m().min() <= kFewRows &&
         bytes_for(product.b.dtype, product.n() * product.depth()).constant() >= kLeastBytes;
}

}  // namespace

void stream_weights(Program& program) {
  for (Step& step : program.steps) {
    Variant& first = step.variants[0];
    const auto* matmul = first.as<Matmul>();
    if (matmul == nullptr || step.prepares() || !gains_from_streaming(matmul->product)) continue;
    const Variant few{few_rows_of(matmul->product), first.when, 0, kFewRows};
    if (matmul->product.m().max() <= kFewRows) {
      first = few;
    } else {
      first.least = kFewRows + 1;
      step.variants.insert(step.variants.begin(), few);
    }
  }
}

}  // namespace ingot::codegen
