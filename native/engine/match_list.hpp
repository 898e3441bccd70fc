// A MatchList holds posted receives or unexpected messages in order of arrival, and finds the
// oldest one that matches in constant amortized time.
//
// The list is linked through its entries, so adding and removing allocate nothing. Most searches
// end at one of the first few entries. Only a search that goes further puts the entries in a hash
// table, which has a queue for each key.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <unordered_map>
#include <vector>

namespace ringway {

// The part of an entry that its MatchList owns. The entry is found under `Keys` keys.
template <class Entry, size_t Keys>
struct MatchLinks {
  struct Link {
    Entry* previous;
    Entry* next;
  };

  // All lists are circular. The first link is in the list of all entries, and the others are in the
  // queues of the entry's keys.
  std::array<Link, Keys + 1> links;
  uint64_t order;
};

// An Entry has a member `position` of type MatchLinks, and a method `keys` that returns its keys.
template <class Entry>
class MatchList {
 public:
  [[nodiscard]] Entry* oldest() const { return oldest_; }

  void add(Entry& entry) {
    entry.position.order = ++last_order_;
    append(oldest_, entry, 0);
    if (unindexed_ == nullptr) unindexed_ = &entry;
  }

  void remove(Entry& entry) {
    if (entry.position.order <= last_indexed_) [[unlikely]] {
      remove_from_index(entry);
    }
    if (unindexed_ == &entry) unindexed_ = after(entry);
    unlink(oldest_, entry, 0);
  }

  // Returns the oldest entry for which `matches` holds, or null. Those must be exactly the entries
  // that have one of the keys which `keys` returns.
  template <class Matches, class Keys>
  Entry* find(const Matches& matches, const Keys& keys) {
    Entry* entry = oldest_;
    for (int tried = 0; entry != nullptr && !matches(*entry); entry = after(*entry)) {
      if (++tried == kLongestWalk) return find_in_index(keys());
    }
    return entry;
  }

  [[nodiscard]] std::vector<Entry*> entries() const {
    std::vector<Entry*> all;
    for (Entry* entry = oldest_; entry != nullptr; entry = after(*entry)) all.push_back(entry);
    return all;
  }

 private:
  static constexpr int kLongestWalk = 8;

  [[nodiscard]] Entry* after(const Entry& entry) const {
    Entry* const next = entry.position.links[0].next;
    return next == oldest_ ? nullptr : next;
  }

  static void append(Entry*& head, Entry& entry, size_t list) {
    if (head == nullptr) {
      entry.position.links[list] = {&entry, &entry};
      head = &entry;
      return;
    }
    Entry* const last = head->position.links[list].previous;
    entry.position.links[list] = {last, head};
    last->position.links[list].next = head->position.links[list].previous = &entry;
  }

  static void unlink(Entry*& head, Entry& entry, size_t list) {
    const auto [previous, next] = entry.position.links[list];
    previous->position.links[list].next = next;
    next->position.links[list].previous = previous;
    if (head == &entry) head = next == &entry ? nullptr : next;
  }

  template <size_t Count>
  [[gnu::noinline]] Entry* find_in_index(const std::array<uint64_t, Count>& keys) {
    for (; unindexed_ != nullptr; unindexed_ = after(*unindexed_)) {
      size_t list = 0;
      for (const uint64_t key : unindexed_->keys()) append(index_[key], *unindexed_, ++list);
    }
    last_indexed_ = last_order_;
    Entry* found = nullptr;
    for (const uint64_t key : keys) {
      const auto queue = index_.find(key);
      if (queue == index_.end()) continue;
      if (found == nullptr || queue->second->position.order < found->position.order) {
        found = queue->second;
      }
    }
    return found;
  }

  [[gnu::noinline]] void remove_from_index(Entry& entry) {
    size_t list = 0;
    for (const uint64_t key : entry.keys()) {
      const auto queue = index_.find(key);
      unlink(queue->second, entry, ++list);
      if (queue->second == nullptr) index_.erase(queue);
    }
  }

  Entry* oldest_ = nullptr;
  Entry* unindexed_ = nullptr;  // the oldest entry that is not in the index; no later one is either
  uint64_t last_order_ = 0;
  uint64_t last_indexed_ = 0;  // the order up to which entries are in the index
  std::pmr::unsynchronized_pool_resource pool_;
  std::pmr::unordered_map<uint64_t, Entry*> index_{&pool_};  // the oldest entry of each key
};

}  // namespace ringway
