// Attention of one query for each sequence over a cache, on Hopper. A cluster takes up to 8 query heads that
// share a key head, and its warps share the live keys in tiles of 16. Keys and values go straight from memory
// into mma's operands. Earlier runs wrote them, so the first tiles are loaded before the kernel waits.
//
// It computes its queries and the new key and value where they are inlined, and stores those two in the
// cache.
#pragma once

#include "arch/sm90.cuh"
#include "attention/sequence.cuh"
#include "common/faults.cuh"
#include "common/reducers.cuh"

namespace ingot {

template <class Config, class Problem>
class DecodeAttention {
  using Half = typename Config::Half;
  using Chunk = Vec<u32, 4>;  // 8 halves
  static constexpr u32 kWarps = Config::threads / 32, kSplits = Config::splits, kHeads = Config::group;
  static constexpr u32 kKeySize = Config::head_size, kValueSize = Config::value_size;
  static constexpr u32 kChunks = (kKeySize + 31) / 32, kPanels = (kValueSize + 63) / 64;
  static constexpr u32 kVectors = kHeads * kValueSize / 4;  // of the result
  static constexpr float kLog2E = 1.44269504F;

  // Weighted values, which can be merged with those of other keys.
  struct Part {
    Vec<float, 4> sums;
    float top, total;
  };

  struct Shared {
    Chunk queries[kHeads][kKeySize / 8 + 1], key[kKeySize / 8], value[kValueSize / 8];
    Vec<float, 4> sums[kWarps][kVectors];
    Part parts[kSplits][(kVectors + kSplits - 1) / kSplits];  // that the cluster sends to this block
    Vec<float, 2> statistics[kWarps][8];
    u64 barrier;
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  // The order along a head does not matter to a sum, so a lane's 8 neighbours stand for its share of two
  // products. Of the values, a lane has 8 columns in each 64, of its four keys.
  struct Tile {
    Chunk keys[2][kChunks], values[4][kPanels];
    typename Problem::Fetched fetched[4];
  };

 public:
  INGOT_DEVICE explicit DecodeAttention(const Problem& problem) : problem_(problem) {}

  INGOT_DEVICE void run() {
    if constexpr (kSplits > 1) {
      if (thread_index() == 0) barrier_init(shared_address(&shared_.barrier), 1), fence_barrier_init();
      arrive_in_cluster();
    }
    let_later_kernels_start();
    if constexpr (!Config::reads_early) wait_for_earlier_kernels();
    constexpr int kStep = 16 * kWarps * kSplits;
    const int start = find_keys() + 16 * (warp_ * kSplits + split_);
    Tile tiles[Config::held];
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) load(tiles[i], start + i * kStep);
    wait_for_earlier_kernels();
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) fetch(tiles[i], start + i * kStep);
    load_rows();
    sync_block();
    INGOT_ROLLED
    for (int first = start; first < end_; first += Config::held * kStep) {
      INGOT_UNROLL
      for (int i = 0; i < Config::held; ++i) {
        if (first + i * kStep < end_) attend(tiles[i], first + i * kStep);
        load(tiles[i], first + (i + Config::held) * kStep);
        fetch(tiles[i], first + (i + Config::held) * kStep);
      }
    }
    store_sums();
    sync_block();
    finish();
  }

 private:
  // Sets the end of the band, and gives its start.
  INGOT_DEVICE int find_keys() {
    Sequence<Config, 1> sequence;
    sequence.locate_whole(problem_, batch_);
    end_ = sequence.last_key(0) + 1;
    return sequence.first_key(0) > 0 ? sequence.first_key(0) : 0;
  }

  // Those past the end repeat the last.
  INGOT_DEVICE int key_row(int first, u32 i) const {
    return smaller<int>(first + i * 8 + lane_ / 4, end_ - 1);
  }
  INGOT_DEVICE int scored_key(int first, u32 i) const { return first + i / 2 * 8 + lane_ % 4 * 2 + i % 2; }
  INGOT_DEVICE int value_row(int first, u32 i) const { return smaller(scored_key(first, i), end_ - 1); }

  // Calls `visit(chunk, row, column)` for each of a lane's keys, or values.
  template <bool kOfValues, class Visit>
  INGOT_DEVICE void each_chunk(Tile& tile, int first, const Visit& visit) const {
    constexpr u32 kCount = kOfValues ? kPanels : kChunks;
    INGOT_UNROLL
    for (u32 i = 0; i < (kOfValues ? 4 : 2) * kCount; ++i) {
      const u32 column = kOfValues ? i % kCount * 64 + lane_ / 4 * 8 : i % kCount * 32 + lane_ % 4 * 8;
      Chunk& chunk = kOfValues ? tile.values[i / kCount][i % kCount] : tile.keys[i / kCount][i % kCount];
      if (column < (kOfValues ? kValueSize : kKeySize)) {
        visit(chunk, kOfValues ? value_row(first, i / kCount) : key_row(first, i / kCount), column);
      } else {
        chunk = {};
      }
    }
  }

  INGOT_DEVICE void load(Tile& tile, int first) const {
    if (first >= end_) return;
    each_chunk<false>(tile, first, [&](Chunk& chunk, int row, u32 column) {
      chunk = __builtin_bit_cast(Chunk, problem_.k(batch_, head_, row, column));
    });
    each_chunk<true>(tile, first, [&](Chunk& chunk, int row, u32 column) {
      chunk = __builtin_bit_cast(Chunk, problem_.v(batch_, head_, row, column));
    });
  }

  INGOT_DEVICE u32 own_head() const { return smaller(lane_ / 4, kHeads - 1); }

  INGOT_DEVICE void fetch(Tile& tile, int first) const {
    INGOT_UNROLL
    for (u32 i = 0; i < 4 && first < end_; ++i)
      tile.fetched[i] = problem_.fetch(batch_, head_ + own_head(), 0, value_row(first, i));
  }

  // The first two warps take the new key and value, so that all loads are in flight together. Whole warps
  // compute, since a norm sums across lanes.
  INGOT_DEVICE void load_rows() {
    constexpr u32 kWriters = Config::writes ? 2 : 0;
    if constexpr (Config::writes) {
      bool is_valid = true;
      written_ = problem_.place_of(0, is_valid);
      const bool stores = split_ == 0 && head_ % Config::repeats == 0;
      const auto take = [&](Chunk* row, u32 size, auto compute, auto write) {
        auto values = compute(batch_, head_ / Config::repeats, 0, lane_ * 8 % size);
        if (lane_ * 8 >= size) return;
        if (!is_valid) values = splat<8>(convert<Half>(not_a_number()));
        row[lane_] = __builtin_bit_cast(Chunk, values);
        if (stores) write(batch_, head_ / Config::repeats, written_, lane_ * 8, widen_lanes(values));
      };
      if (warp_ == 0) {
        take(
            shared_.key, kKeySize, [&](auto... at) { return problem_.new_k(at...); },
            [&](auto... at) { problem_.write_k(at...); });
      } else if (warp_ == 1) {
        take(
            shared_.value, kValueSize, [&](auto... at) { return problem_.new_v(at...); },
            [&](auto... at) { problem_.write_v(at...); });
      }
    }
    if (warp_ < kWriters) return;
    constexpr u32 kRowChunks = kKeySize / 8;
    for (u32 i = thread_index() - kWriters * 32; i - lane_ < kHeads * kRowChunks;
         i += (kWarps - kWriters) * 32) {
      const u32 head = i / kRowChunks, chunk = i % kRowChunks;
      const auto query = problem_.q(batch_, head_ + smaller(head, kHeads - 1), 0, chunk * 8);
      if (head < kHeads) shared_.queries[head][chunk] = __builtin_bit_cast(Chunk, query);
    }
  }

  // What the cache held in the new row is stale.
  INGOT_DEVICE void take_new_row(Tile& tile, int first) const {
    each_chunk<false>(tile, first, [&](Chunk& chunk, int row, u32 column) {
      if (row == written_) chunk = shared_.key[column / 8];
    });
    each_chunk<true>(tile, first, [&](Chunk& chunk, int row, u32 column) {
      if (row == written_) chunk = shared_.value[column / 8];
    });
  }

  // Heads are the rows of the first product, and so come out as the columns that the second one takes.
  INGOT_DEVICE Vec<float, 4> scores_of(const Tile& tile, int first) const {
    float products[2][4] = {};
    INGOT_UNROLL
    for (u32 i = 0; i < kChunks; ++i) {
      const u32 chunk = i * 4 + lane_ % 4;
      const Chunk query = chunk < kKeySize / 8 ? shared_.queries[own_head()][chunk] : Chunk{};
      INGOT_UNROLL
      for (u32 j = 0; j < 4; ++j) {
        const u32 word = j / 2 * 2, left[4] = {query.lane[word], 0, query.lane[word + 1], 0};
        mma<Half>(products[j % 2], left, tile.keys[j % 2][i].lane[word], tile.keys[j % 2][i].lane[word + 1]);
      }
    }
    return each_lane<4>([&](int i) {
      const float score = problem_.epilogue(products[i / 2][i % 2] * Config::scale, tile.fetched[i], 0);
      return scored_key(first, i) < end_ ? score : -infinity();
    });
  }

  static INGOT_DEVICE float weight_of(float score, float top) {
    return fast_exp2((score - (top == -infinity() ? 0 : top)) * kLog2E);
  }

  INGOT_DEVICE void attend(Tile& tile, int first) {
    if (Config::writes && static_cast<u32>(written_ - first) < 16) take_new_row(tile, first);
    const Vec<float, 4> scores = scores_of(tile, first);
    float top = fmax(fmax(top_, fmax(scores.lane[0], scores.lane[1])), fmax(scores.lane[2], scores.lane[3]));
    top = fmax(top, shuffle_xor(top, 1));
    top = fmax(top, shuffle_xor(top, 2));
    const float decay = weight_of(top_, top);
    top_ = top, total_ *= decay;
    const auto weights = each_lane<4>([&](int i) {
      const float weight = weight_of(scores.lane[i], top);
      total_ += weight;
      return without_nan<Config>(weight);
    });
    // The sums are by column, so a lane has those of two other heads.
    const auto decays = each_lane<2>(
        [&](u32 i) { return without_nan<Config>(shuffle_xor(decay, lane_ ^ (lane_ % 4 * 2 + i) * 4)); });
    const u32 low = pack_halves<Half>(weights.lane[0], weights.lane[1]),
              high = pack_halves<Half>(weights.lane[2], weights.lane[3]);
    INGOT_UNROLL
    for (u32 i = 0; i < kPanels * 4; ++i) {
      u32 left[4];
      INGOT_UNROLL
      for (u32 j = 0; j < 4; ++j) {
        const u32 even = tile.values[j / 2 * 2][i / 4].lane[i % 4],
                  odd = tile.values[j / 2 * 2 + 1][i / 4].lane[i % 4];
        left[j] = j % 2 == 0 ? (even & 0xffffU) | odd << 16 : even >> 16 | (odd & 0xffff0000U);
        sums_[i][j] *= decays.lane[j % 2];
      }
      mma<Half>(sums_[i], left, low, high);
    }
  }

  INGOT_DEVICE void store_sums() const {
    float total = total_ + shuffle_xor(total_, 1);
    total += shuffle_xor(total, 2);
    if (lane_ % 4 == 0) shared_.statistics[warp_][lane_ / 4] = {top_, total};
    INGOT_UNROLL
    for (u32 i = 0; i < kPanels * 4; ++i) {
      const u32 head = lane_ % 4 * 2 + i % 2, column = i / 4 * 64 + lane_ / 4 * 8 + i / 2 % 2 * 4;
      if (head >= kHeads || column >= kValueSize) continue;
      shared_.sums[warp_][(head * kValueSize + column) / 4] =
          each_lane<4>([&](int j) { return sums_[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2]; });
    }
  }

  template <u32 kCount, class Get>
  static INGOT_DEVICE Part merge(const Get& get) {
    Part merged{{}, -infinity(), 0};
    INGOT_UNROLL
    for (u32 i = 0; i < kCount; ++i) merged.top = fmax(merged.top, get(i).top);
    INGOT_UNROLL
    for (u32 i = 0; i < kCount; ++i) {
      const Part part = get(i);
      const float weight = weight_of(part.top, merged.top);
      merged.total += weight * part.total;
      add_scaled(merged.sums, part.sums, without_nan<Config>(weight));
    }
    return merged;
  }

  INGOT_DEVICE void write(u32 vector, const Part& part) const {
    const float scale = part.total == 0 && Config::zeroes_hidden ? 0 : without_nan<Config>(1 / part.total);
    problem_.write(batch_, head_ + vector / (kValueSize / 4), 0, vector % (kValueSize / 4) * 4,
                   each_lane<4>([&](int i) { return part.sums.lane[i] * scale; }));
  }

  // The block merges its warps' parts. Each vector of the result then goes to one block, which merges those.
  INGOT_DEVICE void finish() const {
    const u32 barrier = shared_address(&shared_.barrier), owned = (kVectors + kSplits - 1 - split_) / kSplits;
    if constexpr (kSplits > 1) {
      if (thread_index() == 0) barrier_expect(barrier, owned * kSplits * sizeof(Part));
      wait_for_cluster();
    }
    for (u32 vector = thread_index(); vector < kVectors; vector += Config::threads) {
      const Part part = merge<kWarps>([&](u32 warp) {
        const Vec<float, 2> statistics = shared_.statistics[warp][vector / (kValueSize / 4)];
        return Part{shared_.sums[warp][vector], statistics.lane[0], statistics.lane[1]};
      });
      if constexpr (kSplits == 1) {
        write(vector, part);
      } else {
        const u32 owner = vector % kSplits, there = address_in_block(barrier, owner);
        const u32 place = address_in_block(shared_address(&shared_.parts[split_][vector / kSplits]), owner);
        send(place, there, part.sums.lane[0], part.sums.lane[1], part.sums.lane[2], part.sums.lane[3]);
        send(place + 16, there, part.top, part.total, 0, 0);
      }
    }
    for (u32 i = thread_index(); kSplits > 1 && i < owned; i += Config::threads) {
      barrier_wait(barrier, 0);
      write(i * kSplits + split_, merge<kSplits>([&](u32 split) { return shared_.parts[split][i]; }));
    }
  }

  const Problem& problem_;
  Shared& shared_ = *reinterpret_cast<Shared*>(shared_memory());
  const u32 lane_ = thread_index() % 32, warp_ = thread_index() / 32, split_ = block_index() % kSplits;
  const u32 head_ = block_index() / kSplits * kHeads % problem_.heads();
  const u32 batch_ = block_index() / kSplits * kHeads / problem_.heads();
  int end_ = 0, written_ = -1;
  float top_ = -infinity(), total_ = 0;  // of head lane / 4
  float sums_[kPanels * 4][4] = {};
};

template <class Config, class Problem>
INGOT_DEVICE void decode_attention(const Problem& problem) {
  DecodeAttention<Config, Problem>(problem).run();
}

}  // namespace ingot
