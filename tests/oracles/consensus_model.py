"""A job of real consensus instances on a model of the engine, in virtual time. A seed decides everything.

The model gives each rank the news that an engine and a launcher would, false alarms included, and
the real `evidence` judges it. A group is known by its epoch alone, as in the engine, so two sides
that heal differently give their groups the same name.
"""

import heapq
import itertools
import math
import random
from collections import defaultdict, deque
from typing import NamedTuple

from ringway._engine import PeerState
from ringway.comm.membership import admission, consensus
from ringway.comm.membership.evidence import Evidence
from ringway.comm.membership.messages import (
    Agreed,
    Closed,
    Heal,
    Healed,
    Loss,
    LossKind,
    NoQuorum,
    Report,
    Urgency,
    Welcome,
)
from ringway.control.messages import Died, ProcessId

SILENT, LEFT, DEAD = (Loss(fate, fate.name) for fate in LossKind)
HEAL = math.inf  # in place of a round


class Ruling(NamedTuple):
    """A chair's decision that its side may go on."""

    at: tuple
    side: set
    losses: dict


class Obituary(NamedTuple):
    """The engine's proof of a peer's end, from the peer itself or from one on its host."""

    peer: int
    presence: PeerState


class Consensus(consensus.Consensus):
    def __init__(self, process, epoch, members):
        super().__init__(process.peer, members, process.suspects, process.awaited)
        self.rulings, self.epoch = process.job.rulings, epoch
        self.limit = math.inf  # the first plain vote that a member is known to skip
        self.issued = 0  # plain votes
        self.revoked = self.ended = False

    def _decide(self, own):
        at = (self.epoch, self.round)
        decided = super()._decide(own)
        if decided and not isinstance(self.ending, NoQuorum):
            self.rulings.append(Ruling(at, set(self.remaining), dict(self.losses)))
        return decided


class Process:
    def __init__(self, job, process_id, host):
        self.job, self.process_id, self.peer, self.host = job, process_id, process_id.peer, host
        self.running, self.evicted = True, False
        self.suspects, self.suspected, self.cut = set(), set(), set()
        self.who = process_id.rank, process_id.incarnation
        self.evidence, self.awaited, self.doubted = Evidence(self.who), set(), set()
        self.losses = self.evidence.losses
        self.estranged = set()  # as its agent and its neighbours have been told
        self.instances, self.early, self.welcomes = {}, defaultdict(list), {}
        self.met, self.mourned = set(), set()
        self.group = None  # the consensus of the group that its program uses
        self.round = 0
        self.call = None  # "plain", "agree" or "heal"
        self.closed = False
        self.outcomes = {}  # by epoch and round

    # The program

    def proceed(self, failed=False):
        job, group = self.job, self.group
        last = group.epoch == job.epochs
        done = self.round >= job.rounds
        if (last and (failed or done)) or job.chance(job.quitting):
            self.close()
        elif done or (failed and job.chance(0.8)):
            self.heal()
        elif not last and job.chance(0.5 if group.revoked else 0.03):
            self.heal()  # without voting
        else:
            self.agree()

    def agree(self):
        job, group = self.job, self.group
        self.call = "plain"
        job.tallies[group.epoch, self.round][self.peer] = job.random.getrandbits(16)
        if job.chance(job.impatience):
            job.later(self, self.time_out, group, self.round)
        if group.revoked or self.round >= group.limit:
            self.revoke(group)
            return
        group.issued += 1
        voters = job.plain_votes[group.epoch, group.members, self.round]
        voters.append(self)
        if len(voters) == len(group.members):
            for voter in voters:
                finish = (voter.finish_plain_vote, self.round, group.epoch)
                job.later(voter, *finish, slowly=job.chance(0.3))

    def finish_plain_vote(self, round, epoch):
        if self.call == "plain" and (self.group.epoch, self.round) == (epoch, round):
            agreed = Agreed(sum(map(self.job.tallies[epoch, round].get, self.group.members)))
            self.group.conclude(round, agreed)
            self.leave_call(round, agreed)

    def time_out(self, group, round):
        if self.group is group and self.round == round and self.call in ("plain", "agree"):
            self.revoke(group)
            group.urge(Urgency.HURRY)

    def heal(self):
        self.call = "heal"
        self.say_farewell()
        waiting = [one for one in self.job.waiting[self.host] if one not in self.met]
        self.group.heal(Heal(self.process_id, tuple(waiting)))

    def leave_call(self, round, decision):
        self.call = None
        if isinstance(decision, NoQuorum):
            self.evicted = True
            self.job.later(self, self.crash)
            return
        self.outcomes[self.group.epoch, round] = decision
        self.round += 1
        if isinstance(decision, Healed):
            self.group, self.round = self.instances[self.group.epoch + 1], 0
        self.job.later(self, self.proceed, not isinstance(decision, Agreed | Healed))

    def say_farewell(self):
        for peer in self.group.members:
            self.send(peer, self.group.epoch, self.group.issued)

    def close(self):
        self.say_farewell()
        for epoch, one in self.instances.items():
            for peer, note in one.resign():
                self.send(peer, epoch, note)
        self.instances, self.closed = {}, True
        if self.job.chance(0.7):
            self.job.later(self, self.end, PeerState.LEFT)

    # The membership thread

    def open(self, epoch, process_ids):
        self.met.update(process_ids)
        one = self.instances[epoch] = Consensus(
            self, epoch, [process_id.peer for process_id in process_ids]
        )
        self.instances.pop(epoch - 2, None)
        for peer, loss in self.losses.items():
            one.lose(peer, loss)
        one.revoked = any(self.losses.get(peer, LEFT) != LEFT for peer in one.members)
        if any(self.losses.get(peer) == LEFT for peer in one.members):
            one.limit = 0
        return one

    def read(self, sender, epoch, note):
        one = self.instances.get(epoch)
        if isinstance(note, Welcome):
            self.welcomes[sender] = (epoch, note.healed)
        elif one is None:
            if not self.closed and (self.group is None or epoch > self.group.epoch):
                self.early[epoch].append((sender, note))
            elif isinstance(note, Report):
                self.send(sender, epoch, Closed())
        elif note == "revoke":
            if sender in one.members:
                self.revoke(one)
        elif isinstance(note, int):  # a farewell, after so many plain votes
            if sender in one.members:
                self.limit(one, note)
        else:
            one.receive(sender, note)

    def hear_engine(self, peer, presence, certain):
        fate = "LEFT" if presence is PeerState.LEFT else "DEAD" if certain else "SILENT"
        self.evidence.note_departure(peer, presence, certain, fate)
        if self.losses[peer].fate is LossKind.SILENT:
            self.estranged.add(self.job.processes[peer].who)
            self.await_proof(peer)
        self.lose(peer, self.losses[peer])

    def hear_launcher(self, peer, death):
        self.evidence.note_death(peer, death)
        if peer in self.losses:
            self.lose(peer, self.losses[peer])
        else:
            self.job.later(self, self.give_up_on, peer, slowly=True)

    def await_proof(self, peer):
        if peer not in self.doubted:
            self.doubted.add(peer)
            self.awaited.add(peer)
            self.job.at(self.job.now + self.job.patience, self, self.awaited.remove, peer)

    def lose(self, peer, loss):
        for one in self.instances.values():
            one.lose(peer, loss)
            if peer in one.members and (loss != LEFT or one.limit == math.inf):
                self.revoke(one)

    def enter(self, epoch, healed):
        one = self.open(epoch, healed.process_ids)
        for peer in healed.joined:
            self.send(peer, epoch, Welcome(healed))
        for at in list(self.early):
            for sender, note in self.early.pop(at):
                self.read(sender, at, note)
        return one

    def try_to_join(self):
        found = admission.admission(self.welcomes, self.early, self.losses)
        if isinstance(found, NoQuorum):
            for peer in found.silent:
                self.await_proof(peer)
            if not consensus.is_premature(found, self.awaited):
                self.evicted = True
                self.crash()
        elif found:
            epoch, healed = found
            self.outcomes[epoch - 1, HEAL] = healed
            self.job.waiting[self.host].remove(self.process_id)  # it tells its launcher
            self.group = Consensus(self, epoch, ())  # so that notes for older groups are refused
            self.group = self.enter(epoch, healed)
            self.job.later(self, self.proceed)

    def turn(self):
        if self.group is None:
            self.try_to_join()
        for one in list(self.instances.values()):
            self.step(one)
        if self.call == "heal" and self.group.ending:
            self.leave_call(HEAL, self.group.ending)
        elif self.call == "agree" and (decision := self.group.take(self.round)):
            self.leave_call(self.round, decision)

    def step(self, one):
        for peer, note in one.step():
            self.send(peer, one.epoch, note)
        for peer in one.suspects - self.suspected:
            self.suspected.add(peer)
            self.job.later(self, self.give_up_on, peer)
        if isinstance(one.ending, Healed) and not one.ended:
            one.ended = True
            self.step(self.enter(one.epoch + 1, one.ending))

    # The engine

    def limit(self, one, votes):
        one.limit = min(one.limit, votes)
        if one.issued > one.limit:
            self.revoke(one)

    def revoke(self, one):
        if not one.revoked:
            one.revoked = True
            for peer in one.members:
                self.send(peer, one.epoch, "revoke")
        if one is self.group and self.call == "plain":
            self.call = "agree"
            one.vote(self.round, self.job.tallies[one.epoch, self.round][self.peer])

    def send(self, peer, epoch, note):
        if peer != self.peer and peer not in self.cut:
            self.job.post(self.peer, peer, (epoch, note))

    def hear(self, sender, item):
        if sender in self.cut:
            return
        if isinstance(item, Obituary):
            self.mourn(item)
            return
        if item is PeerState.CONNECTION_REFUSED:
            self.give_up_on(sender, item)
            return
        epoch, note = item
        if isinstance(note, Report) and note.urge is Urgency.HURRY:
            self.read(sender, epoch, "revoke")
        self.read(sender, epoch, note)

    def mourn(self, obituary):
        dead = self.job.processes[obituary.peer]
        if obituary in self.mourned:
            return
        self.mourned.add(obituary)
        self.cut.add(dead.peer)
        self.hear_engine(*obituary, True)
        if obituary.presence is PeerState.CRASHED and dead.host == self.host:
            for other in self.job.processes:
                hears = other.peer not in self.cut and other.who not in dead.estranged
                if hears and other.host != self.host:
                    self.job.post(self.peer, other.peer, obituary)

    def give_up_on(self, peer, presence=PeerState.FENCED):
        other = self.job.processes[peer]
        if peer in self.cut:
            return
        if other.host == self.host:  # it is fenced
            other.evicted |= other.running
            other.crash()
            return
        self.cut.add(peer)
        self.job.lose_some(self.peer, peer)
        self.job.later(self, self.hear_engine, peer, presence, False)
        self.job.later(other, other.give_up_on, self.peer, slowly=True)

    def crash(self, unseen=0):
        if self.running:
            for other in self.job.processes:
                self.job.lose_some(self.peer, other.peer)  # so it may die between two sends
            self.end(PeerState.CRASHED, unseen)
            self.job.replace(self)

    def end(self, presence, unseen=0):
        """From another host a crash shows as a refusal, or in a share `unseen` as silence."""
        job, self.running = self.job, False
        for other in job.processes:
            near = other.host == self.host
            if not near and (other.peer in self.cut or job.chance(unseen)):
                job.later(other, other.give_up_on, self.peer, slowly=True)
            elif not near and presence is PeerState.CRASHED:
                job.post(self.peer, other.peer, PeerState.CONNECTION_REFUSED)
            elif other is not self:
                job.post(self.peer, other.peer, Obituary(self.peer, presence))
        if job.agents:
            job.announce(self, Died(*self.who, "DEAD", True, tuple(self.estranged)))


class Job:
    def __init__(self, seed, hosts, spares=0, quitting=0, agents=True, patience=1e6):
        """`hosts` has the host of each rank. Each spare can replace a rank on its own host.

        `agents` tell all ranks of each death, across any split. `patience` is the wait for that.
        """
        self.agents, self.patience, self.deaths = agents, patience, []
        self.random = random.Random(seed)
        self.epochs, self.rounds = self.random.randint(1, 3), self.random.randint(1, 2)
        self.quitting, self.impatience = quitting, self.random.choice([0, 0, 0.2])
        self.spread = self.random.choice([0.3, 1, 2])
        self.now, self.events, self.order = 0, [], itertools.count()
        self.channels, self.blocked = defaultdict(deque), set()
        self.slow = defaultdict(lambda: self.chance(0.2))  # by link
        self.tallies, self.plain_votes = defaultdict(dict), defaultdict(list)
        self.rulings, self.waiting = [], defaultdict(list)
        process_ids = [ProcessId(rank, 0, rank) for rank in range(len(hosts))]
        self.processes = [
            Process(self, process_id, hosts[process_id.rank]) for process_id in process_ids
        ]
        self.spares = spares
        for process in self.processes:
            process.group = process.open(0, process_ids)
            self.later(process, process.proceed)

    def chance(self, probability):
        return probability > 0 and self.random.random() < probability

    def at(self, time, process, action, *arguments):
        heapq.heappush(self.events, (time, next(self.order), process, action, arguments))

    def later(self, process, action, *arguments, slowly=False):
        delay = math.exp(self.spread * (4 * self.random.random() - 2)) * (10 if slowly else 1)
        self.at(self.now + delay, process, action, *arguments)

    def post(self, sender, receiver, item):
        if self.processes[receiver].running:
            self.channels[sender, receiver].append(item)
            link = (sender, receiver)
            self.later(self.processes[receiver], self.deliver, *link, slowly=self.slow[link])

    def deliver(self, sender, receiver):
        channel = self.channels[sender, receiver]
        if channel and (sender, receiver) not in self.blocked:
            self.processes[receiver].hear(sender, channel.popleft())

    def lose_some(self, sender, receiver):
        channel = self.channels[sender, receiver]
        for _ in range(self.random.randint(0, len(channel))):
            channel.pop()

    def replace(self, dead):
        if not self.spares:
            return
        self.spares -= 1
        peer = len(self.processes)
        new = Process(self, ProcessId(dead.process_id.rank, peer, peer), dead.host)
        for other in self.processes:
            if not other.running:
                how = PeerState.CRASHED if other.host == new.host else PeerState.UNREACHABLE
                self.later(new, new.hear_engine, other.peer, how, other.host == new.host)
        for other, death in self.deaths:
            if other.host != new.host:
                self.later(new, new.hear_launcher, other.peer, death)
        self.processes.append(new)
        self.waiting[new.host].append(new.process_id)

    def announce(self, dead, death):
        self.deaths.append((dead, death))
        for other in self.processes:
            if other.host != dead.host:
                self.later(other, other.hear_launcher, dead.peer, death, slowly=self.chance(0.3))

    def give_up_host(self, host):
        """As Slurm or Ray may, while its ranks are still running."""
        for process in self.processes:
            if process.host == host:
                self.announce(process, Died(*process.who, "DEAD"))

    def block(self, senders, receivers, duration, resets=False):
        """Hold what these hosts send to those, for a time or for ever.

        With `resets`, a firewall also refuses the senders' connections, as a dead rank's host does.
        """
        for one, other in itertools.product(self.processes, repeat=2):
            if one.host in senders and other.host in receivers:
                link = (one.peer, other.peer)
                self.blocked.add(link)
                self.later(other, self.notice_silence, *link, slowly=True)
                if resets:
                    self.later(one, one.give_up_on, other.peer, PeerState.CONNECTION_REFUSED)
                if duration < math.inf:
                    self.at(self.now + duration, other, self.mend, *link)

    def notice_silence(self, sender, receiver):
        if (sender, receiver) in self.blocked:
            self.processes[receiver].give_up_on(sender)

    def mend(self, *link):
        self.blocked.discard(link)
        for _ in self.channels[link]:
            self.later(self.processes[link[1]], self.deliver, *link)

    def run(self):
        """Until nothing happens any more, although those who wait keep asking who is there."""
        for _ in range(4):
            while self.events:
                self.now, number, process, action, arguments = heapq.heappop(self.events)
                assert number < 100_000, "it never ends"
                if process is None or process.running:
                    action(*arguments)
                    if process and process.running:
                        process.turn()
            for process in self.stuck():
                self.later(process, process.group.urge, Urgency.ANSWER)

    def stuck(self):
        return [process for process in self.processes if process.running and process.call]
