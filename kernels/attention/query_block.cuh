// What the tensor-core attention kernels share: which tiles of keys a block visits, how it masks them, and
// how its results leave. Each warp or wave owns 16 queries, whose scores lie as `Lanes` says.
#pragma once

#include "attention/sequence.cuh"
#include "attention/softmax.cuh"
#include "common/reducers.cuh"

namespace ingot {

template <class Config, int kQueries, class Lanes = WarpLanes>
class QueryBlock : public Sequence<Config, kQueries> {
  using Base = Sequence<Config, kQueries>;
  static constexpr u32 kKeys = Config::tile_keys;
  static constexpr bool kSparse = Config::block_size > 0;

 public:
  using Base::batch, Base::head, Base::queries, Base::keys, Base::first_query;
  static constexpr bool may_have_no_tiles =
      Config::packed || kSparse || Config::split || Config::from_end || Config::before >= 0;

  u32 tiles;             // to visit
  u32 first_column = 0;  // of the values, which several blocks share where registers cannot hold a row

  // The index of this block's work. Under a causal mask a head's first tasks take longest. Head by head, the
  // last head would start those as the others end. So as many heads as L2 can serve take theirs in turns.
  template <class Problem>
  static INGOT_DEVICE u32 own_index(const Problem& problem) {
    if constexpr (Config::rows_in_l2 == 0) {
      return block_index();
    } else {
      const u32 runs = blocks_of<u32>(problem.queries(), kQueries) * Config::value_parts;
      const u32 all = problem.all_heads(), fitting = blocks_of<u32>(Config::rows_in_l2, problem.queries());
      const u32 together = blocks_of<u32>(all, blocks_of<u32>(all, fitting));
      const u32 first = block_index() / runs / together * together, count = smaller(together, all - first);
      const u32 turn = block_index() - first * runs;
      return (first + turn % count) * runs + turn / count;
    }
  }

  // `warp` counts from the first that works on these queries.
  template <class Problem>
  INGOT_DEVICE QueryBlock(const Problem& problem, u32 index, u32 warp = thread_index() / Lanes::width)
      : warp_(warp) {
    u32 task = index / Config::value_parts, part = 0;
    first_column = index % Config::value_parts * Config::value_size;
    if constexpr (Config::split) part = task % problem.splits(), task /= problem.splits();
    this->locate(problem, task);
    const int begin = this->first_key(first_query), end = this->last_key(first_query + kQueries - 1) + 1;
    first_tile_ = begin > 0 ? begin / kKeys : 0;
    tiles = may_have_no_tiles && (end <= 0 || end <= begin) ? 0 : blocks_of<u32>(end, kKeys) - first_tile_;
    if constexpr (Config::split) {
      const u32 before = tiles * part / problem.splits();
      tiles = tiles * (part + 1) / problem.splits() - before;
      first_tile_ += before;
    }
  }

  // Drops the tiles that the layout hides. The whole block calls it, after waiting for earlier kernels.
  template <class Problem>
  INGOT_DEVICE void apply_layout(const Problem& problem) {
    if constexpr (kSparse) {
      for (u32 i = thread_index(); i < tiles; i += Config::threads)
        list()[1 + i] = classify(problem, first_tile_ + i);
      sync_block();
      if (thread_index() < 32) compact_list();
      sync_block();
      tiles = warp_uniform(list()[0]);
    }
  }

  INGOT_DEVICE u32 first_key_of(u32 visit) const {
    return (first_tile_ + (kSparse ? list()[1 + visit] / 4 : visit)) * kKeys;
  }

  // Applies the score function, and hides the keys past the end, outside the band or in hidden blocks.
  template <class Problem>
  INGOT_DEVICE void mask(const Problem& problem, float (&scores)[kKeys / 16 * Lanes::held], u32 visit,
                         bool is_last) const {
    const u32 warp_query = first_query + warp_ * 16;
    const u32 last_query = queries - 1, final_key = keys - 1, tile_key = first_key_of(visit);
    const u32 kind = kSparse ? list()[1 + visit] % 4 : kScored;
    const auto apply = [&](auto at_edge) {
      INGOT_UNROLL
      for (u32 chunk = 0; chunk < kKeys; chunk += 16) {
        // Blocks are multiples of 16, so a warp's 16 x 16 scores lie in one.
        u32 state = kind;
        if constexpr (at_edge.value)
          state = state_at(problem, smaller(warp_query, last_query), smaller(tile_key + chunk, final_key));
        const auto each_score = [&](auto change) {
          INGOT_UNROLL
          for (int i = 0; i < Lanes::held; ++i) {
            change(scores[chunk / 16 * Lanes::held + i],
                   smaller(warp_query + Lanes::first_row() + Lanes::row_of(i) * 8, last_query),
                   tile_key + Lanes::first_column() + (chunk + Lanes::column_of(i)));
          }
        };
        if (Config::has_score && state == kScored) {
          each_score([&](float& score, u32 query, u32 key) {
            score = problem.score(score * Config::scale, batch, head, query,
                                  at_edge.value ? smaller(key, final_key) : key);
          });
        } else if (Config::has_score) {
          each_score([](float& score, u32 /*query*/, u32 /*key*/) { score *= Config::scale; });
        }
        if constexpr (at_edge.value) {
          each_score([&](float& score, u32 query, int key) {
            if constexpr (Config::hides_keys)
              score = problem.score(score, this->batch, this->head, 0, smaller<u32>(key, final_key));
            if (state == kHidden || key > this->last_key(query) ||
                (Config::before >= 0 && key < this->first_key(query)))
              score = -infinity();
          });
        }
      }
    };
    const int first = static_cast<int>(tile_key);
    if (has_hidden_key(problem, tile_key) || kind == kMixed || (is_last && keys % kKeys != 0) ||
        (Config::after >= 0 &&
         first + int{kKeys} > this->place(smaller(warp_query, last_query)) + Config::after) ||
        (Config::before >= 0 && first < this->first_key(warp_query + 15))) {
      apply(Flag<true>{});
    } else {
      apply(Flag<false>{});
    }
  }

  // Straight from registers. A split writes its part as merge.cuh reads it.
  template <class Problem, class Sums>
  INGOT_DEVICE void write(const Problem& problem, const float (&sums)[Config::value_size / 16 * Lanes::held],
                          const RunningSoftmax<Config, Sums>& softmax) const {
    const u32 first_row = first_query + warp_ * 16 + Lanes::first_row();
    const u32 matrix = Config::split ? block_index() / Config::value_parts : batch;
    float scale[2] = {1, 1};
    INGOT_UNROLL
    for (int half = 0; half < Lanes::rows; ++half) {
      if constexpr (Config::split) {
        const Vec<float, 2> statistics{softmax.top[half], softmax.row_total(half)};
        if (first_row + half * 8 < queries && first_column == 0 && Lanes::first_column() == 0)
          problem.write(matrix, head, first_row + half * 8, Problem::statistics, statistics);
      } else {
        scale[half] = softmax.normalizer(half, this->without_weights(problem));
      }
    }
    if constexpr (Config::narrows) {
      write_narrow(problem, sums, scale);
    } else {
      write_wide<Sums>(problem, sums, scale, matrix);
    }
  }

 private:
  static constexpr u32 kMixed = 3;  // a tile whose blocks differ

  template <class Sums, class Problem>
  INGOT_DEVICE void write_wide(const Problem& problem, const float* sums, const float* scale,
                               u32 matrix) const {
    const u32 first_row = first_query + warp_ * 16 + Lanes::first_row();
    INGOT_UNROLL
    for (int i = 0; i < Config::value_size / 16 * Lanes::held; i += Problem::lanes) {
      const u32 query = first_row + Sums::row_of(i) * 8,
                column = first_column + Sums::column_of(i) + Sums::first_column();
      if (query >= queries || column >= problem.value_size()) continue;
      problem.write(matrix, head, this->query_start + query, column,
                    each_lane<Problem::lanes>([&](int j) { return sums[i + j] * scale[Sums::row_of(i)]; }));
    }
  }

  // In 8 bits, after a factor for each column. Four lanes trade their pairs of 32 columns, so that each has 8
  // neighbours, and together they fill a sector.
  template <class Problem>
  INGOT_DEVICE void write_narrow(const Problem& problem, const float* sums, const float* scale) const {
    const u32 place = thread_index() % 4;
    INGOT_UNROLL
    for (int column = 0; column < Config::value_size; column += 32) {
      Vec<float, 2> factors[4];
      INGOT_UNROLL
      for (int j = 0; j < 4; ++j) factors[j] = problem.factors(head, column + j * 8 + place * 2);
      INGOT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto pair = [&](int j) {
          const float* two = sums + column / 2 + j * 4 + half * 2;
          return pack_narrow<typename Config::Narrow>(two[0] * scale[half] * factors[j].lane[0],
                                                      two[1] * scale[half] * factors[j].lane[1]);
        };
        // Each of two trades swaps one bit of the lane with one of the pair's number.
        const auto trade = [&](u32& first, u32& second, int bit) {
          const u32 got = shuffle_xor((place & bit) == 0 ? second : first, bit);
          first = (place & bit) == 0 ? first : got, second = (place & bit) == 0 ? got : second;
        };
        u32 even = pair(2) << 16 | pair(0), odd = pair(3) << 16 | pair(1);
        trade(even, odd, 1);
        u32 low = odd << 16 | (even & 0xffff), high = (odd & 0xffff0000) | even >> 16;
        trade(low, high, 2);
        if (const u32 query = first_query + warp_ * 16 + Lanes::first_row() + half * 8; query < queries) {
          const auto offset =
              problem.narrow_offset(batch, head, this->query_start + query, column + place * 8);
          store_global(reinterpret_cast<Vec<u32, 2>*>(problem.narrow() + offset), {low, high});
        }
      }
    }
  }

  // At the end of shared memory: the number of tiles to visit, then 4 * tile + kind for each.
  static INGOT_DEVICE u16* list() {
    return reinterpret_cast<u16*>(shared_memory() + Config::shared_bytes - Config::list_bytes);
  }

  // Most tiles have no padding. The warp finds that with a few loads, and then spares every score the test.
  template <class Problem>
  INGOT_DEVICE bool has_hidden_key(const Problem& problem, u32 tile_key) const {
    if constexpr (!Config::hides_keys) return false;
    float least = 0;
    INGOT_UNROLL
    for (u32 i = 0; i < kKeys; i += 32)
      least += problem.score(0, batch, head, 0, smaller(tile_key + i + thread_index() % 32, keys - 1));
    return ballot(least != 0) != 0;
  }

  template <class Problem>
  INGOT_DEVICE u32 state_at(const Problem& problem, u32 query, u32 key) const {
    if constexpr (kSparse)
      return problem.block(batch, head, query / Config::block_size, key / Config::block_size);
    return kScored;
  }

  template <class Problem>
  INGOT_DEVICE u32 classify(const Problem& problem, u32 tile) const {
    constexpr u32 kSize = Config::block_size;
    const u32 last_row = (smaller(first_query + kQueries, queries) - 1) / kSize;
    const u32 last_column = (smaller((tile + 1) * kKeys, keys) - 1) / kSize;
    u32 some = 0, all = ~0U;
    for (u32 row = first_query / kSize; row <= last_row; ++row) {
      for (u32 column = tile * kKeys / kSize; column <= last_column; ++column) {
        const u32 state = problem.block(batch, head, row, column);
        some |= state, all &= state;
      }
    }
    return some == all ? some : kMixed;
  }

  // In place, by one warp.
  INGOT_DEVICE void compact_list() const {
    const u32 lane = thread_index();
    u32 kept = 0;
    for (u32 i = lane; i - lane < tiles; i += 32) {
      const u32 kind = i < tiles ? list()[1 + i] : kHidden;
      const auto [before, total] = scan_threads<Sum<u32>>(kind == kHidden ? 0 : 1);
      sync_warp();
      if (kind != kHidden) list()[1 + kept + before] = 4 * i + kind;
      kept += total;
    }
    if (lane == 0) list()[0] = kept;
  }

  u32 warp_, first_tile_;
};

}  // namespace ingot
