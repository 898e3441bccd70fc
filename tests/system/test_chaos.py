"""Ranks under `ringway run --survive` are killed and frozen at random moments, round after round.

`pytest -s tests/system/test_chaos.py --chaos-rounds 250 --chaos-seed 1` runs it for longer. One
rank of each job, the witness, is spared: it shows the test who is in the group, and must not leak.
"""

import json
import random
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from tests.support.launcher import TIMEOUT, Lab, wait_until

RANKS = 4
HEARTBEAT_TIMEOUT = 1.0
ROUNDS_PER_JOB = 50
MOST_GROWTH = 4 << 20  # bytes of the witness's private memory, from the first round of a job on

JOB = """
import json, random, zlib
import numpy as np
import ringway

pid = os.getpid()
board = np.memmap("board", np.int64)

def note(event, **facts):
    with open("notes", "a") as notes:
        notes.write(json.dumps({"event": event, "pid": pid, **facts}) + "\\n")

def heal(world):
    trap = f"trap-{pid}-{'welcome' if world.replacements_waiting else 'heal'}"
    if os.path.exists(trap):
        with open(trap) as fuse:
            signal.setitimer(signal.ITIMER_REAL, float(fuse.read()))  # as deadly as SIGKILL
    return world.heal()

def catch_up(world, history):
    pids, histories = zip(*world.allgather_object((pid, history)))
    (history,) = set(histories) - {None} or {(0, 0)}  # survivors have applied the same steps
    return pids, history

def checked_sum(world, pids, step):
    pattern = np.arange(int(2 ** random.Random(step).uniform(0, 18))) + step + 1
    total = world.allreduce(pattern * pid)
    assert np.array_equal(total, pattern * sum(pids)), f"a wrong sum in step {step}"
    return total

def work():
    world, pids, history, go_on = ringway.init(), None, None, True
    while go_on:
        if world.replacements_waiting:
            world, pids = heal(world), None
        try:
            if pids is None:
                pids, history = catch_up(world, history)
            step, digest = history
            total = checked_sum(world, pids, step)
            go_on = world.agree(not os.path.exists("stop"))
        except ringway.RankFailedError:
            world, pids = heal(world), None
        else:
            history = step + 1, zlib.crc32(total[-8:], digest)
            if rank == int(os.environ["WITNESS"]):
                places = dict(zip(world.members, pids))
                board[:] = [step, *(places.get(place, 0) for place in range(len(board) - 1))]
            if world.size < len(board) - 1 and step % 4 == 0:
                time.sleep(0.01)  # leave the cores to the replacements
    note("done", history=history)

try:
    work()
except ringway.EvictedError as error:
    note("evicted", why=str(error))
    sys.exit(1)
"""


class Chaos:
    """One job, and the harm that is done to it."""

    def __init__(self, lab, transport, rounds, dice, tally):
        self.lab, self.dice, self.tally = lab, dice, tally
        self.board = np.memmap(lab.folder / "board", np.int64, "w+", shape=1 + RANKS)
        self.spared = dice.randrange(1, RANKS)
        self.frozen = set()  # in this round
        self.evicted = set()
        env = {"WITNESS": str(self.spared), "RINGWAY_HEARTBEAT_TIMEOUT": str(HEARTBEAT_TIMEOUT)}
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed arrays would look like a leak
        env["RINGWAY_BUFFER_MEMORY"] = "8M"  # and so would the spare buffers that this allows
        env |= {"RINGWAY_TRANSPORT": "tcp"} if transport == "tcp" else {}
        flags = "--survive", "--restarts", str(rounds * (RANKS - 1))
        with (lab.folder / "output").open("w") as output:
            self.launcher = lab.start(RANKS, JOB, *flags, env=env, stdout=output, stderr=output)
        self.ranks = self.settle([])
        self.witness = self.ranks[self.spared]

    def output(self):
        return (self.lab.folder / "output").read_text()

    def pids(self):
        return set(self.board[1:].tolist()) - {0}

    def wait(self, condition):
        def holds():
            assert self.launcher.poll() is None, self.output()
            assert "Traceback" not in self.output(), self.output()
            return condition()

        wait_until(holds)

    def settle(self, gone):
        """The ranks, once the group is whole again without those, and has taken some steps."""
        while True:
            self.wait(lambda: len(self.pids() - {rank.pid for rank in gone}) == RANKS)
            step, *pids = self.board.tolist()
            self.wait(lambda: self.board[0] > step + 20)  # noqa: B023
            if all(pids) and self.board[1:].tolist() == pids:
                return [psutil.Process(pid) for pid in pids]

    def play(self, harm):
        others = [rank for rank in self.ranks if rank != self.witness]
        self.dice.shuffle(others)
        time.sleep(self.dice.uniform(0, 0.02))
        self.tally[harm.__name__] += 1
        self.frozen.clear()
        gone, in_danger = harm(self, others)
        before, self.ranks = set(self.ranks), self.settle(gone)
        lost = before - set(self.ranks)
        assert lost <= {*gone, *in_danger}, f"an unharmed rank was dropped\n{self.output()}"
        self.evicted |= {rank.pid for rank in lost} & self.frozen
        self.tally["ranks replaced"] += len(lost)
        self.wait(lambda: not any(rank.is_running() for rank in lost))  # not even as a zombie

    # Each kind of harm returns the ranks that must be dropped, and those that may be.

    def kill_at_once(self, others):
        victims = others[: self.dice.randint(1, len(others))]
        for victim in victims:
            victim.kill()
        return victims, []

    def kill_in_succession(self, others):
        victims = others[: self.dice.randint(2, len(others))]
        for victim in victims:
            victim.kill()
            time.sleep(self.moment())
        return victims, []

    def kill_in_heal(self, others):
        """The second dies in the heal that drops the first, or in the one that replaces it."""
        first, second, _ = others
        trap = f"trap-{second.pid}-{self.dice.choice(['heal', 'welcome'])}"
        (self.lab.folder / trap).write_text(str(self.moment()))
        first.kill()
        return [first, second], []

    def freeze(self, others):
        count = self.dice.randint(1, 2)
        sleepers, killed = others[:count], others[count : count + self.dice.randint(0, 1)]
        for sleeper in sleepers:
            self.stop(sleeper)
        for victim in killed:
            victim.kill()
        self.wait(lambda: not self.pids() & {sleeper.pid for sleeper in sleepers})
        for sleeper in sleepers:
            sleeper.resume()
        return sleepers + killed, []

    def doze(self, others):
        """It wakes at about the time that the others give up on it."""
        self.stop(others[0])
        time.sleep(HEARTBEAT_TIMEOUT * self.dice.uniform(0.8, 1.3))
        others[0].resume()
        return [], others[:1]

    def moment(self):
        return 10 ** self.dice.uniform(-4.5, -2)

    def stop(self, rank):
        self.frozen.add(rank.pid)
        rank.suspend()

    def holdings(self):
        """What the witness and the agent above it hold."""
        return [(one.num_fds(), one.num_threads()) for one in (self.witness, self.witness.parent())]

    def private_memory(self):
        """The least of several looks, since a step's own arrays come and go."""
        looks = []
        for _ in range(20):
            memory = self.witness.memory_info()
            looks.append(memory.rss - memory.shared)
            time.sleep(0.005)
        return min(looks)

    def finish(self):
        (self.lab.folder / "stop").touch()
        assert self.launcher.wait(TIMEOUT) == 0, self.output()
        assert "Traceback" not in self.output(), self.output()
        assert self.lab.processes() == []
        notes = list(map(json.loads, (self.lab.folder / "notes").read_text().splitlines()))
        done = {note["pid"]: tuple(note["history"]) for note in notes if note["event"] == "done"}
        assert done.keys() == {rank.pid for rank in self.ranks}
        ((steps, _),) = set(done.values())
        evicted = {note["pid"] for note in notes if note["event"] == "evicted"}
        assert evicted == self.evicted, notes
        self.tally.update({"steps": steps, "woke to EvictedError": len(evicted)})


HARMS = [Chaos.kill_in_succession, Chaos.freeze, Chaos.kill_in_heal, Chaos.kill_at_once]
LATER_HARMS = {  # with their weights: a freeze takes long
    Chaos.kill_at_once: 3,
    Chaos.kill_in_succession: 3,
    Chaos.kill_in_heal: 4,
    Chaos.freeze: 1,
    Chaos.doze: 1,
}


def run_job(lab, transport, rounds, dice, tally):
    chaos = Chaos(lab, transport, rounds, dice, tally)
    later = dice.choices(list(LATER_HARMS), list(LATER_HARMS.values()), k=rounds)
    first, *harms = [*HARMS, *later][:rounds]
    chaos.play(first)
    holdings, memory = chaos.holdings(), chaos.private_memory()
    for harm in harms:
        chaos.play(harm)
    growth = chaos.private_memory() - memory
    print(f"{transport}: descriptors and threads {holdings}, then {chaos.holdings()}; {growth=}")
    chaos.wait(lambda: np.all(np.array(chaos.holdings()) <= holdings))
    chaos.finish()
    assert growth < MOST_GROWTH


@pytest.mark.timeout(0)  # every wait has a limit of its own
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_survivors_apply_the_same_steps_whatever_happens(transport, tmp_path, pytestconfig):
    rounds = pytestconfig.getoption("--chaos-rounds")
    dice = random.Random(f"{transport} {pytestconfig.getoption('--chaos-seed')}")
    tally = Counter()
    for done in range(0, rounds, ROUNDS_PER_JOB):
        (folder := tmp_path / str(done)).mkdir()
        with Lab(folder) as lab:
            run_job(lab, transport, min(ROUNDS_PER_JOB, rounds - done), dice, tally)
        print(f"{transport}: {dict(tally)}")
