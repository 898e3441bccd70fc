// LivenessFutex lets peers see that a process has died, by reading one word of shared memory.
//
// The word is a robust futex that a thread of the process owns. The kernel marks it when that
// thread ends, for whatever reason. This needs no descriptors, and no forked child can keep it
// alive. Where the kernel has no robust futexes, peers notice a death only from missing heartbeats.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace ringway::shm {

class LivenessFutex {
 public:
  // Makes the calling thread the owner of `word`. This replaces the thread's list of robust
  // mutexes, so the thread must hold none. The thread must end before this object is destroyed.
  void hold(std::atomic<uint32_t>& word) {
    word.store(static_cast<uint32_t>(syscall(SYS_gettid)));
    entry_.next = &head_.list;
    head_.list.next = &entry_;
    head_.futex_offset = reinterpret_cast<intptr_t>(&word) - reinterpret_cast<intptr_t>(&entry_);
    syscall(SYS_set_robust_list, &head_, sizeof head_);
  }

  static bool owner_died(const std::atomic<uint32_t>& word) {
    return (word.load() & FUTEX_OWNER_DIED) != 0;
  }

 private:
  robust_list_head head_{};
  robust_list entry_{};
};

}  // namespace ringway::shm
