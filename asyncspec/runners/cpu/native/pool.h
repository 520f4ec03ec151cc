#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace asyncspec {

// Runs a job of numbered tasks on the calling thread and on helper threads. Between jobs, the helpers spin briefly and
// then sleep.
//
// Each thread starts on its own contiguous share of the tasks, so that it reads consecutive memory, and then takes
// tasks from the other shares. A job ends when its tasks are done, without waiting for every thread to join in, so an
// idle helper that is descheduled delays nothing.
class Pool {
 public:
  // The process's one pool of this size. It is destroyed when its last user releases it.
  static std::shared_ptr<Pool> shared(int threads);

  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // The first task of a thread's share, which is also the end of the previous thread's share.
  int first_task(int count, int thread) const { return static_cast<int>(int64_t(thread) * count / threads()); }

  // Calls `task(index, thread)` for each index below `count`. Tasks must not throw.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    run(count, &task,
        [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

  // Work that runs jobs of its own, and that the caller need not wait for.
  struct Errand {
    std::packaged_task<void()> work;
    bool offered = false;
    std::atomic<bool> done = false;
  };

  // Offers the errand to the first helper, and returns at once. `finish` must follow.
  void start(Errand& errand);

  // Takes that helper's place until the errand is done, so that no more threads run than the pool has. If the helper
  // has not begun, or there is none, the calling thread does the errand.
  void finish(Errand& errand);

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct Range {
    int32_t begin, end;
  };
  struct alignas(128) TaskShare {
    std::atomic<Range> unclaimed{Range{0, 0}};
    Range claim();  // empty if none is left
  };

  void run(int count, const void* task, Call call);
  void drain(int thread);
  void serve(int thread);
  void announce();
  void stop();

  std::vector<TaskShare> shares_;
  std::vector<std::thread> helpers_;
  std::mutex caller_;           // one job at a time
  const void* task_ = nullptr;  // `task_` and `call_` are read only by a thread that has claimed a task
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> jobs_{0};
  std::atomic<Errand*> errand_{nullptr};  // on offer
  std::mutex substitute_;                 // held by a thread while it works in the first helper's place
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_;
  std::condition_variable wake_;
};

}  // namespace asyncspec
