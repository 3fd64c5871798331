// Orders the run so that small independent steps are ready together, and gives those one launch.
//
// The earliest step that is left is the *due* one. If its result is large, it goes next. Otherwise the small
// step with the longest way to the end goes, which keeps parallel branches abreast, and takes along the ready
// steps that gain from it. Buffers that come to life before they are due have a budget.
#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "base/format.h"
#include "codegen/schedule/group.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

// Both grow with the arena, which dynamic sizes inflate.
constexpr int64_t kSmallResultBytes = int64_t{4} << 20, kEarlyBytes = int64_t{64} << 20;
constexpr int kMostConsidered = 128;  // for one launch, which keeps the whole linear

// On the longest way from a step to the end: the tuned steps, and the others before the first of those. So
// light work goes first, and the matmuls at one distance from the end are ready together.
using Height = std::pair<int, int>;

struct Task {
  const Step* step;
  std::set<int> reads, writes;
  std::string kind;         // equal for steps that can be grouped, range by range; else empty
  std::vector<Part> parts;  // for each variant, once they are needed
  int awaited = 0;          // buffers
  Height height{};
  bool is_small = false, is_done = false;
};

// A reader waits for the writers that came before it. Writers need not wait for anything in the buffer, since
// each has elements of its own.
struct Traffic {
  std::vector<int> writers, readers;  // in their first order
  size_t written = 0, served = 0;     // how many at the front of each are done, or no longer wait
  int users_left = 0;
  bool is_begun = false, is_early = false;
};

std::string kind_of(const Step& step) {
  std::string kind;
  for (const Variant& variant : step.variants) {
    const Problem& problem = *variant.problem;
    // A counted step may do far less than its grid suggests, and users' code may do anything.
    if (problem.family.grouping == Grouping::Never || problem.footprint.live ||
        problem.footprint.has_users_code)
      return "";
    kind += formatted("{} if {};", static_cast<int>(problem.family.grouping),
                      variant.when.always() ? 0 : variant.when.margin);
  }
  return kind;
}

class Grouper {
 public:
  explicit Grouper(const Program& program)
      : machine_(program.machine), buffers_(program.buffers), traffic_(buffers_.size()) {
    for (const Step& step : program.steps) {
      if (step.prepares()) {
        steps_.push_back(step);
        continue;
      }
      const int index = static_cast<int>(tasks_.size());
      Task& task = tasks_.emplace_back(Task{&step, step.buffers(false), step.buffers(true), kind_of(step)});
      task.awaited = static_cast<int>(task.reads.size());
      for (const int buffer : task.reads) traffic_[buffer].readers.push_back(index);
      for (const int buffer : task.writes) traffic_[buffer].writers.push_back(index);
    }
    for (Traffic& traffic : traffic_)
      traffic.users_left = static_cast<int>(traffic.readers.size() + traffic.writers.size());
    for (const int buffer : program.outputs) ++traffic_[buffer].users_left;
    measure_heights();

    const int64_t peak = peak_bytes();
    budget_ = std::max(kEarlyBytes, peak);
    for (Task& task : tasks_) {
      const View& result = task.step->result;
      task.is_small = bytes_for(result.dtype, product(result.layout.shape()).max()) <=
                      std::max(kSmallResultBytes, peak / 8);
    }
  }

  // Empty if nothing gains.
  std::vector<Step> run() {
    for (int i = 0; i < std::ssize(tasks_); ++i) {
      if (tasks_[i].awaited == 0) make_ready(i);
    }
    for (Traffic& traffic : traffic_) serve_readers(traffic);
    bool has_grouped = false;
    for (; due_ < std::ssize(tasks_); ++due_) {
      for (const int buffer : tasks_[due_].writes) release(buffer);
      while (!tasks_[due_].is_done) {
        const std::vector<int> together = take_with_companions(choose_leader());
        emit(together);
        for (const int task : together) complete(task);
        has_grouped = has_grouped || together.size() > 1;
      }
    }
    return has_grouped ? std::move(steps_) : std::vector<Step>{};
  }

 private:
  using Rank = std::pair<Height, int>;
  using Queue = std::set<Rank>;  // the highest first
  Rank rank_of(int task) const { return {{-tasks_[task].height.first, -tasks_[task].height.second}, task}; }

  void measure_heights() {
    std::vector<Height> highest_reader(buffers_.size());
    for (auto task = tasks_.rbegin(); task != tasks_.rend(); ++task) {
      Height next{};
      for (const int buffer : task->writes) next = std::max(next, highest_reader[buffer]);
      const bool tuned = task->step->variants[0].problem->family.is_tuned;
      task->height = tuned ? Height{next.first + 1, 0} : Height{next.first, next.second + 1};
      for (const int buffer : task->reads)
        highest_reader[buffer] = std::max(highest_reader[buffer], task->height);
    }
  }

  // Of activations, in the first order.
  int64_t peak_bytes() const {
    std::vector<int64_t> live(tasks_.size() + 1);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      const Traffic& traffic = traffic_[i];
      if (buffers_[i].is_weight || traffic.readers.empty()) continue;
      live[traffic.writers.empty() ? 0 : traffic.writers.front()] += buffers_[i].bytes;
      live[traffic.readers.back() + 1] -= buffers_[i].bytes;
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    return *std::max_element(live.begin(), live.end());
  }

  void make_ready(int task) {
    if (!tasks_[task].is_small) return;
    ready_.insert(rank_of(task));
    if (!tasks_[task].kind.empty()) ready_by_kind_[tasks_[task].kind].insert(rank_of(task));
  }

  void serve_readers(Traffic& traffic) {
    const auto& [writers, readers] = std::tie(traffic.writers, traffic.readers);
    while (traffic.written < writers.size() && tasks_[writers[traffic.written]].is_done) ++traffic.written;
    for (; traffic.served < readers.size(); ++traffic.served) {
      const int reader = readers[traffic.served];
      if (traffic.written < writers.size() && writers[traffic.written] < reader) break;
      if (--tasks_[reader].awaited == 0) make_ready(reader);
    }
  }

  bool would_be_early(int buffer) const {
    return !traffic_[buffer].is_begun && traffic_[buffer].writers.front() > due_;
  }

  int64_t early_bytes_of(int task) const {
    int64_t bytes = 0;
    for (const int buffer : tasks_[task].writes) bytes += would_be_early(buffer) ? buffers_[buffer].bytes : 0;
    return bytes;
  }

  void begin_results(int task) {
    for (const int buffer : tasks_[task].writes) {
      if (would_be_early(buffer)) traffic_[buffer].is_early = true, early_bytes_ += buffers_[buffer].bytes;
      traffic_[buffer].is_begun = true;
    }
  }

  void release(int buffer) {
    if (std::exchange(traffic_[buffer].is_early, false)) early_bytes_ -= buffers_[buffer].bytes;
  }

  int choose_leader() const {
    if (!tasks_[due_].is_small) return due_;
    int considered = 0;
    for (const auto& [height, task] : ready_) {
      if (++considered > kMostConsidered) break;
      if (early_bytes_ + early_bytes_of(task) <= budget_) return task;
    }
    return due_;
  }

  std::vector<const Part*> parts_of(const std::vector<int>& tasks, size_t range) {
    std::vector<const Part*> parts;
    for (const int index : tasks) {
      Task& task = tasks_[index];
      if (task.parts.empty()) {
        for (const Variant& variant : task.step->variants)
          task.parts.emplace_back(machine_, *task.step, variant);
      }
      parts.push_back(&task.parts[range]);
    }
    return parts;
  }

  // The first range has the smallest sizes, where there is most to gain.
  std::vector<int> take_with_companions(int leader) {
    begin_results(leader);
    const Queue& peers = ready_by_kind_[tasks_[leader].kind];
    if (!tasks_[leader].is_small || peers.size() < 2) return {leader};
    std::vector<int> together{leader};
    std::set<int> buffers;
    int64_t bytes = early_bytes_;
    int considered = 0;
    for (const auto& [height, task] : peers) {
      if (++considered > kMostConsidered) break;
      // The parts of a concatenation pay for it once.
      const std::set<int>& writes = tasks_[task].writes;
      const bool is_paid = std::includes(buffers.begin(), buffers.end(), writes.begin(), writes.end());
      const int64_t more = is_paid ? 0 : early_bytes_of(task);
      if (task == leader || bytes + more > budget_) continue;
      together.push_back(task);
      buffers.insert(writes.begin(), writes.end());
      bytes += more;
    }
    const Group group(parts_of(together, 0));
    std::erase_if(together, [&](int task) { return !group.has(tasks_[task].parts.data()); });
    for (const int task : together) begin_results(task);
    return together;
  }

  // Each range of sizes forms its own groups.
  void emit(const std::vector<int>& together) {
    if (together.size() == 1) return steps_.push_back(*tasks_[together[0]].step);
    for (size_t range = 0; range < tasks_[together[0]].step->variants.size(); ++range) {
      for (std::vector<const Part*> left = parts_of(together, range); !left.empty();) {
        const Group group(left);
        steps_.push_back(group.step());
        std::erase_if(left, [&](const Part* part) { return group.has(part); });
      }
    }
  }

  void complete(int index) {
    Task& task = tasks_[index];
    task.is_done = true;
    ready_.erase(rank_of(index));
    ready_by_kind_[task.kind].erase(rank_of(index));
    for (const int buffer : task.writes) serve_readers(traffic_[buffer]);
    for (const std::set<int>* buffers : {&task.reads, &task.writes}) {
      for (const int buffer : *buffers) {
        if (--traffic_[buffer].users_left == 0) release(buffer);
      }
    }
  }

  const Machine& machine_;
  const std::vector<Buffer>& buffers_;
  std::vector<Traffic> traffic_;
  std::vector<Task> tasks_;
  Queue ready_;  // small steps only
  std::map<std::string, Queue> ready_by_kind_;
  int due_ = 0;
  int64_t budget_ = 0, early_bytes_ = 0;
  std::vector<Step> steps_;
};

}  // namespace

void group_steps(Program& program) {
  if (std::vector<Step> steps = Grouper(program).run(); !steps.empty()) program.steps = std::move(steps);
}

}  // namespace ingot::codegen
