#include "runtime/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace octavo {
namespace {

int available_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

std::atomic<int>& thread_count() {
  static std::atomic<int> count{available_cores()};
  return count;
}

class Pool {
 public:
  // False if another caller has the pool; this one then works alone rather than wait.
  bool try_run(int64_t count, const std::function<void(int64_t)>& task, int helpers) {
    std::unique_lock lock(mutex_);
    if (task_ != nullptr) return false;
    for (; workers_ < helpers; ++workers_) std::thread([this] { serve(); }).detach();
    task_ = &task;
    count_ = count;
    next_ = 0;
    vacancies_ = helpers;
    lock.unlock();
    posted_.notify_all();
    drain();
    lock.lock();
    vacancies_ = 0;
    finished_.wait(lock, [this] { return busy_ == 0; });
    task_ = nullptr;
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return true;
  }

 private:
  void drain() {
    try {
      for (int64_t index = next_++; index < count_; index = next_++) (*task_)(index);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [this] { return vacancies_ > 0; });
      --vacancies_;
      ++busy_;
      lock.unlock();
      drain();
      lock.lock();
      if (--busy_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const std::function<void(int64_t)>* task_ = nullptr;
  std::atomic<int64_t> next_{0};
  int64_t count_ = 0;
  int workers_ = 0, vacancies_ = 0, busy_ = 0;
  std::exception_ptr error_;
};

// Never destroyed, since its threads outlive main(). A forked child has none of them, and starts a new pool.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void set_threads(int count) { thread_count() = count; }

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  const auto helpers = static_cast<int>(std::min<int64_t>(thread_count(), count) - 1);
  if (helpers > 0 && pool().try_run(count, task, helpers)) return;
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace octavo
