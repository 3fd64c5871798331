// The tensor memory accelerator. A tensor map's 128 bytes hold a gpu::TensorMapShape.
#include <algorithm>
#include <bit>
#include <cstring>

#include "gpu/tensor_map.h"
#include "memory.h"

namespace ingot::emulator {
namespace {

using Map = gpu::TensorMapShape;
using Point = std::array<int64_t, 5>;

// The part of one row of the box that lies inside the tensor.
struct Row {
  char* global = nullptr;
  unsigned begin = 0, end = 0;  // bytes from the start of the row
};

struct Box {
  std::vector<Row> rows;
  unsigned row_bytes = 0, swizzle = 0;
  bool rounds_to_tf32 = false;
  unsigned bytes() const { return rows.size() * row_bytes; }
};

Map read_map(const TensorCopy& copy, const char* what) {
  Map map;
  std::memcpy(&map, copy.map, sizeof(map));
  if (map.rank != copy.rank)
    fault("{} has {} coordinates, but its tensor map has {} axes", what, copy.rank, int{map.rank});
  if (map.im2col != copy.im2col) fault("{} and its tensor map disagree on im2col", what);
  if (int64_t{copy.at[0]} * map.element_bytes % 16 != 0) {
    fault("{} is misaligned: it starts at element {} of a row, which is not on 16 bytes", what, copy.at[0]);
  }
  return map;
}

Row row_at(const Map& map, const Point& at) {
  uint64_t address = map.base + at[0] * map.element_bytes;
  for (int axis = 1; axis < map.rank; ++axis) {
    if (at[axis] < 0 || at[axis] >= static_cast<int64_t>(map.sizes[axis])) return {};
    address += at[axis] * map.strides[axis - 1];
  }
  const auto clip = [&](int64_t element) {
    return std::clamp<int64_t>(element, 0, map.box[0]) * map.element_bytes;
  };
  return {std::bit_cast<char*>(address), static_cast<unsigned>(clip(-at[0])),
          static_cast<unsigned>(clip(static_cast<int64_t>(map.sizes[0]) - at[0]))};
}

std::vector<Row> tiled_rows(const Map& map, const Point& at) {
  std::vector<Row> rows;
  for (int w = 0; w < map.box[3]; ++w) {
    for (int z = 0; z < map.box[2]; ++z) {
      for (int y = 0; y < map.box[1]; ++y)
        rows.push_back(row_at(map, {at[0], at[1] + y, at[2] + z, at[3] + w}));
    }
  }
  return rows;
}

// Windows step through the bounding box along a row, then down the image, then through any planes, then on to
// the next.
std::vector<Row> im2col_rows(const Map& map, Point at, const TensorCopy& copy) {
  const auto last = [&](int i) { return static_cast<int64_t>(map.sizes[i + 1]) - 1 + map.upper[i]; };
  const int sides = map.rank - 2;
  const unsigned farthest = sides == 2 ? 255 : 31;
  for (int i = 0; i < sides; ++i) {
    if (at[i + 1] < map.lower[i] || at[i + 1] > last(i)) {
      fault(
          "an im2col load starts at {} = {}, outside its bounding box, {} to {}", "whd" [i], at[i + 1],
          int { map.lower[i] }, last(i));
    }
  }
  if (std::ranges::max(copy.offsets) > farthest) fault("an im2col load has an offset above {}", farthest);
  std::vector<Row> rows;
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    rows.push_back(row_at(
        map, {at[0], at[1] + copy.offsets[0], at[2] + copy.offsets[1], at[3] + copy.offsets[2], at[4]}));
    int side = 0;
    for (; side < sides && (at[side + 1] += map.traversal[side]) > last(side); ++side)
      at[side + 1] = int64_t{map.lower[side]};
    if (side == sides) ++at[sides + 1];
  }
  return rows;
}

Box resolve_box(const TensorCopy& copy, bool is_store, const char* what) {
  const Map map = read_map(copy, what);
  const Point at{copy.at[0], copy.at[1], copy.at[2], copy.at[3], copy.at[4]};
  Box box{map.im2col ? im2col_rows(map, at, copy) : tiled_rows(map, at),
          unsigned{map.box[0]} * map.element_bytes, map.swizzle, map.rounds_to_tf32};
  if (box.swizzle != 0 && box.row_bytes != box.swizzle) {
    fault("{} has rows of {} bytes in a swizzle of {}, whose layout is not documented", what, box.row_bytes,
          box.swizzle);
  }
  for (const Row& row : box.rows) {
    if (row.begin < row.end) {
      check_global(reinterpret_cast<uintptr_t>(row.global) + row.begin, row.end - row.begin, is_store, what);
    }
  }
  return box;
}

SharedRange locate_box(const Box& box, unsigned address, const char* what, bool may_be_remote) {
  return locate(address, box.bytes(), 128, what, may_be_remote);
}

// Ties go to even, and infinities and NaN stay.
void round_to_tf32(char* chunk) {
  std::array<uint32_t, 4> words{};
  std::memcpy(words.data(), chunk, sizeof(words));
  for (uint32_t& word : words)
    word = (~word & 0x7f800000U) == 0 ? word : (word + 0xfffU + (word >> 13 & 1)) & ~0x1fffU;
  std::memcpy(chunk, words.data(), sizeof(words));
}

void move_box(const Box& box, const SharedRange& range, bool is_store) {
  unsigned offset = range.offset;  // it agrees with the address in all the bits that swizzling reads
  for (const Row& row : box.rows) {
    for (unsigned at = 0; at < box.row_bytes; at += 16, offset += 16) {
      char* chunk = range.block->shared + swizzle(offset, box.swizzle);
      const unsigned begin = std::max(at, row.begin), end = std::min(at + 16, row.end);
      if (!is_store) std::memset(chunk, 0, 16);
      if (begin >= end) continue;
      char *shared = chunk + (begin - at), *global = row.global + begin;
      std::memcpy(is_store ? global : shared, is_store ? shared : global, end - begin);
      if (box.rounds_to_tf32 && !is_store) round_to_tf32(chunk);
    }
  }
}

void start_load(Box box, unsigned address, unsigned barrier) {
  const SharedRange to = locate_box(box, address, "a TMA load", true);
  const SharedRange counter = locate(barrier, 8, 8, "a barrier", true);
  if (to.block != counter.block) fault("a TMA load has its address and its barrier in different blocks");
  begin_async_write(to, "a TMA load");
  barrier_at(*to.block, counter.offset).copies.emplace_back(to.bytes, [box = std::move(box), to] {
    move_box(box, to, false);
    end_async_write(to);
  });
}

}  // namespace

void tma_prefetch(const TensorCopy& copy) { read_map(copy, "a TMA prefetch"); }

void prefetch_bytes(const void* first, unsigned bytes) {
  const auto address = reinterpret_cast<uintptr_t>(first);
  if ((address | bytes) % 16 != 0)
    fault("a prefetch of {} bytes at {:#x} is not aligned to 16", bytes, address);
  check_global(address, bytes, false, "a prefetch");
}

void tma_load(const TensorCopy& copy, unsigned barrier) {
  start_load(resolve_box(copy, false, "a TMA load"), copy.shared, barrier);
}

void tma_load_multicast(const TensorCopy& copy, unsigned barrier, unsigned ranks) {
  const Box box = resolve_box(copy, false, "a TMA load");
  for (unsigned rank = 0; ranks >> rank != 0; ++rank) {
    if ((ranks >> rank & 1) != 0)
      start_load(box, address_in_block(copy.shared, rank), address_in_block(barrier, rank));
  }
}

void tma_store(const TensorCopy& copy) {
  if (*std::min_element(copy.at, copy.at + 4) < 0) fault("a TMA store has a negative coordinate");
  Box box = resolve_box(copy, true, "a TMA store");
  const SharedRange from = locate_box(box, copy.shared, "a TMA store", false);
  begin_async_read(from, "a TMA store");
  this_thread().stores.emplace_back([box = std::move(box), from] {
    move_box(box, from, true);
    end_async_read(from);
  });
}

void tma_wait_stores(unsigned pending) {
  for (auto& stores = this_thread().stores; stores.size() > pending; stores.erase(stores.begin()))
    stores.front()();
}

}  // namespace ingot::emulator
