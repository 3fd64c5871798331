// Passes that merge the work of several steps. pipeline.cpp gives the order; each pass's file says what it
// does.
#pragma once

#include "codegen/steps/step.h"

namespace ingot::codegen {

void fuse_gates(Program& program);
void fold_norms(Program& program);
void fuse_squeeze_excite(Program& program);
void fuse_row_statistics(Program& program);
void fuse_norm_inputs(Program& program);
void fuse_quantizers(Program& program);
void store_cell_moments(Program& program);
void fuse_pools(Program& program);
void chain_matmuls(Program& program);
void fuse_prologues(Program& program);
void fuse_cache_steps(Program& program);
void share_key_heads(Program& program);
void project_attention(Program& program);
void split_sums(Program& program);

}  // namespace ingot::codegen
