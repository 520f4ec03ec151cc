#include "pool.h"

#include <chrono>
#include <map>
#include <stdexcept>

namespace asyncspec {
namespace {

// Longer than the engine's work between two steps, so that a busy server never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins between two yields. A helper yields often, so that the system deschedules it while it is idle and not in the
// middle of a task. The calling thread yields seldom, because no job can finish without it.
constexpr int kHelperSpins = 32;
constexpr int kCallerSpins = 1024;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Returns whether `ready` came true within kSpinTime. Yields the core after each round of `spins`.
template <class Ready>
bool spin_until(int spins, const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < spins; ++spin) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

std::shared_ptr<Pool> Pool::shared(int threads) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Pool>> pools;
  std::lock_guard lock(mutex);
  auto pool = pools[threads].lock();
  if (!pool) pools[threads] = pool = std::make_shared<Pool>(threads);
  return pool;
}

Pool::Pool(int threads) : shares_(threads) {
  if (threads < 1) throw std::invalid_argument("A pool needs at least one thread.");
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  announce();
  for (auto& helper : helpers_) helper.join();
}

// Claims a quarter of the remaining tasks. Large claims mean few atomic operations, each of which stalls the reading of
// weights. The last claims are still small, so the threads finish together.
Pool::Range Pool::TaskShare::claim() {
  Range left = unclaimed.load();
  while (left.begin < left.end) {
    const int split = left.begin + (left.end - left.begin + 3) / 4;
    if (unclaimed.compare_exchange_weak(left, {split, left.end})) return {left.begin, split};
  }
  return left;
}

void Pool::run(int count, const void* task, Call call) {
  std::lock_guard lock(caller_);
  task_ = task;
  call_ = call;
  unfinished_ = count;
  for (int thread = 0; thread < threads(); ++thread) {
    const Range share{first_task(count, thread), first_task(count, thread + 1)};
    shares_[thread].unclaimed.store(share, std::memory_order_release);
  }
  announce();
  drain(0);
  while (!spin_until(kCallerSpins, [&] { return unfinished_ == 0; })) continue;
}

void Pool::start(Errand& errand) {
  Errand* none = nullptr;
  errand.offered = !helpers_.empty() && errand_.compare_exchange_strong(none, &errand);
  if (errand.offered) announce();
}

void Pool::finish(Errand& errand) {
  Errand* own = &errand;
  if (!errand.offered || errand_.compare_exchange_strong(own, nullptr)) return errand.work();
  for (uint64_t seen = 0;;) {
    if (!spin_until(kHelperSpins, [&] { return jobs_ != seen || errand.done; })) continue;
    std::lock_guard lock(substitute_);
    if (errand.done) return;
    seen = jobs_;
    drain(1);
  }
}

void Pool::announce() {
  ++jobs_;
  if (sleepers_ == 0) return;
  std::lock_guard lock(sleep_);
  wake_.notify_all();
}

void Pool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    TaskShare& share = shares_[(thread + offset) % threads()];
    for (Range range; range = share.claim(), range.begin < range.end;) {
      for (int index = range.begin; index < range.end; ++index, ++finished) call_(task_, index, thread);
    }
  }
  if (finished) unfinished_ -= finished;
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    const auto announced = [&] { return jobs_ != seen; };
    if (!spin_until(kHelperSpins, announced)) {
      std::unique_lock lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, announced);
      --sleepers_;
    }
    seen = jobs_;
    if (Errand* errand = thread == 1 && errand_ ? errand_.exchange(nullptr) : nullptr) {
      errand->work();
      std::lock_guard lock(substitute_);
      errand->done = true;
    }
    drain(thread);
  }
}

}  // namespace asyncspec
