// Each peer maps the shared file for itself, but TSan sees a race only between accesses to the same
// address. The linker's --wrap brings the engine's calls here, where a file is mapped only once.
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace {

struct Mapping {
  ino_t file;
  void* address;
  int users;
};

std::mutex mutex;
std::vector<Mapping> mappings;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void* __wrap_mmap(void* hint, size_t size, int access, int flags, int descriptor, off_t offset) {
  const auto map = [&] { return __real_mmap(hint, size, access, flags, descriptor, offset); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return map();
  const std::lock_guard hold(mutex);
  auto found = std::ranges::find(mappings, status.st_ino, &Mapping::file);
  if (found == mappings.end()) found = mappings.insert(found, {status.st_ino, map(), 0});
  ++found->users;
  return found->address;
}

int __wrap_munmap(void* address, size_t size) {
  const std::lock_guard hold(mutex);
  if (const auto found = std::ranges::find(mappings, address, &Mapping::address);
      found != mappings.end()) {
    if (--found->users > 0) return 0;
    mappings.erase(found);
  }
  return __real_munmap(address, size);
}
}
// NOLINTEND(bugprone-reserved-identifier)
