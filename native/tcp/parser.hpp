// Cuts one rail's bytes into pieces. Large payloads are read straight into their frames.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "tcp/sequence.hpp"

namespace ringway::tcp {

class Parser {
 public:
  Parser(Incoming& incoming, Outgoing& outgoing) : incoming_(incoming), outgoing_(outgoing) {}

  // Where the next read should go.
  std::span<iovec> room() {
    std::byte* const place = in_payload_ ? incoming_.place(piece_) : nullptr;
    room_[0] = {place != nullptr ? place + done_ : nullptr, place != nullptr ? left() : 0};
    room_[1] = {spare_.data(), spare_.size()};
    return std::span(room_).subspan(place != nullptr ? 0 : 1);
  }

  // So many bytes were read into that room. False if they are not our protocol.
  bool took(size_t count) {
    const size_t direct = std::min(count, room_[0].iov_len);
    if (direct > 0) step_payload(direct);
    for (std::span bytes(spare_.data(), count - direct); !bytes.empty();) {
      const size_t used = std::min(bytes.size(), left());
      if (in_payload_) {
        if (std::byte* place = incoming_.place(piece_))
          std::memcpy(place + done_, bytes.data(), used);
        step_payload(used);
      } else {
        std::memcpy(reinterpret_cast<std::byte*>(&piece_) + done_, bytes.data(), used);
        done_ += used;
        if (left() == 0 && !begin_piece()) return false;
      }
      bytes = bytes.subspan(used);
    }
    return true;
  }

 private:
  [[nodiscard]] size_t left() const {
    return (in_payload_ ? piece_.length : sizeof piece_) - done_;
  }

  bool begin_piece() {
    done_ = 0;
    if (!piece_.well_formed() || !outgoing_.acknowledge(piece_.acknowledged)) return false;
    if (piece_.type == Piece::Type::kBeat) return true;
    if (!incoming_.expect(piece_)) return false;
    in_payload_ = true;
    step_payload(0);
    return true;
  }

  void step_payload(size_t count) {
    done_ += count;
    if (left() > 0) return;
    incoming_.complete(piece_);
    in_payload_ = false;
    done_ = 0;
  }

  Incoming& incoming_;
  Outgoing& outgoing_;
  Piece piece_;
  bool in_payload_ = false;
  size_t done_ = 0;  // of the piece's header, or of its payload
  std::array<iovec, 2> room_{};
  std::array<std::byte, 8192> spare_{};
};

}  // namespace ringway::tcp
