// The table of element types, and what is derived from it.
#include <gtest/gtest.h>

#include <limits>

#include "base/types.h"

namespace ingot {
namespace {

using enum DType;

template <class T>
void expect_range_of(DType type) {
  EXPECT_EQ(min_integer(type), std::numeric_limits<T>::min());
  EXPECT_EQ(max_integer(type), std::numeric_limits<T>::max());
  for (const int64_t value : {int64_t{-129}, int64_t{200}, int64_t{0x1234'8765'8765}, INT64_MIN})
    EXPECT_EQ(wrap_integer(type, value), static_cast<T>(value));
}

TEST(DType, IntegersHaveTheRangesOfTheirNamesakes) {
  expect_range_of<uint8_t>(U8);
  expect_range_of<int8_t>(I8);
  expect_range_of<int16_t>(I16);
  expect_range_of<int32_t>(I32);
  expect_range_of<int64_t>(I64);
}

TEST(DType, PromotesAsPyTorchDoes) {
  for (const TypeTraits& row : kTypeTraits) {
    EXPECT_EQ(promote(row.type, row.type), row.type);
    EXPECT_EQ(promote(Bool, row.type), row.type);
    EXPECT_EQ(promote(row.type, F64), F64);
  }
  EXPECT_EQ(promote(U8, I8), I16);
  EXPECT_EQ(promote(I32, U8), I32);
  EXPECT_EQ(promote(I64, F16), F16);
  EXPECT_EQ(promote(BF16, F16), F32);
}

TEST(DType, CountsBytesWithoutOverflow) {
  const Size rows(Symbol{"rows", 1, 9});
  EXPECT_EQ(bytes_for(BF16, 11), 22);
  EXPECT_EQ(bytes_for(F32, rows), 4 * rows);
  EXPECT_EQ(checked_bytes_for(I64, {3, 5}), 120);
  EXPECT_EQ(checked_bytes_for(U8, {int64_t{1} << 62}), int64_t{1} << 62);
  EXPECT_FALSE(checked_bytes_for(I16, {int64_t{1} << 62}));
  EXPECT_FALSE(checked_bytes_for(U8, {-1, -1}));
}

}  // namespace
}  // namespace ingot
