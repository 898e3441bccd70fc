#include "engine/mailbox.hpp"

#include <algorithm>

namespace ringway {

Receive* Mailbox::match(const Address& from) {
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

void Mailbox::withdraw(Receive& receive) { posted_.erase(std::ranges::find(posted_, &receive)); }

void Mailbox::add(const ArrivalPtr& arrival) {
  arrival->order = ++arrivals_;
  const Address& from = arrival->from;
  for (const int32_t tag : {from.tag, kAny}) {
    unexpected_.emplace(Key{from.channel, tag, from.rank, arrival->order}, arrival);
  }
}

void Mailbox::remove(const Arrival& arrival) {
  const Address& from = arrival.from;
  for (const int32_t tag : {from.tag, kAny}) {
    unexpected_.erase(Key{from.channel, tag, from.rank, arrival.order});
  }
}

ArrivalPtr Mailbox::find(const Address& wanted) const {
  ArrivalPtr oldest;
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

std::vector<ArrivalPtr> Mailbox::take_all() {
  std::vector<ArrivalPtr> all;
  for (const auto& [key, arrival] : unexpected_) {
    if (std::get<1>(key) == kAny) all.push_back(arrival);
  }
  unexpected_.clear();
  return all;
}

}  // namespace ringway
