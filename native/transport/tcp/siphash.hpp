// SipHash-2-4 with its 128-bit output (Aumasson and Bernstein), as the MAC of the handshake.
// It is written out here so that the engine links no cryptographic library for forty bytes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace ringway::tcp {

using Bits128 = std::array<uint64_t, 2>;

inline Bits128 siphash(const Bits128& key, std::span<const std::byte> message) {
  std::array<uint64_t, 4> v = {key[0] ^ 0x736f6d6570736575U, key[1] ^ 0x646f72616e646f6dU ^ 0xeeU,
                               key[0] ^ 0x6c7967656e657261U, key[1] ^ 0x7465646279746573U};
  const auto rounds = [&v](int count) {
    const auto mix = [](uint64_t& a, uint64_t& b, int shift) {
      a += b;
      b = std::rotl(b, shift) ^ a;
    };
    for (int round = 0; round < count; ++round) {
      mix(v[0], v[1], 13);
      mix(v[2], v[3], 16);
      v[0] = std::rotl(v[0], 32);
      mix(v[2], v[1], 17);
      mix(v[0], v[3], 21);
      v[2] = std::rotl(v[2], 32);
    }
    return v[0] ^ v[1] ^ v[2] ^ v[3];
  };
  for (size_t at = 0; at <= message.size(); at += 8) {
    const size_t left = std::min<size_t>(message.size() - at, 8);
    uint64_t word = left < 8 ? uint64_t{message.size()} << 56U : 0;
    if (left > 0) std::memcpy(&word, &message[at], left);
    v[3] ^= word;
    rounds(2);
    v[0] ^= word;
  }
  v[2] ^= 0xeeU;
  const uint64_t first = rounds(4);
  v[1] ^= 0xddU;
  return {first, rounds(4)};
}

}  // namespace ringway::tcp
