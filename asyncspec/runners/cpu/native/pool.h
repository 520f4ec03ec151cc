#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace asyncspec {

// Runs numbered tasks on the calling thread and on workers, which spin briefly between jobs and then sleep.
//
// Each thread starts on its own stretch of the tasks, so that it streams consecutive memory, and then helps with the
// others'. A job waits for its tasks, never for a thread, so one that loses its core delays little.
class Pool {
 public:
  // The process's one pool of this size. It ends with its last user.
  static std::shared_ptr<Pool> shared(int threads);

  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(stretches_.size()); }

  // Where a thread's stretch begins, which is where the one before it ends.
  int first_task(int count, int thread) const { return static_cast<int>(int64_t(thread) * count / threads()); }

  // Calls `task(index, thread)` for each index below `count`. Tasks must not throw.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    run(count, &task,
        [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct Range {
    int32_t begin, end;
  };
  struct alignas(128) Stretch {
    std::atomic<Range> unclaimed{Range{0, 0}};
    Range claim();  // empty if none is left
  };

  void run(int count, const void* task, Call call);
  void drain(int thread);
  void serve(int thread);
  void announce();
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  std::mutex caller_;           // one job at a time
  const void* task_ = nullptr;  // these two are read only by a thread that holds a claim
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_;
  std::condition_variable wake_;
};

}  // namespace asyncspec
