// A daemon thread must not outlast the interpreter inside Ingot. Taking the GIL back would end it by
// pthread_exit, which aborts when it unwinds a destructor, and `exit` would destroy statics under it. So at
// exit such threads are interrupted and then sleep for good, as Python 3.14 has its own do.
#include "threads.h"

#include <pthread.h>
#include <unistd.h>

namespace ingot::python {
namespace {

using namespace std::chrono_literals;

std::atomic<std::thread::id> exiting_thread;
std::atomic<int> busy_threads = 0;   // between giving the GIL up and having it back
std::atomic<int> known_threads = 0;  // those alive that have ever given it up, and are not asleep

struct KnownThread {
  KnownThread() { ++known_threads; }
  ~KnownThread() { --known_threads; }
};

void note_this_thread() { thread_local const KnownThread kKnown; }

bool is_left_behind() {
  const std::thread::id exiting = exiting_thread;
  return exiting != std::thread::id() && exiting != std::this_thread::get_id();
}

void sleep_if_left_behind() {
  if (!is_left_behind()) return;
  --known_threads, --busy_threads;
  while (true) pause();
}

bool should_stop() {
  if (is_left_behind()) return true;
  const nb::gil_scoped_acquire acquire;
  return PyErr_CheckSignals() != 0;
}

void stop_other_threads() {
  exiting_thread = std::this_thread::get_id();
  const WithoutGil unlocked;
  const auto wait_for_others = [](const std::atomic<int>& threads, std::chrono::milliseconds longest) {
    const auto end = std::chrono::steady_clock::now() + longest;
    while (threads > 1 && std::chrono::steady_clock::now() < end) std::this_thread::sleep_for(1ms);
  };
  // A thread between two calls gets time to reach the next. It may be in PyTorch, which would abort as well.
  wait_for_others(known_threads, 100ms);
  wait_for_others(busy_threads, 30s);  // a GPU that hangs must not keep the process
}

}  // namespace

WithoutGil::WithoutGil() : interrupts_(should_stop) {
  note_this_thread();
  ++busy_threads;
  state_ = PyEval_SaveThread();
  sleep_if_left_behind();
}

WithoutGil::~WithoutGil() {
  sleep_if_left_behind();
  PyEval_RestoreThread(state_);
  --busy_threads;
}

void bind_threads(nb::module_& core) {
  core.def("stop_other_threads", &stop_other_threads);
  pthread_atfork(nullptr, nullptr, [] { busy_threads = 0; });  // a child has none of its parent's threads
}

}  // namespace ingot::python
