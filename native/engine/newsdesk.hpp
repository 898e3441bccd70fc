// What the engine has for the membership protocol, which runs in Python: the notes that its peers
// send, and word of those that have gone. Whatever a peer sent comes before word of its end.
#pragma once

#include <sys/eventfd.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/outbox.hpp"
#include "engine/transport.hpp"

namespace ringway {

struct News {
  Peer peer = 0;
  Presence presence = Presence::kHere;  // then it is a note
  std::string text;                     // the note, or last words
  bool certain = false;                 // it or its host says so; otherwise that may yet follow
};

class Newsdesk {
 public:
  explicit Newsdesk(Outbox& outbox) : outbox_(outbox) {}

  void send(Peer to, std::string_view note) {
    do {
      const std::string_view piece = note.substr(0, kPiece);
      note.remove_prefix(piece.size());
      outbox_.send(to, {.number = note.empty() ? 0U : 1U, .type = FrameType::kNote},
                   std::as_bytes(std::span(piece)));
    } while (!note.empty());
  }

  void on_note(Peer from, const Header& header, Payload payload) {
    unfinished_[from].append(reinterpret_cast<const char*>(payload.data), payload.length);
    if (header.number == 0) publish({.peer = from, .text = unfinished_.extract(from).mapped()});
  }

  void publish(News news) {
    news_.push_back(std::move(news));
    ring();
  }
  std::vector<News> take() { return std::exchange(news_, {}); }
  void subscribe(int eventfd) {
    eventfd_ = eventfd;
    if (!news_.empty()) ring();
  }

 private:
  static constexpr size_t kPiece = 4096;

  void ring() const {
    if (eventfd_ >= 0) eventfd_write(eventfd_, 1);
  }

  Outbox& outbox_;
  std::map<Peer, std::string> unfinished_;
  std::vector<News> news_;
  int eventfd_ = -1;
};

}  // namespace ringway
