// Contexts, weights that change under them, and callers' allocators, through the C interface. The mock runs
// kernels on the calling thread, so ThreadSanitizer sees races on device memory too.
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <random>
#include <thread>

#include "ingot/ingot.h"
#include "on_mock.h"
#include "plan/file.h"
#include "runtime/engine.h"

namespace ingot::testing {
namespace {

using plan::Storage;
using ::testing::HasSubstr;
using Handle = std::unique_ptr<ingot_model, decltype(&ingot_free)>;

constexpr int kLength = 200;
constexpr int64_t kBytes = kLength * sizeof(int);

// y = x + 2 a + 2 b. `a` is doubled when it is prepared, and `b` is added twice.
plan::Plan adding_plan() {
  const Symbol symbol{"n", 1, kLength};
  const Size n(symbol);
  enum { kX, kY, kGivenA, kA, kB };
  plan::Plan plan{.target = "sm_90", .symbols = {symbol}};
  plan.buffers = {{Storage::Arena, 0, kBytes},
                  {Storage::Arena, 1024, kBytes},
                  {Storage::Scratch, 0, kBytes},
                  {Storage::Persistent, 0, kBytes},
                  {Storage::Persistent, 1024, kBytes}};
  plan.arena_bytes = plan.persistent_bytes = 2048;
  plan.scratch_bytes = 1024;
  plan.inputs = {{"x", DType::I32, {n}, {}, kX}};
  plan.outputs = {{"y", DType::I32, {n}, {}, kY}};
  plan.weights = {{{"a"}, DType::I32, {kLength}, true, kGivenA}, {{"b"}, DType::I32, {kLength}, true, kB}};
  plan.kernels = {{"copy", "", "binary", 32}, {"add", "", "binary", 32}, {"check", "", "binary", 32}};
  plan.faults = {"a is negative"};
  const auto step = [](int kernel, int to, int from, const Size& count) {
    return plan::Launch{.kernel = kernel,
                        .arguments = {plan::Pointer{to}, plan::Pointer{from}, plan::Integer{count, 8}},
                        .reads = {from},
                        .writes = {to}};
  };
  plan.prepare = {step(0, kA, kGivenA, kLength), step(1, kA, kGivenA, kLength), step(2, kA, kGivenA, 1)};
  plan.prepare[2].arguments[0] = plan::ErrorWord{};
  plan.run = {step(0, kY, kX, n), step(1, kY, kB, n), step(1, kY, kA, n), step(1, kY, kB, n)};
  return plan;
}

std::function<void(const void*)> each_element(void (*apply)(int& to, int from)) {
  return [apply](const void* parameters) {
    struct {
      int *to, *from;
      int64_t count;
    } p{};
    std::memcpy(&p, parameters, sizeof(p));
    for (int64_t i = 0; i < p.count; ++i) apply(p.to[i], p.from[i]);
  };
}

ingot_status set_weights(const Handle& model, int a, std::optional<int> b) {
  static constexpr int64_t kShape = kLength;
  std::vector<int> values(kLength, a);
  values.resize(2 * size_t{kLength}, b.value_or(0));
  const std::array names{"a", "b"};
  const std::array tensors{ingot_tensor{&values[0], INGOT_HOST, INGOT_INT32, 1, &kShape},
                           ingot_tensor{&values[kLength], INGOT_HOST, INGOT_INT32, 1, &kShape}};
  return ingot_set_weights(model.get(), names.data(), tensors.data(), b ? 2 : 1);
}

// What a run adds to every element, or -1 if it fails or treats them differently.
int added(const Handle& model, int64_t n = kLength, ingot_memory memory = INGOT_DEVICE,
          uintptr_t stream = 0) {
  std::vector<int> x(n, static_cast<int>(n)), y(n);
  const ingot_tensor input{x.data(), memory, INGOT_INT32, 1, &n},
      output{y.data(), memory, INGOT_INT32, 1, &n};
  if (ingot_run(model.get(), &input, 1, &output, 1, std::bit_cast<void*>(stream)) != INGOT_OK) return -1;
  return std::count(y.begin(), y.end(), y[0]) == n ? y[0] - x[0] : -1;
}

Handle new_context(const Handle& model) {
  ingot_model* context = nullptr;
  EXPECT_EQ(ingot_new_context(model.get(), &context), INGOT_OK);
  return {context, ingot_free};
}

class Contexts : public OnMock {
 protected:
  Contexts() {
    mock_cuda.logs = false;
    mock_cuda.kernels["copy"] = each_element([](int& to, int from) { to = from; });
    mock_cuda.kernels["add"] = each_element([](int& to, int from) { to += from; });
    mock_cuda.kernels["check"] = each_element([](int& fault, int from) { fault = from < 0 ? 1 : 0; });
    plan::write_file(path_, {adding_plan()}, {{}, {}});
  }
  ~Contexts() override { std::remove(path_.c_str()); }

  Handle load(const char* device = nullptr) {
    ingot_model* loaded = nullptr;
    EXPECT_EQ(ingot_load(path_.c_str(), device, &loaded), INGOT_OK);
    Handle model(loaded, ingot_free);
    EXPECT_EQ(set_weights(model, 1, 10), INGOT_OK);
    return model;
  }

  const std::string path_ = formatted("{}contexts_{}.ingot", ::testing::TempDir(), getpid());
};

TEST_F(Contexts, EachCostsOneArena) {
  const size_t free_before = mock_cuda.free_bytes;
  Handle first = load();
  const Handle second = new_context(first);
  EXPECT_EQ(free_before - mock_cuda.free_bytes, 2048 + 2 * 2048);
  EXPECT_EQ(set_weights(first, 2, {}), INGOT_OK);
  first.reset();
  EXPECT_EQ(added(second), 24);
  mock_cuda.free_bytes = 2047;
  ingot_model* third = nullptr;
  EXPECT_EQ(ingot_new_context(second.get(), &third), INGOT_ERROR_DEVICE);
  EXPECT_THAT(ingot_last_error(), HasSubstr("another context needs 1 MiB"));
}

TEST_F(Contexts, ACapturedGraphKeepsWhatItUses) {
  const size_t free_before = mock_cuda.free_bytes;
  Handle model = load();
  mock_cuda.capturing = std::bit_cast<void*>(uintptr_t{9});
  EXPECT_EQ(added(model, 5, INGOT_DEVICE, 9), 22);
  model.reset();
  EXPECT_EQ(free_before - mock_cuda.free_bytes, 2048 + 2048);
  const int kept = mock_cuda.objects;
  EXPECT_EQ(kept, 3 + 2 + 1 + 1) << "the modules, the blocks, the error word and the driver's context";
  mock_cuda.captured_objects.clear();
  EXPECT_EQ(mock_cuda.objects, kept) << "the driver's callback may not call the driver";
  model = load();
  EXPECT_EQ(free_before - mock_cuda.free_bytes, 2048 + 2048);
}

TEST_F(Contexts, FreeingReportsAFaultThatNoCallHas) {
  plan::Plan plan = adding_plan();
  plan.run.push_back(plan.run[0]);
  plan.run.back().kernel = 2;
  plan.run.back().arguments[0] = plan::ErrorWord{};
  plan.run.back().arguments[2] = plan::Integer{1, 8};
  plan::write_file(path_, {plan}, {{}, {}});
  for (const bool asks : {false, true}) {
    Handle model = load();
    const int64_t n = 1;
    alignas(16) int x = -1;
    alignas(16) int y = 0;
    const ingot_tensor input{&x, INGOT_DEVICE, INGOT_INT32, 1, &n},
        output{&y, INGOT_DEVICE, INGOT_INT32, 1, &n};
    EXPECT_EQ(ingot_run(model.get(), &input, 1, &output, 1, nullptr), INGOT_OK);
    EXPECT_TRUE(!asks || ingot_synchronize(model.get()) == INGOT_ERROR_INPUT);
    ::testing::internal::CaptureStderr();
    model.reset();
    EXPECT_EQ(::testing::internal::GetCapturedStderr(),
              asks ? "" : "ingot: in an earlier call: a is negative\n");
  }
}

TEST_F(Contexts, AnInputOfTheCallersTakesMemoryOnlyIfItMustBeCopied) {
  plan::Plan plan = adding_plan();
  plan.buffers[0].storage = Storage::Caller;
  plan.run.insert(plan.run.begin(), 5, plan::Launch(plan.run[0]));
  plan::write_file(path_, {plan}, {{}, {}});
  const Handle model = load();
  const size_t free_before = mock_cuda.free_bytes;
  EXPECT_EQ(added(model), 22);
  EXPECT_EQ(mock_cuda.free_bytes, free_before);
  for (const ingot_memory memory : {INGOT_HOST, INGOT_DEVICE, INGOT_HOST})
    EXPECT_EQ(added(model, 7, memory), 22);
  EXPECT_EQ(free_before - mock_cuda.free_bytes, kBytes);

  plan.buffers[1].storage = Storage::Caller;
  plan::write_file(path_, {plan}, {{}, {}});
  EXPECT_THAT(failure_of([&] { plan::read_file(path_); }), HasSubstr("not an input that is only read"));
}

TEST_F(Contexts, EachHasItsOwnState) {
  // Each run adds `b` to the state, and the state to its result.
  plan::Plan plan = adding_plan();
  const int total = static_cast<int>(plan.buffers.size());
  plan.buffers.push_back({Storage::State, 0, kBytes});
  plan.state_bytes = 1024;
  plan.states = {{"total", DType::I32, {kLength}, -1, total}};
  plan::Launch count = plan.run[1], report = plan.run[1];
  count.arguments[0] = report.arguments[1] = plan::Pointer{total};
  count.writes = report.reads = {total};
  plan.run.insert(plan.run.end(), {count, report});
  plan::write_file(path_, {plan}, {{}, {}});
  const Handle shared = load();
  const auto count_up = [&](uintptr_t stream) {
    const Handle own = new_context(shared);
    for (int i = 0; i < 100; ++i) {
      EXPECT_EQ(added(own, kLength, INGOT_DEVICE, stream), 32 + i % 10 * 10);
      EXPECT_TRUE(i % 10 < 9 || ingot_reset(own.get(), std::bit_cast<void*>(stream)) == INGOT_OK);
    }
  };
  const std::jthread one(count_up, 1), other(count_up, 2);
  for (int i = 0; i < 100; ++i) EXPECT_EQ(added(shared), 32 + i * 10);
}

TEST_F(Contexts, EveryRunSeesOneSetOfWeights) {
  const Handle shared = load();
  std::atomic<int> swaps = 0, running = 8, wrong = 0;
  const auto serve = [&](int thread) {
    std::minstd_rand random(thread + 1);
    Handle own = new_context(shared);
    for (int i = 0; i < 400 || swaps < 50; ++i) {
      if (i % 150 == 149) own = new_context(own);
      const int result = added(random() % 2 == 0 ? shared : own, 1 + static_cast<int>(random() % kLength),
                               random() % 4 == 0 ? INGOT_HOST : INGOT_DEVICE, 10 + thread);
      if (result != 22 && result != 2200) ++wrong;
    }
    --running;
  };
  const auto swap = [&](int a) {
    for (; running > 0; ++swaps)
      EXPECT_EQ(set_weights(shared, a, 10 * a), a < 0 ? INGOT_ERROR_WEIGHT : INGOT_OK);
  };
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 8; ++i) threads.emplace_back(serve, i);
    for (const int a : {1, 100, -1}) threads.emplace_back(swap, a);
  }
  EXPECT_EQ(wrong, 0);
}

// For the sanitizers: an update holds each arena's lock, which goes with its context.
TEST_F(Contexts, MayBeFreedDuringAnUpdate) {
  const Handle shared = load();
  for (int round = 0; round < 40; ++round) {
    std::vector<Handle> contexts;
    contexts.reserve(50);  // ThreadSanitizer follows 64 locks in a thread
    for (int i = 0; i < 50; ++i) contexts.push_back(new_context(shared));
    std::atomic<bool> done = false;
    const std::jthread updater([&] {
      while (!done) EXPECT_EQ(set_weights(shared, 2, 20), INGOT_OK);
    });
    for (; !contexts.empty(); std::this_thread::yield()) contexts.pop_back();
    done = true;
  }
  EXPECT_EQ(set_weights(shared, 3, 30), INGOT_OK);
  EXPECT_EQ(added(shared), 66);
}

TEST_F(Contexts, RunsGoOnWhileWeightsArePrepared) {
  const Handle model = load();
  int meanwhile = 0;
  mock_cuda.kernels["check"] = [&](const void*) { std::thread([&] { meanwhile = added(model); }).join(); };
  EXPECT_EQ(set_weights(model, 2, 20), INGOT_OK);
  EXPECT_EQ(meanwhile, 22);
  EXPECT_EQ(added(model), 44);
}

TEST_F(Contexts, AFailedUpdateChangesNothing) {
  const Handle model = load();
  // Room for a second block and Scratch, for Scratch alone, and for neither.
  for (const size_t room : {4096, 1024, 0}) {
    mock_cuda.free_bytes = room;
    EXPECT_EQ(set_weights(model, -1, 20), room > 0 ? INGOT_ERROR_WEIGHT : INGOT_ERROR_DEVICE);
    EXPECT_EQ(added(model), 22);
  }
  mock_cuda.free_bytes = 1024;
  EXPECT_EQ(set_weights(model, 2, 20), INGOT_OK);
  EXPECT_EQ(added(model), 44);
}

// Only Python gives weights on the device, so these go through the engine.
class WeightsOnDevice : public Contexts {
 protected:
  // The tensors are overwritten as soon as the call returns.
  void set(const std::map<std::string, int>& values) {
    std::map<std::string, std::vector<int>> memory;
    std::map<std::string, TensorView> views;
    for (const auto& [name, value] : values) {
      memory[name].assign(kLength, value);
      views[name] = {memory[name].data(), DType::I32, {kLength}, {}, 0};
    }
    engine_->set_weights({}, views, std::bit_cast<gpu::Stream>(uintptr_t{7}));
    for (auto& [name, elements] : memory) std::ranges::fill(elements, -5);
  }

  static int added_by(runtime::Engine& engine) {
    int x = 0, y = 0;
    engine.run(std::array{TensorView{&x, DType::I32, {1}}}, std::array{TensorView{&y, DType::I32, {1}}},
               nullptr);
    return y;
  }

  void TearDown() override {
    engine_.reset();
    Contexts::TearDown();
  }

  std::shared_ptr<runtime::Engine> engine_ = runtime::Engine::load(path_, "");
};

TEST_F(WeightsOnDevice, AnUpdateFollowsTheStreamAndAvoidsTheHost) {
  mock_cuda.logs = true;
  set({{"a", 1}, {"b", 10}});
  EXPECT_EQ(mock_cuda.log.front(), "synchronize on 7");
  EXPECT_THAT(mock_cuda.log, ::testing::Each(::testing::Not(HasSubstr("load"))));  // neither up nor down
  EXPECT_EQ(added_by(*engine_), 22);
}

TEST_F(WeightsOnDevice, TheyOutliveFailedAndPartialUpdatesAndAreSaved) {
  const size_t free_before = mock_cuda.free_bytes;
  for (int a = 1; a < 20; ++a) {
    set({{"a", a}, {"b", 0}});
    EXPECT_THROW(set({{"a", -1}, {"b", 3}}), Error);
    set({{"b", 10 * a}});
    EXPECT_EQ(added_by(*engine_), 22 * a);
  }
  engine_->save(path_, true);
  EXPECT_EQ(mock_cuda.free_bytes, free_before);
  EXPECT_EQ(added_by(*runtime::Engine::load(path_, "")), 22 * 19);
}

TEST_F(WeightsOnDevice, TheyNeedNoMoreMemoryThanOthers) {
  mock_cuda.free_bytes = 1024;  // for Scratch, or for a copy of one weight
  for (int a = 1; a < 20; ++a) {
    set({{"a", a}, {"b", 0}});
    set({{"b", 10 * a}});
  }
  EXPECT_THROW(set({{"a", -1}, {"b", 3}}), Error);
  EXPECT_EQ(added_by(*engine_), 22 * 19);
}

TEST_F(Contexts, TwoThreadsUseTwoDevicesInTurn) {
  const Handle first = load("cuda:0"), second = load("cuda:1");
  EXPECT_EQ(set_weights(second, 2, 20), INGOT_OK);
  const auto alternate = [&](int own_device) {
    mock_contexts = {own_device};
    for (int n = 1; n < 50; ++n) {
      EXPECT_EQ(added(first, n), 22);
      EXPECT_EQ(added(second, n), 44);
      EXPECT_EQ(mock_contexts, std::vector{own_device});
    }
  };
  const std::jthread one(alternate, 0), other(alternate, 1);
}

TEST_F(Contexts, AllDeviceMemoryComesFromTheAllocator) {
  struct Pool {
    size_t held = 0, limit = 1 << 20, shift = 0;
  } pool;
  constexpr std::align_val_t kAlignment{256};
  const ingot_allocator allocator{[](void* user, size_t bytes) -> void* {
                                    Pool& from = *static_cast<Pool*>(user);
                                    if (from.held + bytes > from.limit) return nullptr;
                                    from.held += bytes;
                                    return static_cast<char*>(::operator new(bytes, kAlignment)) + from.shift;
                                  },
                                  [](void* user, void* memory, size_t bytes) {
                                    Pool& to = *static_cast<Pool*>(user);
                                    to.held -= bytes;
                                    ::operator delete(static_cast<char*>(memory) - to.shift, kAlignment);
                                  },
                                  &pool};
  mock_cuda.free_bytes = 0;
  ingot_model* loaded = nullptr;
  const auto load_from_pool = [&] {
    return ingot_load_with_allocator(path_.c_str(), nullptr, &allocator, &loaded);
  };
  ASSERT_EQ(load_from_pool(), INGOT_OK);
  Handle model(loaded, ingot_free);
  for (const int a : {1, 2}) EXPECT_EQ(set_weights(model, a, 10), INGOT_OK);
  EXPECT_EQ(added(new_context(model)), 24);
  EXPECT_EQ(pool.held, ingot_device_memory(loaded)->weights + ingot_device_memory(loaded)->arena);
  model.reset();

  pool.limit = 3000;
  EXPECT_EQ(load_from_pool(), INGOT_ERROR_DEVICE);
  EXPECT_THAT(ingot_last_error(), HasSubstr("for its arena and 1 MiB while it loads: the allocator has no"));
  pool.shift = 16;
  EXPECT_EQ(load_from_pool(), INGOT_ERROR_DEVICE);
  EXPECT_THAT(ingot_last_error(), HasSubstr("align it to 256 bytes"));
  EXPECT_EQ(pool.held, 0);
}

}  // namespace
}  // namespace ingot::testing
