"""examples/resilient.py ends with the weights of an undisturbed run, whoever dies and when."""

import re
import sys

import numpy as np
import pytest

from tests import ROOT
from tests.support.digits import quick_loader
from tests.support.launcher import Lab

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
OPTIONS = "--steps", "300", "--pause", "0", "--save", "weights.npy"

# The example, in which a rank dies before an agree or a hand-over if `doomed` says so. Survivors
# mark time, so as not to finish before the replacement is there.
WATCHED = f"""
import ringway
sys.path.insert(0, {str(EXAMPLES)!r})
import resilient

life = int(os.environ.get("RINGWAY_RESTART_COUNT", 0))
agree, broadcast, votes = ringway.Group.agree, ringway.Group.broadcast, 0

def mishap(world, moment):
    if not life and doomed(world, moment):
        os.kill(os.getpid(), signal.SIGKILL)

def short_handed(world):
    return not life and world.size < int(os.environ["WORLD_SIZE"])

def watched_agree(world, flag):
    global votes
    votes += 1
    mishap(world, "agree")
    while agree(world, flag) and short_handed(world) and not world.replacements_waiting:
        time.sleep(0.01)

def watched_broadcast(world, x, root):
    mishap(world, "hand-over")
    return broadcast(world, x, root)

ringway.Group.agree, ringway.Group.broadcast = watched_agree, watched_broadcast
resilient.main()
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("alone"), timeout=90) as lab:
        done = lab.call([sys.executable, EXAMPLES / "resilient.py", *OPTIONS])
    assert done.returncode == 0, done.stderr
    assert re.search(r"^pid \d+$", done.stdout, re.M)
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 93
    return np.load(lab.folder / "weights.npy")


@pytest.fixture
def train(tmp_path, undisturbed):
    def run(ranks, doomed):
        """The step at which each group began, with its members, and how many ranks finished."""
        with Lab(tmp_path, timeout=90) as lab:
            script = lab.script(f"doomed = lambda world, moment: {doomed}{WATCHED}")
            flags = "-n", str(ranks), "--survive", "--restarts", "1"
            done = lab.ringway("run", *flags, script, *OPTIONS, env=quick_loader(tmp_path))
        assert done.returncode == 0, done.stderr
        checksums = re.findall(r"step  300 .* checksum (\w+)", done.stdout)
        assert len(set(checksums)) == 1
        np.testing.assert_allclose(
            np.load(tmp_path / "weights.npy"), undisturbed, rtol=0, atol=1e-9
        )
        groups = re.findall(r"step +(\d+)  with ranks (.*)", done.stdout)
        return [(int(step), members) for step, members in groups], len(checksums)

    return run


def test_the_replacement_of_rank_0_comes_last_and_gets_the_weights(train):
    groups, finishers = train(3, "(rank, votes) == (0, 50)")
    assert sorted(groups) == [(0, "(0, 1, 2)"), (49, "(1, 2)"), (50, "(1, 2, 0)")]
    assert finishers == 3


def test_training_starts_again_if_the_last_old_member_dies_in_the_hand_over(train):
    doomed = "(rank, votes) == (0, 50) or (moment == 'hand-over' and world.joined)"
    groups, finishers = train(2, doomed)
    assert sorted(groups) == [(0, "(0, 1)"), (0, "(0,)"), (49, "(1,)")]
    assert finishers == 1
