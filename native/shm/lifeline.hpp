// Lets peers see that a process has died, by reading one word.
//
// The word is a robust futex that a thread of the process owns, and the kernel marks it when that
// thread ends, however it ends. That takes no descriptors, and no forked child can hold it open.
// Where the kernel has no robust futexes, a death is noticed as silence.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace ringway::shm {

class Lifeline {
 public:
  // This replaces the calling thread's list of robust mutexes, so the thread must have none. It
  // must end before this object does.
  void hold(std::atomic<uint32_t>& word) {
    word.store(static_cast<uint32_t>(syscall(SYS_gettid)));
    entry_.next = &head_.list;
    head_.list.next = &entry_;
    head_.futex_offset = reinterpret_cast<intptr_t>(&word) - reinterpret_cast<intptr_t>(&entry_);
    syscall(SYS_set_robust_list, &head_, sizeof head_);
  }

  static bool is_cut(const std::atomic<uint32_t>& word) {
    return (word.load() & FUTEX_OWNER_DIED) != 0;
  }

 private:
  robust_list_head head_{};
  robust_list entry_{};
};

}  // namespace ringway::shm
