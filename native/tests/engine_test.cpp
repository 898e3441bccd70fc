// Runs several engines in one process, a thread for each rank.
#include "engine/engine.hpp"

#include <sys/eventfd.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <numeric>

#include "tests/check.hpp"
#include "tests/peers.hpp"
#include "tests/suites.hpp"

namespace ringway::test::engine_suite {
namespace {

using namespace std::chrono_literals;

constexpr auto kForever = 1h;
constexpr size_t kGroups = 3;

// One process of the job. Each of its groups holds all the ranks.
struct Rank {
  Rank(const Config& config, std::unique_ptr<Transport> transport)
      : self(config.self),
        size(config.peers),
        transport(*transport),
        engine(config, std::move(transport)) {
    std::vector<Peer> peers(static_cast<size_t>(size));
    std::iota(peers.begin(), peers.end(), 0);
    for (size_t id = 1; id <= kGroups; ++id) groups.push_back(engine.open(id, peers));
  }

  Context& group(int index = 0) { return *groups[static_cast<size_t>(index)]; }
  [[nodiscard]] int next() const { return (self + 1) % size; }
  [[nodiscard]] int previous() const { return (self + size - 1) % size; }

  // These return the request's fault.
  FaultPtr run(Request& request) {
    CHECK(engine.run(request, [] {}, kForever));
    return request.fault;
  }
  FaultPtr wait(Request& request) {
    CHECK(engine.wait(request, kForever));
    return request.fault;
  }
  FaultPtr close() {
    Closing closing(group());
    return run(closing);
  }

  const int self;
  const int size;
  std::vector<std::shared_ptr<Context>> groups;
  Transport& transport;
  Engine engine;
};

bool networked = false;  // whether ranks are on several hosts, or all on one

class Job {
 public:
  explicit Job(Config config) {
    config.networked = networked;
    for (auto& transport :
         networked ? over_network(config, config.peers > 2 ? 2 : 1) : over_shared_memory(config)) {
      ranks_.emplace_back(config, std::move(transport));
      ++config.self;
    }
  }

  Rank& operator[](int rank) { return ranks_[static_cast<size_t>(rank)]; }
  void run(const std::function<void(Rank&)>& body) {
    in_threads(ranks_[0].size, [&](int rank) { body((*this)[rank]); });
  }

 private:
  std::deque<Rank> ranks_;
};

bool is(const FaultPtr& fault, Cause cause) { return fault && fault->info.cause == cause; }
bool is(const FaultPtr& fault, Cause cause, int rank) {
  return is(fault, cause) && fault->ranks == std::vector{rank};
}

// Plans

std::vector<int> others(const Rank& rank) {
  std::vector<int> ranks;
  for (int step = 1; step < rank.size; ++step) ranks.push_back((rank.self + step) % rank.size);
  return ranks;
}

Step send(int block, const std::vector<int>& to) {
  return {.sources = {{Source::kLocal, Buffer::kInput}},
          .buffer = Buffer::kInput,
          .blocks = {static_cast<uint32_t>(block)},
          .forward = to,
          .forward_peers = to};
}

Step store(int block, Source source) {
  return {.sources = {source},
          .takes_frames = source.rank != Source::kLocal,
          .keep = true,
          .blocks = {static_cast<uint32_t>(block)}};
}

Step sum(const Rank& rank, int block, const std::vector<int>& forward) {
  Step step{.takes_frames = true,
            .reduces = true,
            .keep = true,
            .blocks = {static_cast<uint32_t>(block)},
            .forward = forward,
            .forward_peers = forward};
  for (int from = 0; from < rank.size; ++from) {
    step.sources.push_back({from == rank.self ? Source::kLocal : from, Buffer::kInput});
  }
  return step;
}

// Every rank sends everything to every other, and sums it all.
Plan one_shot(const Rank& rank) {
  return {.rounds = {{send(0, others(rank))}, {sum(rank, 0, {})}}, .is_exchange = true};
}

// Every rank sums one slice, and hands the result to the others.
Plan sliced(const Rank& rank) {
  Plan plan{.blocks = static_cast<uint32_t>(rank.size),
            .rounds = {{}, {sum(rank, rank.self, others(rank))}, {}}};
  for (const int other : others(rank)) {
    plan.rounds[0].push_back(send(other, {other}));
    plan.rounds[2].push_back(store(other, {other, Buffer::kOutput}));
  }
  return plan;
}

Plan direct_allgather(const Rank& rank) {
  Plan plan{.blocks = static_cast<uint32_t>(rank.size),
            .rounds = {{send(rank.self, others(rank)),
                        store(rank.self, {Source::kLocal, Buffer::kInput})}}};
  for (const int other : others(rank)) {
    plan.rounds[0].push_back(store(other, {other, Buffer::kInput}));
  }
  return plan;
}

// Calls. Each owns its buffers, so that ASan sees the engine touch one that has been given back.

using Words = std::vector<uint64_t>;

std::byte* bytes(Words& words) { return reinterpret_cast<std::byte*>(words.data()); }

Words contribution(int rank, size_t count) {
  Words words(count);
  const View source = noise(static_cast<size_t>(rank) * 8 + count % 1000, count * sizeof(uint64_t));
  if (count > 0) std::memcpy(words.data(), source.data(), source.size());
  return words;
}

// With pointers, since this file is not optimised and an iterator would cost calls for each word.
void add(uint64_t* total, const uint64_t* words, size_t count) {
  for (size_t at = 0; at < count; ++at) total[at] += words[at];
}

Call call_of(Kind kind, size_t count) {
  Call call{};
  call.count = count;
  call.kind = kind;
  call.op = Op::kSum;
  call.dtype = Dtype::kUint64;
  return call;
}

struct Allreduce {
  Allreduce(Context& group, const Plan& plan, size_t count, bool in_place = false)
      : input(contribution(group.rank, count)),
        output(in_place ? input : Words(count)),
        request(group, plan, call_of(Kind::kAllreduce, count)) {
    request.input.base = bytes(in_place ? output : input);
    request.output.base = bytes(output);
  }

  [[nodiscard]] bool right() const {
    Words total = contribution(0, input.size());
    for (int rank = 1; rank < request.context.size(); ++rank) {
      add(total.data(), contribution(rank, total.size()).data(), total.size());
    }
    return !request.fault && output == total;
  }

  Words input;
  Words output;
  Collective request;
};

// The tag picks the contents.
View message(int tag, size_t size) { return noise(static_cast<size_t>(tag), size); }

struct Outgoing {
  Outgoing(Context& group, int to, int tag, size_t size, bool blocking = false)
      : data(size), request(group, {.tag = tag, .rank = to}, data.data(), size, blocking) {
    if (size > 0) std::memcpy(data.data(), message(tag, size).data(), size);
  }

  std::vector<std::byte> data;
  Send request;
};

struct Incoming {
  Incoming(Context& group, int from, int tag, size_t capacity)
      : data(capacity), request(group, {.tag = tag, .rank = from}, data.data(), capacity) {}

  [[nodiscard]] bool right(int tag, size_t size) const {
    return !request.fault && request.from.tag == tag &&
           same({request.data, request.size}, message(tag, size));
  }

  std::vector<std::byte> data;
  Receive request;
};

void allreduce(Rank& rank, Context& group, const Plan& plan, size_t count, bool in_place = false) {
  Allreduce call(group, plan, count, in_place);
  rank.run(call.request);
  CHECK(call.right());
}

void send_around_ring(Rank& rank, int tag, size_t size, bool blocking) {
  Incoming in(rank.group(), rank.previous(), tag, size);
  Outgoing out(rank.group(), rank.next(), tag, size, blocking);
  rank.engine.start(in.request);
  CHECK(!rank.run(out.request));
  rank.wait(in.request);
  CHECK(in.right(tag, size));
}

// Collectives

void allreduces() {
  for (const Config& config : {default_config(2), default_config(3), small_budget_config(5)}) {
    Job(config).run([](Rank& rank) {
      for (const Plan& plan : {one_shot(rank), sliced(rank)}) {
        for (const size_t count : {0U, 1U, 3U, 33U, 1000U, 8192U, 8193U, 20'001U}) {
          for (const bool in_place : {false, true}) {
            allreduce(rank, rank.group(), plan, count, in_place);
          }
        }
      }
    });
  }
}

// A plain wait leaves a started call to the executor, and a message frame in the way makes a call
// fall back.
// Runs a request in one of the three ways in which a caller can.
void run_in_any_way(Rank& rank, Request& request, Random& random) {
  const size_t way = random.below(8);
  if (way >= 3) {
    rank.run(request);
    return;
  }
  rank.engine.start(request);
  if (way == 0) {
    rank.wait(request);
  } else {
    CHECK(rank.engine.wait(request, [] {}, kForever));
  }
}

void the_fast_path_and_the_executor_mix() {
  std::atomic<int> fast_path_calls = 0;
  for (const Config& config : {default_config(2), default_config(3), small_budget_config(3)}) {
    Job(config).run([&](Rank& rank) {
      const Plan plan = one_shot(rank);
      Random shared(0);
      Random own(rank.self + 1);
      for (int round = 0; round < 1000; ++round) {
        Allreduce call(rank.group(), plan, shared.below(size_t{2} << shared.below(10)), true);
        run_in_any_way(rank, call.request, own);
        CHECK(call.right());
        if (call.request.segments == 0) ++fast_path_calls;
        if (shared.below(16) == 0) send_around_ring(rank, round, 100, true);
      }
    });
  }
  CHECK(networked || fast_path_calls > 0);
}

void allgather() {
  Job(default_config(3)).run([](Rank& rank) {
    const Plan plan = direct_allgather(rank);
    for (const size_t count : {0U, 2047U, 2048U, 300'001U}) {
      Words input = contribution(rank.self, count);
      Words output(3 * count);
      Collective request(rank.group(), plan, call_of(Kind::kAllgather, output.size()));
      request.input.base = bytes(input);
      request.output.base = bytes(output);
      CHECK(!rank.run(request));
      std::ranges::fill(input, 0);  // peers must not need it any more
      for (int owner = 0; owner < rank.size; ++owner) {
        const auto block = std::span(output).subspan(static_cast<size_t>(owner) * count, count);
        CHECK(Words(block.begin(), block.end()) == contribution(owner, count));
      }
    }
  });
}

void an_empty_rank_adopts_the_dtype() {
  Job(default_config(3)).run([](Rank& rank) {
    const Plan plan = direct_allgather(rank);
    for (const size_t count : {1U, 300'001U}) {
      const std::array<size_t, 4> bounds{0, 0, count, 2 * count};
      Words input = contribution(rank.self, rank.self == 0 ? 0 : count);
      Words output(2 * count);
      Call call = call_of(Kind::kAllgather, output.size());
      if (rank.self == 0) call.dtype = kUntyped;
      Collective request(rank.group(), plan, call);
      request.input = {.base = bytes(input), .bounds = bounds};
      request.output = {.base = rank.self == 0 ? nullptr : bytes(output), .bounds = bounds};
      CHECK(!rank.run(request) && request.call.dtype == Dtype::kUint64);
      const auto* const got = reinterpret_cast<const uint64_t*>(request.output.base);
      CHECK(Words(got, got + count) == contribution(1, count));
      CHECK(Words(got + count, got + 2 * count) == contribution(2, count));
    }
  });
}

// Attaches an Unpacker that also writes the request's result backwards into an array of the same
// size.
struct Reversed {
  Reversed(Request& request, const std::byte* result, size_t count)
      : words(count),
        unpacker(result, {{.base = reinterpret_cast<std::byte*>(&words.back()),
                           .element = 8,
                           .axes = {{count, -8}},
                           .fields = {{0, 8, 1}}}}) {
    request.unpacker = &unpacker;
  }

  [[nodiscard]] bool mirrors(const std::byte* result) const {
    const Words forwards(words.rbegin(), words.rend());
    return std::memcmp(forwards.data(), result, 8 * forwards.size()) == 0;
  }

  Words words;
  Unpacker unpacker;
};

void results_are_unpacked_before_they_are_done() {
  Job(default_config(2)).run([](Rank& rank) {
    const Plan plan = one_shot(rank);
    for (const size_t count : {1U, 5000U, 300'001U}) {
      Allreduce sum(rank.group(), plan, count);
      const Reversed summed(sum.request, bytes(sum.output), count);
      Incoming in(rank.group(), rank.next(), 0, 8 * count);
      const Reversed received(in.request, in.data.data(), count);
      Outgoing out(rank.group(), rank.next(), 0, 8 * count);
      rank.engine.start(out.request);
      rank.engine.start(in.request);
      CHECK(!rank.run(sum.request) && sum.right() && summed.mirrors(bytes(sum.output)));
      CHECK(!rank.wait(in.request) && in.right(0, 8 * count) && received.mirrors(in.data.data()));
      CHECK(!rank.wait(out.request));
    }
  });
}

// Each rank starts the groups in another order, so frames for one pile up while it is at the next.
void groups_share_a_small_budget() {
  Job(small_budget_config(3)).run([](Rank& rank) {
    const Plan plan = sliced(rank);
    std::deque<Allreduce> calls;
    for (int call = 0; call < 9; ++call) {
      calls.emplace_back(rank.group((rank.self + call) % 3), plan, 30'000);
      rank.engine.start(calls.back().request);
    }
    for (Allreduce& call : calls) {
      rank.wait(call.request);
      CHECK(call.right());
    }
  });
}

// Messages

void messages_of_every_size() {
  Config no_single_copy = default_config(2);
  no_single_copy.single_copy_limit = 0;
  for (const Config& config :
       {default_config(1), default_config(2), no_single_copy, small_budget_config(3)}) {
    Job(config).run([](Rank& rank) {
      for (const bool blocking : {false, true}) {
        for (size_t power = 1; power <= kMiB; power *= 4) {
          for (const size_t size : {power - 1, power, power + 1})
            send_around_ring(rank, 7, size, blocking);
        }
        send_around_ring(rank, 8, 2 * kMiB + 1, blocking);
      }
    });
  }
}

// Far more than the budget is sent before anything is received, and the last is wanted first.
void a_flood_keeps_its_order() {
  constexpr int kFlood = 300;
  const auto size = [](int tag) { return Random(tag).size(300 * kKiB); };
  Job job(small_budget_config(2));
  std::deque<Outgoing> flood;
  for (int tag = 0; tag <= kFlood; ++tag) {
    job[0].engine.start(flood.emplace_back(job[0].group(), 1, tag, size(tag)).request);
  }
  const auto expect = [&](int wanted, int tag) {
    Incoming in(job[1].group(), kAny, wanted, size(tag));
    job[1].run(in.request);
    CHECK(in.right(tag, size(tag)));
  };
  expect(kFlood, kFlood);
  for (int tag = 0; tag < kFlood; ++tag) expect(kAny, tag);
  for (Outgoing& out : flood) CHECK(!job[0].wait(out.request));
}

void a_message_too_long_stays() {
  Job job(default_config(2));
  for (const size_t size : {size_t{8}, 100 * kKiB, 3 * kMiB}) {
    Outgoing out(job[0].group(), 1, 0, size);
    job[0].engine.start(out.request);
    Incoming tight(job[1].group(), 0, 0, size - 1);
    const FaultPtr fault = job[1].run(tight.request);
    CHECK(is(fault, Cause::kTooLong, 0));
    CHECK(fault->info.sizes[0] == size && fault->info.sizes[1] == size - 1);

    Incoming any(job[1].group(), 0, 0, 0);
    any.request.allocates = true;
    job[1].run(any.request);
    CHECK(any.right(0, size));
    CHECK(!job[0].wait(out.request));
  }
}

// Messages to oneself are copied in turns, so a receive can come while its message waits for one.
void an_empty_message_to_oneself_behind_a_long_one() {
  Job job(default_config(1));
  Rank& rank = job[0];
  Outgoing long_out(rank.group(), 0, 1, 7 * kMiB);
  Incoming long_in(rank.group(), 0, 1, 7 * kMiB);
  Outgoing out(rank.group(), 0, 0, 0);
  Incoming in(rank.group(), 0, 0, 0);
  const std::initializer_list<Request*> requests = {&long_in.request, &long_out.request,
                                                    &out.request, &in.request};
  for (Request* const request : requests) rank.engine.start(*request);
  for (Request* const request : requests) CHECK(!rank.wait(*request));
  CHECK(long_in.right(1, 7 * kMiB));
  CHECK(rank.group().pending == 0);
}

// Matching

// The model is a plain list of each kind, searched from the start.
// A MatchQueue, and two plain lists that must always agree with it.
struct MatchModel {
  void receive(const Address& wanted) {
    const auto found =
        std::ranges::find_if(unexpected, [&](auto& one) { return wanted.matches(one->from); });
    CHECK(queue.find(wanted) == (found == unexpected.end() ? nullptr : found->get()));
    if (found == unexpected.end()) {
      queue.post(*posted.emplace_back(std::make_unique<Receive>(group, wanted, nullptr, 0)));
    } else {
      CHECK(queue.remove(**found) == *found);
      unexpected.erase(found);
    }
  }
  void arrive(const Address& from) {
    const auto found =
        std::ranges::find_if(posted, [&](auto& one) { return one->wanted.matches(from); });
    CHECK(queue.match(from) == (found == posted.end() ? nullptr : found->get()));
    if (found == posted.end()) {
      queue.add(unexpected.emplace_back(
          std::make_shared<IncomingMessage>(group, from, 0, Envelope{}, Datatype{})));
    } else {
      posted.erase(found);
    }
  }
  void take_random_step(Random& random, size_t tags, bool receives) {
    const auto pick = [&](size_t limit) {
      return receives && random.below(8) == 0 ? kAny : static_cast<int32_t>(random.below(limit));
    };
    const Address address{static_cast<uint8_t>(random.below(2)), pick(tags), pick(3)};
    if (!posted.empty() && random.below(16) == 0) {
      const auto chosen = posted.begin() + static_cast<ptrdiff_t>(random.below(posted.size()));
      queue.withdraw(**chosen);
      posted.erase(chosen);
    } else if (receives) {
      receive(address);
    } else {
      arrive(address);
    }
  }

  Context group{1, {0}, default_config(1), true};
  MatchQueue queue;
  std::vector<std::unique_ptr<Receive>> posted;
  std::vector<IncomingPtr> unexpected;
};

void matching_agrees_with_a_model() {
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    MatchModel model;
    for (int step = 0; step < 3000; ++step) {
      const bool receives = random.below(8) < (step / 300 % 2 == 0 ? 1U : 7U);
      model.take_random_step(random, size_t{2} << (seed % 6), receives);
    }
    CHECK(model.queue.posted().size() == model.posted.size());
    CHECK(model.queue.take_all() == model.unexpected);
  }
}

void a_search_looks_at_few_entries() {
  Context group(1, {0}, default_config(1), true);
  constexpr int kCount = 2000;
  std::deque<Receive> receives;
  MatchList<Receive> list;
  for (int tag = 0; tag < kCount; ++tag) {
    list.add(receives.emplace_back(group, Address{.tag = tag}, nullptr, 0));
  }
  int looked_at = 0;
  for (; !receives.empty(); receives.pop_back()) {
    const Address from = receives.back().wanted;
    const auto matches = [&](const Receive& one) {
      ++looked_at;
      return one.wanted.matches(from);
    };
    CHECK(list.find(matches, [&] { return from.matching_keys(); }) == &receives.back());
    list.remove(receives.back());
  }
  CHECK(looked_at < 10 * kCount);
}

void a_synchronous_send_waits_for_its_receive() {
  Job job(default_config(2));
  for (const int to : {0, 1}) {
    for (const size_t size : {size_t{0}, size_t{8}, kMiB}) {
      Outgoing out(job[0].group(), to, 3, size, true);
      out.request.synchronous = true;
      CHECK(!job[0].engine.start(out.request));
      Probe probe(job[to].group(), {.tag = kAny, .rank = kAny});
      CHECK(!job[to].run(probe) && probe.size == size && probe.from.tag == 3);
      CHECK(!job[0].engine.wait(out.request, 5ms));
      Incoming in(job[to].group(), 0, 3, size);
      job[to].run(in.request);
      CHECK(in.right(3, size) && !job[0].wait(out.request));
    }
  }
}

void an_empty_synchronous_message_outlives_a_rejection() {
  Job job(default_config(2));
  Outgoing out(job[0].group(), 1, 0, 0);
  out.request.synchronous = true;
  job[0].engine.start(out.request);
  Incoming exact(job[1].group(), 0, 0, 8);
  exact.request.exact = true;
  CHECK(is(job[1].run(exact.request), Cause::kTooShort));
  Incoming in(job[1].group(), 0, 0, 0);
  CHECK(!job[1].run(in.request) && !job[0].wait(out.request));
  job.run([](Rank& rank) { send_around_ring(rank, 1, 8, true); });
  CHECK(job[1].group().pending == 0);
}

// Only the first receive that fits gets the message that a matched probe has taken.
void receive_taken_message(Rank& rank, const Probe& taking, size_t size) {
  Incoming tight(rank.group(), kAny, kAny, size - 1);
  Incoming in(rank.group(), kAny, kAny, 0);
  Incoming again(rank.group(), kAny, kAny, size);
  in.request.allocates = true;
  tight.request.message = in.request.message = again.request.message = taking.message;
  CHECK(is(rank.run(tight.request), Cause::kTooLong));
  rank.run(in.request);
  CHECK(in.right(1, size));
  CHECK(is(rank.run(again.request), Cause::kCancelled));
}

void a_matched_probe_takes_its_message() {
  Job job(default_config(2));
  Rank& rank = job[1];
  for (const size_t size : {size_t{8}, 100 * kKiB, kMiB}) {
    Probe none(rank.group(), {.tag = kAny, .rank = 0});
    CHECK(!rank.engine.try_probe(none));
    Probe taking(rank.group(), {.tag = kAny, .rank = kAny}, true);
    CHECK(!rank.engine.start(taking));
    CHECK(rank.engine.awaited(taking) == std::vector{0});
    Outgoing first(job[0].group(), 1, 1, size);
    Outgoing second(job[0].group(), 1, 2, size);
    job[0].engine.start(first.request);
    job[0].engine.start(second.request);
    CHECK(!rank.wait(taking) && taking.from.tag == 1 && taking.size == size);
    Probe next(rank.group(), {.tag = kAny, .rank = 0});
    while (!rank.engine.try_probe(next)) std::this_thread::yield();
    CHECK(!next.fault && next.from.tag == 2);
    Incoming other(rank.group(), kAny, kAny, size);
    rank.run(other.request);
    CHECK(other.right(2, size));
    receive_taken_message(rank, taking, size);
    CHECK(!job[0].wait(first.request) && !job[0].wait(second.request));
  }
}

void failures_reach_probes_and_waits_for_many() {
  Job job(default_config(2));
  job.run([](Rank& rank) { send_around_ring(rank, 0, 8, true); });
  Rank& rank = job[0];
  const Address wanted{.rank = 1};
  Probe abandoned(rank.group(), wanted);
  rank.engine.start(abandoned);
  rank.engine.abandon(abandoned, Cause::kDeadline);
  CHECK(is(abandoned.fault, Cause::kDeadline, 1));

  Probe of_closed(rank.group(), wanted);
  Probe of_dead(rank.group(1), wanted);
  const std::array<Request*, 2> both{&of_dead, &of_closed};
  for (Request* const request : both) rank.engine.start(*request);
  CHECK(!job[1].close());
  CHECK(rank.engine.wait_any(both, [] {}, kForever) == 1 && is(of_closed.fault, Cause::kLeft, 1));
  job[1].engine.stop(PeerState::kRaised, "ValueError");
  CHECK(rank.engine.wait_all(both, [] {}, kForever) && is(of_dead.fault, Cause::kRaised, 1));
  Probe polled(rank.group(2), wanted);
  while (!rank.engine.try_probe(polled)) std::this_thread::yield();
  CHECK(is(polled.fault, Cause::kRaised, 1));
}

void wait_for_a_message_in_each_group(Rank& rank) {
  const auto nothing = [] {};
  std::deque<Incoming> ins;
  std::vector<Request*> requests;
  for (int group = 0; group < 3; ++group) {
    requests.push_back(&ins.emplace_back(rank.group(group), 1, 5, 8).request);
    rank.engine.start(*requests.back());
  }
  CHECK(!rank.engine.wait_any(requests, nothing, 1ms));
  for (const int group : {2, 1}) {
    send_around_ring(rank, 0, 8, true);
    CHECK(rank.engine.wait_any(requests, nothing, kForever) == group);
    CHECK(!rank.engine.wait_all(requests, nothing, 0ms));
    requests.pop_back();
  }
  send_around_ring(rank, 0, 8, true);
  CHECK(rank.engine.wait_all(requests, nothing, kForever));
  for (const Incoming& in : ins) CHECK(in.right(5, 8));
}

void waiting_for_any_and_all() {
  Job(default_config(2)).run([](Rank& rank) {
    if (rank.self == 0) return wait_for_a_message_in_each_group(rank);
    for (const int group : {2, 1, 0}) {
      send_around_ring(rank, 0, 8, true);
      std::this_thread::sleep_for(5ms);  // long enough for the other rank to fall asleep
      Outgoing out(rank.group(group), 0, 5, 8);
      rank.run(out.request);
    }
  });
}

void two_requests_run_at_once() {
  Job(default_config(3)).run([](Rank& rank) {
    for (const size_t size : {size_t{8}, 100 * kKiB, 2 * kMiB}) {
      Incoming in(rank.group(), rank.previous(), 0, size);
      Outgoing out(rank.group(), rank.next(), 0, size, true);
      CHECK(rank.engine.run(in.request, out.request, [] {}, kForever));
      CHECK(in.right(0, size) && !out.request.fault);
    }
  });
  Job job(default_config(2));
  CHECK(!job[1].close());
  Incoming never(job[0].group(), 0, 0, 8);
  Outgoing out(job[0].group(), 1, 0, kMiB, true);
  CHECK(!job[0].engine.run(never.request, out.request, [] {}, kForever));
  CHECK(is(out.request.fault, Cause::kLeft, 1) && job[0].engine.cancel(never.request));
}

// Threads

// Rank 1 starts its requests and makes no further call until rank 0 is done.
void deferred_requests_progress_for_a_peer_that_waits() {
  Job job(default_config(2));
  const Plan plans[] = {sliced(job[0]), sliced(job[1])};
  for (const size_t size : {size_t{8}, 300 * kKiB}) {
    Incoming in(job[1].group(), 0, 0, size);
    job[1].engine.start(in.request);
    CHECK(in.request.urgent == (networked && size > 8));
    Outgoing out(job[0].group(), 1, 0, size, true);
    out.request.synchronous = true;
    CHECK(!job[0].run(out.request));
    CHECK(!job[1].wait(in.request) && in.right(0, size));

    Allreduce early(job[1].group(), plans[1], size / 8);
    job[1].engine.start(early.request);
    CHECK(early.request.urgent == networked);
    allreduce(job[0], job[0].group(), plans[0], size / 8);
    job[1].wait(early.request);
    CHECK(early.right());
  }
}

void exchange_small_messages(Rank& rank, bool sends_at_once) {
  Incoming in(rank.group(), rank.previous(), 0, 800);
  Outgoing out(rank.group(), rank.next(), 0, 800);
  rank.engine.start(in.request);
  CHECK(rank.engine.start(out.request) || !sends_at_once);
  CHECK(!rank.wait(in.request) && !rank.wait(out.request) && !in.request.urgent);
}

void small_started_calls_need_no_thread() {
  // A rank that has already polled its peer's frame cannot take the fast path. So the ranks take
  // turns to start first, or the scheduler could keep one of them behind in every round.
  std::atomic<int> rounds_begun = 0;
  Job(default_config(2)).run([&](Rank& rank) {
    const Plan plan = one_shot(rank);
    int fast_path_calls = 0;
    for (int round = 0; round < 50; ++round) {
      exchange_small_messages(rank, round > 0 && !networked);
      Allreduce call(rank.group(), plan, 5);
      const bool first = round % 2 == rank.self;
      while (!first && rounds_begun <= round) std::this_thread::yield();
      rank.engine.start(call.request);
      if (first) ++rounds_begun;
      CHECK(rank.engine.wait(call.request, [] {}, kForever) && call.right());
      if (call.request.sent && !call.request.urgent) ++fast_path_calls;
    }
    CHECK(fast_path_calls > 0);
  });
}

void several_threads_in_each_rank() {
  for (const Config& config : {default_config(2), small_budget_config(3)}) {
    Job(config).run([](Rank& rank) {
      const Plan plan = sliced(rank);
      in_threads(kGroups, [&](int thread) {
        Random random(thread);  // the same on every rank
        for (int round = 0; round < 20; ++round) {
          allreduce(rank, rank.group(thread), plan, random.size(20'000));
          send_around_ring(rank, thread, random.size(600 * kKiB), round % 2 == 0);
        }
      });
    });
  }
}

void the_background_thread_drives() {
  Job(default_config(3)).run([](Rank& rank) {
    const Plan plan = sliced(rank);
    Allreduce call(rank.group(), plan, 100'000);
    Outgoing out(rank.group(), rank.next(), 0, kMiB);
    Incoming in(rank.group(), rank.previous(), 0, kMiB);
    const std::initializer_list<Request*> requests = {&call.request, &out.request, &in.request};

    const int finished = eventfd(0, EFD_SEMAPHORE);
    for (Request* const request : requests) {
      rank.engine.start(*request);
      if (rank.engine.notify(*request, finished)) eventfd_write(finished, 1);
    }
    for (eventfd_t one = 0; [[maybe_unused]] Request* const request : requests) {
      CHECK(eventfd_read(finished, &one) == 0);
    }
    for (Request* const request : requests) CHECK(rank.engine.poll(*request));
    close(finished);
    CHECK(call.right() && in.right(0, kMiB) && !out.request.fault);
  });
}

// The delays make ranks wait long enough to fall asleep.
void sleepers_are_woken() {
  Job(default_config(2)).run([](Rank& rank) {
    const Plan plan = one_shot(rank);
    in_threads(kGroups, [&](int thread) {
      Random random(rank.self * 10 + thread);
      for (int round = 0; round < 30; ++round) {
        std::this_thread::sleep_for(random.below(8) * 1ms);
        allreduce(rank, rank.group(thread), plan, 5);
      }
    });
  });
}

// Failures

void mismatch() {
  for (const size_t odd_count : {0U, 99U, 50'000U}) {
    Job(default_config(3)).run([&](Rank& rank) {
      const size_t count = rank.self == 2 ? odd_count : 100;
      const Plan plan = count > 1000 ? sliced(rank) : one_shot(rank);
      Allreduce call(rank.group(), plan, count);
      const FaultPtr fault = rank.run(call.request);
      CHECK(is(fault, Cause::kMismatch));
      CHECK(fault->info.calls[0].count + fault->info.calls[1].count == 100 + odd_count);

      Allreduce later(rank.group(), plan, 1);
      CHECK(rank.run(later.request) == fault);
      allreduce(rank, rank.group(1), one_shot(rank), 100);
    });
  }
}

// The late rank finds the other's frame waiting, of the same length and for another op.
void mismatch_on_the_fast_path() {
  Job(default_config(2)).run([](Rank& rank) {
    const Plan plan = one_shot(rank);
    for (int round = 0; round < 3; ++round) allreduce(rank, rank.group(), plan, 1);
    Words words(1);
    Call call = call_of(Kind::kAllreduce, 1);
    if (rank.self == 1) {
      call.op = Op::kMax;
      std::this_thread::sleep_for(1ms);
    }
    Collective request(rank.group(), plan, call);
    request.input.base = request.output.base = bytes(words);
    CHECK(is(rank.run(request), Cause::kMismatch));
  });
}

// The peer's frame has arrived, but may lie in a buffer that the peer has reclaimed.
void a_fenced_rank_finishes_no_exchange() {
  if (networked) return;  // over TCP, a rank learns only later that it is fenced
  Job job(default_config(2));
  job.run([](Rank& rank) { allreduce(rank, rank.group(), one_shot(rank), 1); });
  const Plan plans[] = {one_shot(job[0]), one_shot(job[1])};
  Allreduce early(job[0].group(), plans[0], 100);
  Allreduce late(job[1].group(), plans[1], 100);
  job[0].engine.start(early.request);
  job[0].transport.fence(1);
  CHECK(job[1].run(late.request) != nullptr);
  job[0].wait(early.request);
}

// Ranks 1 and 2 suspect each other, and rank 0 believes rank 2. If rank 0 forwarded the report of
// rank 1, rank 2 would consider itself evicted.
void a_report_by_a_dropped_rank_revokes_nothing() {
  const Config config = default_config(3);
  Transports transports = over_shared_memory(config);
  Rank observer(config, std::move(transports[0]));
  CHECK(observer.engine.drop_peer(1, 0));
  CHECK(!observer.engine.drop_peer(2, 1));
  const FaultPtr suspicion = make_fault({.cause = Cause::kSilent, .observer = 1}, {2});
  const Header revoke{.context = observer.group().id, .type = FrameType::kRevoke};
  CHECK(try_send(*transports[1], 0, revoke, suspicion->encode()));
  transports[1]->flush();

  Incoming in(observer.group(), 1, 0, 8);
  CHECK(is(observer.run(in.request), Cause::kSilent, 1));
}

// Each rank takes the other for the root of a broadcast.
void mismatch_in_which_nothing_is_sent() {
  Job(default_config(2)).run([](Rank& rank) {
    const Plan plan{.rounds = {{store(0, {rank.next(), Buffer::kInput})}}};
    Words words(1);
    Call call = call_of(Kind::kBroadcast, 1);
    call.root = rank.self == 0 ? 1 : 0;
    Collective request(rank.group(), plan, call);
    request.input.base = request.output.base = bytes(words);
    CHECK(is(rank.run(request), Cause::kMismatch));
  });
}

// After 2^31 calls, a count that a member reported at the start would look like a future one.
void old_counts_of_a_member_do_not_wrap() {
  const Config config = default_config(2);
  Context group(1, {0, 1}, config, true);
  for (int leap = 0; leap < 20; ++leap) {
    group.issued += uint32_t{1} << 29U;
    group.clamp_stale_numbers();
    CHECK(group.absent_from(group.issued) == std::vector{1});
    CHECK(!group.member(1).has_finished(group.issued));
  }
}

void a_refused_call_keeps_its_number() {
  Job(default_config(2)).run([](Rank& rank) {
    if (rank.self == 0) rank.engine.refuse(rank.group());
    const Plan plan = one_shot(rank);
    Allreduce call(rank.group(), plan, 10);
    CHECK(is(rank.run(call.request), Cause::kMismatch));
  });
}

void abandoning_a_collective_revokes_its_group() {
  Job job(default_config(2));
  Incoming bystander(job[1].group(), 0, 0, 8);
  job[1].engine.start(bystander.request);
  {
    const Plan plan = sliced(job[0]);
    Allreduce call(job[0].group(), plan, 100'000);
    job[0].engine.start(call.request);
    CHECK(!job[0].engine.wait(call.request, 10ms));
    CHECK(job[0].engine.awaited(call.request) == std::vector{1});
    job[0].engine.abandon(call.request, Cause::kDeadline);
    CHECK(is(call.request.fault, Cause::kDeadline, 1));
  }
  CHECK(is(job[1].wait(bystander.request), Cause::kDeadline, 1));
  job.run([](Rank& rank) { allreduce(rank, rank.group(1), sliced(rank), 100'000); });
}

void an_abandoned_remote_buffer_is_not_read() {
  Job job(default_config(2));
  Outgoing out(job[0].group(), 1, 0, kMiB);
  job[0].engine.start(out.request);
  job[0].engine.abandon(out.request, Cause::kInterrupted);
  std::ranges::fill(out.data, std::byte{0});
  Incoming in(job[1].group(), 0, 0, kMiB);
  CHECK(is(job[1].run(in.request), Cause::kInterrupted, 0));
}

void an_unmatched_receive_can_be_taken_back() {
  Job(default_config(2)).run([](Rank& rank) {
    Incoming cancelled(rank.group(), kAny, 1, 8);
    Incoming abandoned(rank.group(), kAny, 1, 8);
    rank.engine.start(cancelled.request);
    rank.engine.start(abandoned.request);
    CHECK(rank.engine.cancel(cancelled.request));
    rank.engine.abandon(abandoned.request, Cause::kInterrupted);
    CHECK(is(cancelled.request.fault, Cause::kCancelled));
    CHECK(is(abandoned.request.fault, Cause::kInterrupted));
    send_around_ring(rank, 0, 8, true);  // so that both ranks have withdrawn their receives
    send_around_ring(rank, 1, 8, true);
  });
}

// Closing and shutdown

void closing_finishes_what_was_started() {
  Job(default_config(3)).run([](Rank& rank) {
    const Plan plan = sliced(rank);
    Allreduce call(rank.group(), plan, 50'000);
    rank.engine.start(call.request);
    CHECK(!rank.close());
    CHECK(call.request.done && call.right());
    rank.engine.stop(PeerState::kLeft, "");
  });
}

void what_a_rank_sent_outlives_it() {
  Job job(default_config(2));
  Outgoing out(job[0].group(), 1, 0, 200 * kKiB);
  job[0].engine.start(out.request);
  CHECK(!job[0].close());
  job[0].engine.stop(PeerState::kLeft, "");

  Incoming sent(job[1].group(), 0, 0, 200 * kKiB);
  job[1].run(sent.request);
  CHECK(sent.right(0, 200 * kKiB));
  Incoming never(job[1].group(), 0, 0, 8);
  CHECK(is(job[1].run(never.request), Cause::kLeft, 0));
}

void a_rank_that_is_needed_leaves() {
  Job(default_config(3)).run([](Rank& rank) {
    if (rank.self == 1) return void(rank.close());
    const Plan plan = one_shot(rank);
    Allreduce call(rank.group(), plan, 10);
    CHECK(is(rank.run(call.request), Cause::kLeft, 1));
  });
}

void a_rank_raises() {
  Job(default_config(3)).run([](Rank& rank) {
    if (rank.self == 1) return rank.engine.stop(PeerState::kRaised, "ValueError");
    const Plan plan = sliced(rank);
    Allreduce call(rank.group(), plan, 50'000);
    CHECK(is(rank.run(call.request), Cause::kRaised, 1));
    CHECK(call.request.fault->text == "ValueError");
  });
}

void stopping_ends_every_wait() {
  for (const auto delay : {0ms, 1ms, 30ms}) {
    Job job(default_config(2));
    Rank& rank = job[0];
    in_threads(4, [&](int thread) {
      if (thread == 0) {
        std::this_thread::sleep_for(delay);
        return rank.engine.stop(PeerState::kLeft, "");
      }
      Incoming in(rank.group(), 1, thread, 8);
      CHECK(is(rank.run(in.request), Cause::kClosed));
    });
    Outgoing late(rank.group(), 1, 0, 8);
    CHECK(is(rank.run(late.request), Cause::kClosed));
  }
}

void yields_pause_only_for_a_rank_that_is_starved() {
  const auto pauses = [](Clock::duration running, Clock::duration away) {
    YieldPolicy policy;
    Clock::time_point now{1h};
    for (int turn = 0; turn < 100; ++turn) {
      now += running;
      if (!policy.should_yield(now)) return policy.should_yield(now + 1s);
      policy.record(now, now + away);
      now += away;
    }
    return false;
  };
  CHECK(pauses(5us, 3ms));     // beside a process that computes
  CHECK(!pauses(500us, 3ms));  // among ranks that move large arrays
  CHECK(!pauses(1us, 100us));  // among many ranks that wait
}

}  // namespace

void run_all(std::string_view filter) {
  for (const bool hosts : {false, true}) {
    networked = hosts;
    std::fprintf(stderr, "== %s\n", hosts ? "several hosts" : "one host");
    run(filter, {
                    TEST(allreduces),
                    TEST(the_fast_path_and_the_executor_mix),
                    TEST(allgather),
                    TEST(an_empty_rank_adopts_the_dtype),
                    TEST(results_are_unpacked_before_they_are_done),
                    TEST(groups_share_a_small_budget),
                    TEST(messages_of_every_size),
                    TEST(a_flood_keeps_its_order),
                    TEST(a_message_too_long_stays),
                    TEST(an_empty_message_to_oneself_behind_a_long_one),
                    TEST(matching_agrees_with_a_model),
                    TEST(a_search_looks_at_few_entries),
                    TEST(a_synchronous_send_waits_for_its_receive),
                    TEST(an_empty_synchronous_message_outlives_a_rejection),
                    TEST(a_matched_probe_takes_its_message),
                    TEST(failures_reach_probes_and_waits_for_many),
                    TEST(waiting_for_any_and_all),
                    TEST(two_requests_run_at_once),
                    TEST(deferred_requests_progress_for_a_peer_that_waits),
                    TEST(small_started_calls_need_no_thread),
                    TEST(several_threads_in_each_rank),

                    TEST(the_background_thread_drives),
                    TEST(sleepers_are_woken),
                    TEST(yields_pause_only_for_a_rank_that_is_starved),
                    TEST(mismatch),
                    TEST(mismatch_on_the_fast_path),
                    TEST(a_fenced_rank_finishes_no_exchange),
                    TEST(a_report_by_a_dropped_rank_revokes_nothing),
                    TEST(mismatch_in_which_nothing_is_sent),
                    TEST(old_counts_of_a_member_do_not_wrap),
                    TEST(a_refused_call_keeps_its_number),
                    TEST(abandoning_a_collective_revokes_its_group),
                    TEST(an_abandoned_remote_buffer_is_not_read),
                    TEST(an_unmatched_receive_can_be_taken_back),
                    TEST(closing_finishes_what_was_started),
                    TEST(what_a_rank_sent_outlives_it),
                    TEST(a_rank_that_is_needed_leaves),
                    TEST(a_rank_raises),
                    TEST(stopping_ends_every_wait),
                });
  }
}

}  // namespace ringway::test::engine_suite
