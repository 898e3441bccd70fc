"""Runs the manual's blocks for Slurm or Ray. A test module gives `cluster` and `engine`."""

import time

from tests.support.manual import PAGES, TIMEOUT, Reader

# Stand-ins for the user's programs.
PROGRAMS = {
    "train.py": "import ringway; assert ringway.init().allreduce(1) == 4",
    "ddp.py": """\
import os, socket
assert os.environ["RANK"] in "01" and os.environ["WORLD_SIZE"] == "2"
socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
""",
    "trial": "#!/bin/sh\n",
}


def _sbatch(reader, block, cluster):
    reader.save("batch.sh", block.code)
    sbatch = [*cluster.enter, "sbatch", "--parsable", "--output=out", "batch.sh"]
    done = reader.call(sbatch, env=cluster.env | {"SHELLOPTS": "errexit:pipefail"})
    assert done.returncode == 0, f"{block}\n{done.stderr}"
    deadline = time.monotonic() + TIMEOUT
    while not cluster.idle():  # `sbatch --wait` looks only after 2 s, and then after 10 s
        assert time.monotonic() < deadline, f"{block} does not end"
        time.sleep(0.2)
    record = cluster.run("scontrol", "show", "job", done.stdout.strip())
    assert "JobState=COMPLETED" in record, f"{block}\n{(reader.folder / 'out').read_text()}"


def test_the_manuals_blocks_run(cluster, engine, tmp_path):
    blocks = [block for page in PAGES for block in page.blocks if block.place == engine]
    assert {block.language for block in blocks} == {"sh"}
    with Reader(tmp_path) as reader:
        for name, text in PROGRAMS.items():
            reader.save(name, text)
        for block in blocks:
            if "#SBATCH" in block.code:
                _sbatch(reader, block, cluster)
            else:
                reader.type_in(block, cluster.enter, cluster.env)
