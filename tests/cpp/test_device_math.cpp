// The mathematics of AMD's kernels, against the host's library.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "../../kernels/arch/math.cuh"

namespace ingot::testing {
namespace {

constexpr double kUlp = std::numeric_limits<double>::epsilon(), kTiny = std::numeric_limits<double>::min();

// Special values, then numbers of every size, most of them moderate.
std::vector<double> arguments(int count) {
  std::vector<double> all;
  for (const double x :
       {0.0, 1.0, 2.0, 3.0, 0.5, 0.35, 28.0, 710.0, M_PI, M_PI / 2, 1e-310, 1e308, HUGE_VAL, double{NAN}})
    all.insert(all.end(), {x, -x});
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): a failure must repeat
  std::uniform_real_distribution<double> unit(-1, 1);
  for (int i = 0; i < count; ++i)
    all.insert(all.end(),
               {unit(random), std::ldexp(unit(random), i % 48 - 12), std::bit_cast<double>(random())});
  return all;
}

// `floor` is the size below which the error counts as absolute.
bool agree(double ours, double theirs, double ulps, double floor = kTiny) {
  if (std::isnan(theirs)) return std::isnan(ours);
  if (ours == theirs) return std::signbit(ours) == std::signbit(theirs);
  return std::isfinite(theirs) && std::abs(ours - theirs) <= ulps * kUlp * std::max(std::abs(theirs), floor);
}

#define INGOT_CHECK(name, ...)                                 \
  ASSERT_TRUE(agree(math::name(x), std::name(x), __VA_ARGS__)) \
      << #name << ' ' << x << ' ' << math::name(x) - std::name(x)

TEST(DeviceMath, FunctionsOfOneNumber) {
  for (const double x : arguments(4000)) {
    INGOT_CHECK(exp, 2);
    INGOT_CHECK(exp2, 2);
    INGOT_CHECK(expm1, 4);
    INGOT_CHECK(log, 2);
    INGOT_CHECK(log2, 2);
    INGOT_CHECK(log1p, 3);
    INGOT_CHECK(sin, 3);
    INGOT_CHECK(cos, 3);
    INGOT_CHECK(tan, 5);
    INGOT_CHECK(asin, 5);
    INGOT_CHECK(acos, 5);
    INGOT_CHECK(atan, 5);
    INGOT_CHECK(sinh, 5);
    INGOT_CHECK(cosh, 4);
    INGOT_CHECK(tanh, 4);
    INGOT_CHECK(asinh, 4);
    INGOT_CHECK(acosh, 4);
    INGOT_CHECK(atanh, 4);
    INGOT_CHECK(erf, 4);
    INGOT_CHECK(erfc, 5);
    INGOT_CHECK(lgamma, 4, 16);
  }
}

TEST(DeviceMath, FunctionsOfTwo) {
  const std::vector<double> all = arguments(80);
  for (const double x : all) {
    for (const double y : all) {
      ASSERT_TRUE(agree(math::fmod(x, y), std::fmod(x, y), 0)) << x << ' ' << y;
      ASSERT_TRUE(agree(math::atan2(y, x), std::atan2(y, x), 5)) << x << ' ' << y;
      ASSERT_TRUE(agree(math::pow(x, y), std::pow(x, y), 16)) << x << ' ' << y;
    }
  }
}

TEST(DeviceMath, Bf16RoundsToNearestEven) {
  const auto rounded = [](uint32_t bits) { return math::round_to_bf16(std::bit_cast<float>(bits)).bits; };
  EXPECT_EQ(rounded(0x3f808000), 0x3f80);
  EXPECT_EQ(rounded(0x3f808001), 0x3f81);
  EXPECT_EQ(rounded(0xbf818000), 0xbf82);
  EXPECT_EQ(rounded(0x7f7fffff), 0x7f80);
  EXPECT_EQ(rounded(0xffffffff), 0x7fff);
}

}  // namespace
}  // namespace ingot::testing
