#include "engine/match_queue.hpp"

#include <algorithm>

namespace ringway {

Receive* MatchQueue::match(const Address& from) {
  const auto found = std::ranges::find_if(posted_, [&](const Receive* receive) {
    const Address& wanted = receive->wanted;
    return wanted.channel == from.channel && (wanted.tag == kAny || wanted.tag == from.tag) &&
           (wanted.rank == kAny || wanted.rank == from.rank);
  });
  if (found == posted_.end()) return nullptr;
  Receive* const receive = *found;
  if (found == posted_.begin()) {
    posted_.pop_front();
  } else {
    posted_.erase(found);
  }
  return receive;
}

void MatchQueue::withdraw(Receive& receive) { posted_.erase(std::ranges::find(posted_, &receive)); }

void MatchQueue::add(const IncomingPtr& message) {
  message->order = ++last_order_;
  const Address& from = message->from;
  for (const int32_t tag : {from.tag, kAny}) {
    unexpected_.emplace(Key{from.channel, tag, from.rank, message->order}, message);
  }
}

void MatchQueue::remove(const IncomingMessage& message) {
  const Address& from = message.from;
  for (const int32_t tag : {from.tag, kAny}) {
    unexpected_.erase(Key{from.channel, tag, from.rank, message.order});
  }
}

IncomingPtr MatchQueue::find(const Address& wanted) const {
  IncomingPtr oldest;
  // Look at the first message of each source in turn.
  for (int32_t source = std::max(wanted.rank, 0);;) {
    const auto next = unexpected_.lower_bound(Key{wanted.channel, wanted.tag, source, 0});
    if (next == unexpected_.end()) return oldest;
    const auto& [channel, tag, rank, order] = next->first;
    if (channel != wanted.channel || tag != wanted.tag) return oldest;
    if (wanted.rank != kAny) return rank == wanted.rank ? next->second : nullptr;
    if (!oldest || order < oldest->order) oldest = next->second;
    source = rank + 1;
  }
}

std::vector<IncomingPtr> MatchQueue::take_all() {
  std::vector<IncomingPtr> all(taken.begin(), taken.end());
  taken.clear();
  for (const auto& [key, message] : unexpected_) {
    if (std::get<1>(key) == kAny) all.push_back(message);
  }
  unexpected_.clear();
  return all;
}

}  // namespace ringway
