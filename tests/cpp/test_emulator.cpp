// Each test runs a small correct kernel, then plants one fault in it.
#include <cstring>

#include "codegen/render/headers.h"
#include "device_testing.h"
#include "gpu/binder.h"
#include "gpu/gpus.h"
#include "runtime/layout.h"

namespace ingot::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  const size_t at = text.find(from);
  EXPECT_NE(at, std::string::npos) << from;
  return text.replace(at, from.size(), to);
}

class Emulator : public ::testing::Test {
 protected:
  template <class T>
  T* add_buffer(const std::vector<T>& values) {
    const gpu::Memory& memory = memory_.emplace_back(device_->allocate(values.size() * sizeof(T)));
    std::memcpy(memory.host, values.data(), values.size() * sizeof(T));
    bindings_.buffers.push_back(memory.address);
    return static_cast<T*>(memory.host);
  }

  std::string run(const plan::Kernel& kernel, std::vector<plan::Argument> arguments, bool dependent = false) {
    return failure_of([&] {
      const plan::Launch launch{.grid = {kernel.cluster, 1, 1}, .arguments = arguments};
      auto bound =
          gpu::bind(*device_, launch, device_->load(kernel, codegen::kernel_headers()), {}, bindings_);
      bound.is_dependent = dependent;
      device_->launch(bound, nullptr);
    });
  }

  // A row-major matrix of halves.
  static plan::TensorMap matrix(int buffer, int rows, int columns, int swizzle) {
    const int bytes = rows * columns * 2;
    return {{buffer}, DType::F16, {columns, rows, 1, 1}, {columns * 2, bytes, bytes}, {columns, rows, 1, 1},
            swizzle};
  }

  std::shared_ptr<gpu::Device> device_ = gpu::open_device("emulator");
  std::vector<gpu::Memory> memory_;
  gpu::Bindings bindings_;
};

TEST_F(Emulator, ChecksGlobalAccesses) {
  const int* out = add_buffer(std::vector<int>(32));
  const auto run_body = [&](const std::string& body) {
    return run(make_kernel("int* out;", body), {plan::Pointer{0}});
  };
  EXPECT_EQ(run_body("store_global(p.out + t, shuffle_xor(int(t), 1));"), "no error");
  EXPECT_EQ(out[6], 7);
  EXPECT_THAT(run_body("store_global(p.out + t + 1, 0);"),
              AllOf(HasSubstr("kernel 'planted'"), HasSubstr("thread 31"),
                    HasSubstr("offset 128 of a buffer of 128")));
  EXPECT_THAT(run_body("p.out[t] = p.out[int(t) - 1];"),
              HasSubstr("reads 4 bytes out of bounds, at offset -4"));
  EXPECT_THAT(run_body("load_global(reinterpret_cast<Vec<int, 4>*>(p.out + 2));"), HasSubstr("misaligned"));
  EXPECT_THAT(run_body("p.out[t] = 1 / t;"), HasSubstr("divides an integer by zero"));
}

TEST_F(Emulator, ChecksAndPoisonsSharedMemory) {
  const int* out = add_buffer(std::vector<int>(64));
  const std::string body = "int* s = (int*)shared_memory(); s[t] = t; sync_block(); p.out[t] = s[63 - t];";
  const auto run_body = [&](const std::string& text) {
    return run(make_kernel("int* out;", text, 64, 256), {plan::Pointer{0}});
  };
  EXPECT_EQ(run_body(body), "no error");
  EXPECT_EQ(out[0], 63);
  EXPECT_EQ(run_body(replaced(body, "sync_block();", "")), "no error");
  EXPECT_EQ(out[0], -1);
  EXPECT_THAT(run_body(replaced(body, "63 - t", "64 - t")),
              HasSubstr("out of bounds in shared memory: 4 bytes at 256"));
}

TEST_F(Emulator, EnforcesDependentLaunch) {
  add_buffer(std::vector<int>(32));
  const auto run_body = [&](const std::string& body) {
    return run(make_kernel("int* out;", body), {plan::Pointer{0}}, true);
  };
  EXPECT_EQ(run_body("wait_for_earlier_kernels(); p.out[t] = 0;"), "no error");
  EXPECT_THAT(run_body("p.out[t] = 0; wait_for_earlier_kernels();"),
              HasSubstr("before wait_for_earlier_kernels"));
  EXPECT_THAT(run_body(""), HasSubstr("never calls wait_for_earlier_kernels"));
}

TEST_F(Emulator, EnforcesTheDriversLimits) {
  add_buffer(std::vector<uint16_t>(4096));
  const plan::Kernel kernel = make_kernel("TensorMap map;", "");
  EXPECT_EQ(run(kernel, {matrix(0, 8, 64, 128)}), "no error");
  EXPECT_THAT(run(kernel, {matrix(0, 8, 64, 64)}), HasSubstr("swizzled box row in bytes is 128"));
  EXPECT_THAT(run(kernel, {plan::TensorMap{{0}, DType::F16, {12, 8}, {24}, {8, 8}, 0}}),
              HasSubstr("stride is 24, not a multiple of 16"));
  EXPECT_THAT(run(kernel, {matrix(0, 257, 8, 0)}), HasSubstr("box size is 257"));
  EXPECT_THAT(run(kernel, {plan::Pointer{0}}), HasSubstr("8 bytes of arguments, but its parameter has 128"));
  EXPECT_THAT(run(make_kernel("", "", 32, 228 * 1024), {}), HasSubstr("233472 bytes of shared memory"));
}

// sums[64, 32] = a[64, 64] b[32, 64]'
class EmulatedMatmul : public Emulator {
 protected:
  static constexpr std::string_view kBody = R"(
    const u32 a = shared_address(shared_memory()), b = a + 8192, landed = b + 4096;
    if (t == 0) barrier_init(landed, 1);
    sync_block();
    if (t == 0) {
      barrier_expect(landed, 12288);
      tma_load(a, p.a, {0, 0, 0, 0}, landed);
      tma_load(b, p.b, {0, 0, 0, 0}, landed);
    }
    barrier_wait(landed, 0);
    const auto describe = [](u32 at) { return at / 16 | 64ULL << 32 | 1ULL << 62; };
    float sums[16] = {};
    wgmma_fence();
    for (int k = 0; k < 4; ++k) wgmma<f16, false>(sums, describe(a + 32 * k), describe(b + 32 * k), true);
    wgmma_commit();
    wgmma_wait<0>();
    for (int i = 0; i < 16; ++i) {
      p.out[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 32 + i / 4 * 8 + t % 4 * 2 + i % 2] = sums[i];
    })";

  void SetUp() override {
    for (const int rows : {64, 32}) {
      const HostTensor values = HostTensor::allocate(DType::F32, {rows * 64});
      for (int i = 0; i < rows * 64; ++i) static_cast<float*>(values.data.get())[i] = element(i);
      const HostTensor halves = runtime::convert_floats(values, DType::F16);
      const auto* bits = static_cast<const uint16_t*>(halves.data.get());
      add_buffer(std::vector(bits, bits + halves.elements()));
    }
    out_ = add_buffer(std::vector<float>(2048));
  }

  static float element(int index) { return static_cast<float>(index * index % 13 - 6); }

  // The error, or the number of wrong sums.
  std::string multiply(const std::string& from = "", const std::string& to = "") {
    const auto kernel =
        make_kernel("TensorMap a, b; float* out;", replaced(std::string(kBody), from, to), 128, 12296);
    std::string error = run(kernel, {matrix(0, 64, 64, 128), matrix(1, 32, 64, 128), plan::Pointer{2}});
    if (error != "no error") return error;
    int wrong = 0;
    for (int i = 0; i < 2048; ++i) {
      float sum = 0;
      for (int k = 0; k < 64; ++k) sum += element(i / 32 * 64 + k) * element(i % 32 * 64 + k);
      wrong += out_[i] != sum ? 1 : 0;
    }
    return wrong == 0 ? "right" : wrong > 1024 ? "mostly wrong" : "partly wrong";
  }

  const float* out_ = nullptr;
};

TEST_F(EmulatedMatmul, IsRight) { EXPECT_EQ(multiply(), "right"); }
TEST_F(EmulatedMatmul, ShowsAWrongSwizzle) {
  EXPECT_EQ(multiply("1ULL << 62", "2ULL << 62"), "mostly wrong");
}

TEST_F(EmulatedMatmul, ReportsMissingWaits) {
  EXPECT_THAT(multiply("barrier_wait(landed, 0);", ""), HasSubstr("still writing it; a wait is missing"));
  EXPECT_THAT(multiply("wgmma_wait<0>", "wgmma_wait<1>"), HasSubstr("exits with a wgmma in flight"));
  EXPECT_THAT(multiply("wgmma_wait<0>();", "shared_memory()[0] = 0;"), HasSubstr("still reading it"));
  EXPECT_THAT(multiply("wgmma_fence();", "shared_memory()[0] = 0; wgmma_fence();"),
              HasSubstr("no fence_async_shared"));
}

TEST_F(EmulatedMatmul, ReportsADeadlock) {
  EXPECT_THAT(multiply("12288", "12304"), AllOf(HasSubstr("kernel 'planted': deadlock"),
                                                HasSubstr("threads 0 to 127"), HasSubstr("and 16 bytes")));
}

TEST_F(Emulator, WalksIm2colWindows) {
  // Two images of 3 x 4 pixels; each pixel's eight channels hold its number, from 1.
  std::vector<uint16_t> pixels(192);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = i / 8 + 1;
  add_buffer(pixels);
  const int* out = add_buffer(std::vector<int>(8));
  const plan::TensorMap map{{0}, DType::F16, {8, 4, 3, 2}, {16, 64, 192}, {8, 8},
                            0,   {-1, -1},   {-1, -1},     {2, 2}};
  const std::string body = R"(
    const u32 to = shared_address(shared_memory()), landed = to + 128;
    barrier_init(landed, 1);
    barrier_expect(landed, 128);
    tma_load_im2col(to, p.map, {0, 1, -1, 0}, 0, 1, landed);
    barrier_wait(landed, 0);
    for (int i = 0; i < 8; ++i) p.out[i] = reinterpret_cast<u16*>(shared_memory())[8 * i];)";
  ASSERT_EQ(run(make_kernel("TensorMap map; int* out;", body, 1, 136), {map, plan::Pointer{1}}), "no error");
  EXPECT_EQ(std::vector(out, out + 8), (std::vector{2, 0, 10, 0, 14, 0, 22, 0}));
}

TEST_F(Emulator, SendsWithinACluster) {
  const float* out = add_buffer(std::vector<float>(2));
  const std::string body = R"(
    const u32 inbox = shared_address(shared_memory()), landed = inbox + 16, other = block_index() ^ 1;
    barrier_init(landed, 1);
    sync_cluster();
    send(address_in_block(inbox, other), address_in_block(landed, other), 0, 0, 0, 10.0F + block_index());
    barrier_expect(landed, 16);
    barrier_wait(landed, 0);
    p.out[block_index()] = reinterpret_cast<float*>(shared_memory())[3];)";
  const auto run_body = [&](const std::string& text) {
    return run(make_kernel("float* out;", text, 1, 24, 2), {plan::Pointer{0}});
  };
  ASSERT_EQ(run_body(body), "no error");
  EXPECT_EQ(std::vector(out, out + 2), (std::vector{11.0F, 10.0F}));
  EXPECT_THAT(run_body(replaced(body, "sync_cluster();", "")), HasSubstr("of block 1 before barrier_init"));
  const auto with = [&](const std::string& halves) {
    return run_body(replaced(body, "sync_cluster();", halves));
  };
  EXPECT_EQ(with("arrive_in_cluster(); wait_for_cluster();"), "no error");
  EXPECT_THAT(with("wait_for_cluster();"), HasSubstr("without arrive_in_cluster"));
  EXPECT_THAT(with("sync_cluster(); arrive_in_cluster();"), HasSubstr("exits between"));
}

}  // namespace
}  // namespace ingot::testing
