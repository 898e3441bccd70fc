"""Runs the `distributed_test` suite of the torch wheel at 3 ranks: `torch_suite.py NAME FOLDER`.

Many of its tests skip unless the backend is called gloo. With that NAME, the groups are ringway's
all the same. What became of each test is written to FOLDER/outcomes.json.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

name, folder = sys.argv[1], Path(sys.argv[2])
os.environ |= {"BACKEND": name, "WORLD_SIZE": "3", "TEMP_DIR": str(folder), "TMPDIR": str(folder)}
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def make_every_group_ringways():
    from torch.distributed import distributed_c10d as c10d

    create = c10d._new_process_group_helper

    def create_ours(size, rank, ranks, backend, *arguments, **named):
        return create(size, rank, ranks, "ringway", *arguments, **named)

    c10d._new_process_group_helper = create_ours


def load_tests():
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("ddp", "subgroup", "plugin"):
        DistTestCases.backend_feature[feature].add(name)
    from torch.testing._internal.distributed import distributed_test as suite

    class Suite(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    return list(unittest.defaultTestLoader.loadTestsFromTestCase(Suite))


def run(test):
    result = unittest.TestResult()
    if not getattr(getattr(type(test), test._testMethodName), "__unittest_skip__", False):
        test.run(result)
    problems = [text for _, text in result.errors + result.failures]
    return "\n".join(problems) or ("passed" if result.testsRun > len(result.skipped) else "skipped")


make_every_group_ringways()
tests = load_tests()
for module in ("ringway.torch.group", "torch._dynamo", "torch._inductor.config"):
    importlib.import_module(module)  # once, and not in each of hundreds of forks
gc.freeze()  # or every fork copies the pages of all that torch has imported
outcomes = {test._testMethodName: run(test) for test in tests}
(folder / "outcomes.json").write_text(json.dumps(outcomes))
