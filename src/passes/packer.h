// Rebuilds a graph over a padded batch so that it computes on the real tokens alone.
#pragma once

#include <map>
#include <unordered_map>

#include "passes/token_axes.h"

namespace ingot::passes {

struct Tokens {
  Size count;
  ir::Value offsets;          // I32, [batch + 1]
  ir::Value sequence, place;  // I64, [count]: where each lies in the padded batch
};

// A value of the old graph has up to two forms in the new one. Packed, it has its rank, with the tokens on
// the length's axis and 1 for the batch. Whole, it has its shape.
class Packer {
 public:
  Packer(PaddedBatch padded, Tokens tokens) : padded_(std::move(padded)), tokens_(std::move(tokens)) {}
  virtual ~Packer() = default;
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;

 protected:
  // Whatever cannot be computed a token at a time is computed whole, and its tokens are gathered.
  ir::Value packed(const ir::Value& x, TokenAxes axes);
  ir::Value whole(const ir::Value& x);

  // For the nodes that a pass packs in its own way, such as attention. Null for the others.
  virtual ir::Value pack_specially(const ir::Value& x, TokenAxes axes) = 0;
  virtual ir::Value make_whole(const ir::Value& x) = 0;

  ir::Value over_whole_inputs(const ir::Value& x);
  ir::Value gather_tokens(const ir::Value& x, TokenAxes axes) const;
  // `attention` is of the old graph, and has no operand but q, k and v.
  ir::Value pack_attention(const ir::Value& attention, const Size& longest);

  const PaddedBatch padded_;
  const Tokens tokens_;

 private:
  ir::Value pack(const ir::Value& x, TokenAxes axes);

  std::map<std::pair<ir::Value, TokenAxes>, ir::Value> packed_;
  std::unordered_map<ir::Value, ir::Value> whole_;
};

// The order of axes that puts the tokens' first.
std::vector<int> tokens_first(int rank, TokenAxes axes);

}  // namespace ingot::passes
