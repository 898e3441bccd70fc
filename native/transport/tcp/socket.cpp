#include "transport/tcp/socket.hpp"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <system_error>

namespace ringway::tcp {
namespace {

// The open Descriptors, which a forked child closes.
struct Registry {
  std::mutex lock;
  std::set<int> open;
};

// Never destroyed: the background thread may outlive static destructors.
Registry& registry() {
  static Registry* const kRegistry = [] {
    pthread_atfork([] { registry().lock.lock(); }, [] { registry().lock.unlock(); },
                   [] {
                     for (const int number : std::exchange(registry().open, {})) close(number);
                     registry().lock.unlock();
                   });
    return new Registry;
  }();
  return *kRegistry;
}

using Address = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Address parse(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

void enable(int descriptor, int level, int option) {
  const int on = 1;
  setsockopt(descriptor, level, option, &on, sizeof on);
}

}  // namespace

Descriptor::NoForks::NoForks() { registry().lock.lock(); }
Descriptor::NoForks::~NoForks() { registry().lock.unlock(); }

Descriptor::Descriptor(int number) : number_(number) {
  if (number >= 0) registry().open.insert(number);
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  const NoForks hold;
  registry().open.erase(number_);
  close(number_);
}

Poller::Poller() : epoll_(Descriptor::from([] { return epoll_create1(EPOLL_CLOEXEC); })) {
  if (!epoll_) throw std::system_error(errno, std::generic_category(), "epoll_create1");
}

void Poller::watch(int descriptor, Peer owner, uint32_t events, bool again) {
  epoll_event event{.events = events,
                    .data = {.u64 = std::bit_cast<uint64_t>(Event{owner, descriptor})}};
  epoll_ctl(epoll_.number(), again ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, descriptor, &event);
}

void Poller::unwatch(int descriptor) {
  epoll_ctl(epoll_.number(), EPOLL_CTL_DEL, descriptor, nullptr);
}

std::span<const Poller::Event> Poller::ready() {
  std::array<epoll_event, std::tuple_size_v<decltype(events_)>> raw;  // NOLINT(*-member-init)
  const int found = epoll_wait(epoll_.number(), raw.data(), raw.size(), 0);
  const auto count = static_cast<size_t>(std::max(found, 0));
  for (size_t index = 0; index < count; ++index) {
    const uint64_t data = raw[index].data.u64;  // a copy, as the field is packed
    events_[index] = std::bit_cast<Event>(data);
  }
  return {events_.data(), count};
}

Socket::Socket(Poller& poller, Peer owner, const Candidate& candidate, uint16_t port)
    : poller_(poller), owner_(owner) {
  connect(candidate, port);
  if (descriptor_) adopt();
}

Socket::Socket(Poller& poller, Descriptor accepted)
    : poller_(poller), owner_(Poller::kNobody), descriptor_(std::move(accepted)) {
  adopt();
}

// Closing alone would leave the socket in the epoll set while a child that is being spawned holds a
// copy.
Socket::~Socket() {
  if (descriptor_) poller_.unwatch(number());
}

void Socket::connect(const Candidate& candidate, uint16_t port) {
  const Address destination = parse(candidate.destination, port);
  const Address source = parse(candidate.source, 0);
  if (!destination) {
    error_ = EADDRNOTAVAIL;
    return;
  }
  descriptor_ = Descriptor::from([&] {
    return socket(destination->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  if (!descriptor_) {
    error_ = errno;
    return;
  }
  // If the kernel refuses this, as Linux before 5.7 does for ordinary users, the routing table
  // chooses the NIC.
  if (const std::string& device = candidate.device; !device.empty()) {
    setsockopt(number(), SOL_SOCKET, SO_BINDTODEVICE, device.data(),
               static_cast<socklen_t>(device.size()));
  }
  enable(number(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT);  // so that ports can be shared
  if ((source && bind(number(), source->ai_addr, source->ai_addrlen) < 0) ||
      (::connect(number(), destination->ai_addr, destination->ai_addrlen) < 0 &&
       errno != EINPROGRESS)) {
    error_ = errno;
  }
}

void Socket::adopt() {
  enable(number(), IPPROTO_TCP, TCP_NODELAY);
  poller_.watch(number(), owner_, EPOLLIN, false);
}

size_t Socket::outcome(ssize_t result) {
  if (result < 0 && errno != EAGAIN && errno != EINTR) error_ = errno;
  return result < 0 ? 0 : static_cast<size_t>(result);
}

size_t Socket::read(std::span<iovec> into) {
  if (error_ != 0) return 0;
  msghdr message{.msg_iov = into.data(), .msg_iovlen = into.size()};
  const ssize_t result = into.size() == 1 ? recv(number(), into[0].iov_base, into[0].iov_len, 0)
                                          : recvmsg(number(), &message, 0);
  if (result == 0) error_ = kClosed;
  return outcome(result);
}

size_t Socket::write(std::span<iovec> from) {
  if (error_ != 0) return 0;
  const msghdr message{.msg_iov = from.data(), .msg_iovlen = from.size()};
  return outcome(sendmsg(number(), &message, MSG_NOSIGNAL));
}

void Socket::want_room(bool wanted) {
  if (std::exchange(wants_room_, wanted) != wanted) set_owner(owner_);
}

void Socket::set_owner(Peer owner) {
  owner_ = owner;
  poller_.watch(number(), owner, wants_room_ ? EPOLLIN | EPOLLOUT : EPOLLIN, true);
}

size_t Socket::unacknowledged() const {
  int bytes = 0;
  ioctl(number(), SIOCOUTQ, &bytes);
  return static_cast<size_t>(bytes);
}

size_t Socket::segment_size() const {
  int bytes = 0;
  socklen_t length = sizeof bytes;
  getsockopt(number(), IPPROTO_TCP, TCP_MAXSEG, &bytes, &length);
  return static_cast<size_t>(bytes);
}

double Socket::round_trip() const {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(number(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.tcpi_min_rtt * 1e-6;
}

}  // namespace ringway::tcp
