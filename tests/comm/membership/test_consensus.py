"""The membership protocol under random schedules. As a program, it takes the number to run."""

import itertools
import math
import random
import re
import sys

import pytest

from ringway._engine import PeerState
from ringway.comm.membership import consensus, evidence
from ringway.comm.membership.consensus import Consensus, has_quorum
from ringway.comm.membership.messages import Agreed, Closed, Healed, LossKind, Report
from tests.oracles.consensus_model import DEAD, LEFT, SILENT, Job

pytestmark = pytest.mark.slow


def check(job):
    """Run the job, and check that no rank hangs, at most one side goes on, and survivors agree."""
    job.run()
    assert not job.stuck(), "a rank waits for ever"

    for one, other in itertools.combinations(job.decisions, 2):
        rivals = one.side & other.losses.keys() and other.side & one.losses.keys()
        assert not rivals, "two sides go on"

    def survives(process, at):
        """Whether no decision up to `at` has dropped the process. A normal exit is no drop."""
        losses = (
            decision.losses.get(process.peer) for decision in job.decisions if decision.at <= at
        )
        return all(loss is None or loss.kind is LossKind.LEFT for loss in losses)

    first = {}
    for process in job.processes:
        members = {one.peer for one in job.processes if not one.process_id.incarnation}
        for at, outcome in process.outcomes.items():
            if survives(process, at):
                assert first.setdefault(at, outcome) == outcome, "survivors disagree"
            if isinstance(outcome, Agreed):
                votes = job.tallies[at]
                assert members <= votes.keys(), "agree returns without a vote"
                assert outcome.tally == sum(votes[peer] for peer in members), "a wrong tally"
            elif isinstance(outcome, Healed):
                members = set(outcome.peers)
                assert outcome.peers[len(members) - len(outcome.joined) :] == outcome.joined
                assert process.peer in members
                assert len({process_id.rank for process_id in outcome.process_ids}) == len(members)


def evicted(job):
    return {process.peer for process in job.processes if process.evicted}


def layout(rng, least=1):
    count = rng.randint(least, 4)
    hosts = [*range(count), *rng.choices(range(count), k=rng.randint(0, 7 - count))]
    return rng.sample(hosts, len(hosts))


def moment(job):
    return job.random.uniform(0, 15 * math.exp(job.spread))


def crash_someone(job, unseen):
    job.random.choice(job.processes).crash(unseen)


def crashes(seed):
    """Deaths that agents confirm get no other rank evicted, down to the last survivor."""
    rng = random.Random(seed)
    job = Job(seed, layout(rng), spares=rng.randint(0, 3), quitting=rng.choice([0, 0.1]))
    for _ in range(rng.randint(0, len(job.processes))):
        job.at(moment(job), None, crash_someone, job, 0)
    check(job)
    assert not evicted(job), "evicted without cause"


def local_peers(seed):
    """Without agents, a death evicts no other rank if a rank is left on the dead one's host."""
    rng = random.Random(seed)
    hosts = layout(rng)
    job = Job(seed, hosts, agents=False)
    job.epochs = 1
    for rank, host in enumerate(hosts):
        if host in hosts[rank + 1 :] and rng.random() < 0.8:
            job.at(0, None, job.processes[rank].crash)
    check(job)
    assert not evicted(job), "evicted without cause"


def leavers(seed):
    """Ranks leave as soon as they have agreed, and another dies after it has learned of that."""
    job = Job(seed, [0, 0, 0], quitting=0.3)
    victim, leaver, _ = job.random.sample(job.processes, 3)
    job.slow.update({(leaver.peer, peer): peer != victim.peer for peer in range(3)})
    job.slow.update({(victim.peer, peer): False for peer in range(3)})
    lose = victim.mark_lost

    def lose_and_die(peer, loss):
        lose(peer, loss)
        job.at(job.now + moment(job) / 3, victim, victim.crash)

    victim.mark_lost = lose_and_die
    check(job)


def partitioned_job(seed, resets=(False, False)):
    """Return a job that splits in two, the time of the split, and the side with a quorum."""
    rng = random.Random(seed)
    hosts = layout(rng, least=2)
    some = set(rng.sample(sorted(set(hosts)), rng.randint(1, max(hosts))))
    sides = some, set(hosts) - some
    job = Job(seed, hosts)
    when = moment(job)
    job.at(when, None, job.block, *sides, math.inf, resets[0])
    job.at(when, None, job.block, *reversed(sides), math.inf, resets[1])
    winner = max(sides, key=lambda side: (sum(host in side for host in hosts), hosts[0] in side))
    return job, when, [process for process in job.processes if process.host in winner]


def split(seed, resets=(False, False)):
    """The majority goes on, and of equal sides the one with rank 0."""
    job, _, winners = partitioned_job(seed, resets)
    check(job)
    assert not any(process.evicted for process in winners), "evicted without cause"


def firewall(seed):
    """A split is decided in the same way if connections are refused, on one side or both."""
    split(seed, resets=(True, seed % 2 == 0))


def given_up(seed):
    """The launcher is on the losing side, and is told that the other side's nodes are gone."""
    job, when, winners = partitioned_job(seed)
    for host in {process.host for process in winners}:
        job.at(when + moment(job), None, job.give_up_host, host)
    check(job)


def last_votes(seed):
    """Ranks die soon after they have made a majority, and their agents reach the other side."""
    job, when, winners = partitioned_job(seed, resets=(seed % 2 == 0,) * 2)
    for process in winners:
        job.at(when + 3 * moment(job), None, process.crash)
    check(job)


def triangle(seed):
    """Two of three ranks lose each other. The third believes one of them, and goes on with it."""
    job = Job(seed, [0, 1, 2])
    one, other = job.random.sample(range(3), 2)
    job.at(moment(job), None, job.block, {one}, {other}, math.inf)
    check(job)
    assert evicted(job) in (set(), {one}, {other}), "evicted without cause"


def random_faults(seed):
    """Deaths, fencing, false alarms, and links that fail in one direction or for a while."""
    rng = random.Random(seed)
    hosts = layout(rng, least=2)
    job = Job(
        seed,
        hosts,
        spares=rng.randint(0, 3),
        quitting=rng.choice([0, 0, 0.1]),
        agents=rng.random() < 0.7,
        proof_timeout=rng.choice([0, 10, 1e6]),
    )

    def suspect():
        one, other = rng.sample(job.processes, 2)
        job.later(one, one.give_up_on, other.peer)

    for _ in range(rng.randint(1, 5)):
        when, kind = moment(job), rng.random()
        if kind < 0.4:
            job.at(when, None, crash_someone, job, rng.choice([0, 0, 0.5, 1]))
        elif kind < 0.55:
            job.at(when, None, suspect)
        elif kind < 0.6:
            job.at(when, None, job.give_up_host, rng.choice(hosts))
        else:
            order, split_at = (
                rng.sample(sorted(set(hosts)), max(hosts) + 1),
                rng.randint(1, max(hosts)),
            )
            sides = order[:split_at], order[split_at : rng.randint(split_at + 1, len(order))]
            duration = rng.choice([math.inf, moment(job)])
            job.at(when, None, job.block, *sides, duration, rng.random() < 0.4)
            if rng.random() < 0.7:
                job.at(when, None, job.block, *reversed(sides), duration, rng.random() < 0.4)
    check(job)


def replacements(seed):
    """A leader is cut off as it admits replacements, and the other side may end soon after."""
    rng = random.Random(seed)
    hosts = rng.choice([[0, 0, 1, 1], [0, 0, 0, 1, 2], [0, 0, 0, 1, 1, 1]])
    job = Job(seed, hosts, spares=2)
    for process in job.processes[1 : hosts.count(0)]:
        process.crash()
    leader, others = job.processes[0], job.processes[hosts.count(0) : len(hosts)]
    enter = leader.enter

    def enter_and_be_cut_off(epoch, healed):
        for other in others:
            job.channels[leader.peer, other.peer].clear()
            job.blocked.add((leader.peer, other.peer))
            job.later(other, other.give_up_on, leader.peer)
            if rng.random() < 0.5:
                job.at(job.now + moment(job), other, other.crash)
        return enter(epoch, healed)

    leader.enter = enter_and_be_cut_off
    check(job)


SCHEDULES = {
    crashes: 600,
    local_peers: 200,
    leavers: 400,
    split: 300,
    firewall: 200,
    given_up: 200,
    last_votes: 300,
    triangle: 400,
    random_faults: 1200,
    replacements: 300,
}


def explore(scenario, seeds):
    for seed in seeds:
        try:
            scenario(seed)
        except AssertionError as error:
            error.add_note(f"in {scenario.__name__}({seed})")
            raise


@pytest.mark.parametrize("scenario", SCHEDULES, ids=lambda scenario: scenario.__name__)
def test_the_protocol_keeps_its_promises(scenario):
    explore(scenario, range(SCHEDULES[scenario]))


# The explorer must catch a protocol that lacks any one of its precautions.


def decide_on_unequal_losses(self, own, decide=Consensus._decide):
    for peer, report in self._current_reports().items():
        self._reports[peer] = Report(report.round, report.ballot, dict(self.losses))
    return decide(self, own)


def close_without_decision(self):
    return [(peer, Closed()) for peer in self._others()]


def adopt_later_losses(self, adopt=Consensus._adopt_losses):
    for report in list(self._reports.values()):
        for peer, loss in report.losses.items():
            if loss.kind is LossKind.LEFT:
                self.mark_lost(peer, loss)
    adopt(self)


def believe_suspects(self, adopt=Consensus._adopt_losses):
    adopt(self)
    for report in self._current_reports().values():
        self.suspects |= dict.fromkeys(report.losses.keys() - self.losses.keys())


def join_on_one_welcome(welcomes, early, losses):
    return next(iter(welcomes.values()), None)


def join_on_own_evidence(welcomes, early, losses, decide=consensus.decide_admission):
    for identity, healed in welcomes.values():
        old = set(healed.peers) - set(healed.joined)
        if all(welcomes.get(p) == (identity, healed) or losses.get(p) in (DEAD, LEFT) for p in old):
            return identity, healed
    return decide(welcomes, early, losses)


def let_both_halves_win(members, losses):
    return has_quorum(members, losses) or 2 * len(losses) == len(members)


def count_the_dead(members, losses):
    return has_quorum(members, dict.fromkeys(losses, SILENT))


def take_refusals_for_crashes(state, certain, loss_kind=evidence.loss_kind):
    return loss_kind(state, certain or state is PeerState.CONNECTION_REFUSED)


def believe_the_cluster_backend(death, me):
    return me not in death.lost_contact


def ignore_lost_contact(death, me):
    return death.witnessed


MUTANTS = {
    "refusals prove": (evidence, "loss_kind", take_refusals_for_crashes, firewall, "two sides"),
    "backends prove": (evidence, "is_proof", believe_the_cluster_backend, given_up, "two sides"),
    "last votes": (evidence, "is_proof", ignore_lost_contact, last_votes, "two sides"),
    "no wait for proof": (consensus, "is_premature", lambda *_: False, crashes, "without cause"),
    "no quorum": (consensus, "has_quorum", lambda *_: True, split, "two sides"),
    "no tie-break": (consensus, "has_quorum", let_both_halves_win, split, "two sides"),
    "the dead count": (consensus, "has_quorum", count_the_dead, crashes, "without cause"),
    "unequal losses": (
        Consensus,
        "_decide",
        decide_on_unequal_losses,
        random_faults,
        "disagree|two sides",
    ),
    "no decision on close": (Consensus, "close", close_without_decision, crashes, "disagree"),
    "later losses": (Consensus, "_adopt_losses", adopt_later_losses, leavers, "disagree"),
    "no answer to old reports": (
        Consensus,
        "_answer_old_reports",
        lambda _: None,
        crashes,
        "for ever",
    ),
    "suspects are believed": (Consensus, "_adopt_losses", believe_suspects, triangle, "cause"),
    "one welcome": (
        consensus,
        "decide_admission",
        join_on_one_welcome,
        replacements,
        "disagree|two sides",
    ),
    "own evidence": (
        consensus,
        "decide_admission",
        join_on_own_evidence,
        replacements,
        "disagree|two sides",
    ),
}


def violation(scenario, seed):
    try:
        scenario(seed)
    except AssertionError as error:
        return str(error).splitlines()[0]
    return ""


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_explorer_catches_a_mutant(mutant, monkeypatch):
    *change, scenario, expected = MUTANTS[mutant]
    monkeypatch.setattr(*change)
    assert any(re.search(expected, violation(scenario, seed)) for seed in range(3000))


if __name__ == "__main__":
    for scenario, weight in SCHEDULES.items():
        count = math.ceil(int(sys.argv[1]) * weight / sum(SCHEDULES.values()))
        explore(scenario, range(count))
        print(f"{scenario.__name__}: {count} schedules", flush=True)
