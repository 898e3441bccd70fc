import json
import os
import subprocess
import sys

import numpy as np
import pytest

from ringway.bench.operations import OPERATIONS
from ringway.bench.sweep import ITEM_SIZES, Sweep, size_range
from ringway.bench.values import PERIOD, Values


def bench(*arguments, **options):
    command = [sys.executable, "-m", "ringway", "bench", "--iterations", "2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def results(*arguments):
    done = bench("--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["results"]


def run_first(code, folder):
    """An environment in which every Python process starts by running `code`."""
    (folder / "sitecustomize.py").write_text(code)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_operation_is_measured_and_right(ranks):
    rows = results("all", "-n", str(ranks), "--sizes", "0,24,1200000")
    measured = [(row["operation"], row["bytes"]) for row in rows]
    assert measured == [
        (operation, size)
        for operation in OPERATIONS
        for size in ([0] if operation == "barrier" else [0, 24, 1200000])
    ]
    assert all(row["wrong"] == 0 and row["seconds"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("bfloat16", "sum"),
        ("float16", "mean"),
        ("float64", "min"),
        ("complex64", "prod"),
        ("int8", "sum"),
        ("uint64", "prod"),
        ("bool", "xor"),
    ],
)
def test_other_dtypes_and_ops(dtype, op):
    (row,) = results("-n", "3", "--sizes", "64K", "--dtype", dtype, "--op", op)
    assert (row["dtype"], row["op"], row["wrong"]) == (dtype, op, 0)
    assert row["count"] * ITEM_SIZES[dtype] == row["bytes"] == 65536


@pytest.mark.parametrize(
    ("operation", "factor"), [("allreduce", 4 / 3), ("reduce_scatter", 2 / 3), ("broadcast", 1)]
)
def test_bandwidths_are_those_of_nccl_tests(operation, factor):
    (row,) = results(operation, "-n", "3", "--sizes", "1200")
    assert row["algorithm_bandwidth"] == pytest.approx(1200 / row["seconds"])
    assert row["bus_bandwidth"] == pytest.approx(factor * row["algorithm_bandwidth"])


def test_table_with_the_default_iterations():
    command = [sys.executable, "-m", "ringway", "bench", "--min-size", "1K", "--max-size", "2K"]
    title, heading, _, *rows = subprocess.check_output(command, text=True).splitlines()
    assert title == "allreduce on 2 ranks"
    assert heading.split() == ["size", "count", "dtype", "op", "time", "algbw", "busbw", "wrong"]
    assert [row.split()[:5] for row in rows] == [
        ["1", "KiB", "256", "float32", "sum"],
        ["2", "KiB", "512", "float32", "sum"],
    ]


def test_wrong_results_are_counted_and_fail_the_command(tmp_path):
    # The ranks add up, while the check expects the maximum.
    sabotage = "import numpy, ringway.bench.values as v; v.UFUNCS['sum'] = numpy.maximum"
    done = bench("--sizes", "4K", "--json", env=run_first(sabotage, tmp_path))
    (row,) = json.loads(done.stdout)["results"]
    assert done.returncode == 1
    assert 2000 < row["wrong"] <= 2048
    assert f"{row['wrong']} elements were wrong" in done.stderr


def test_plot(tmp_path):
    file = tmp_path / "bench.svg"
    assert bench("all", "--sizes", "0,8,4K", "--plot", file).returncode == 0
    assert "Bus bandwidth" in file.read_text()


def test_plot_without_matplotlib_is_refused_before_measuring(tmp_path):
    env = run_first("import sys; sys.modules['matplotlib'] = None", tmp_path)
    done = bench("--plot", tmp_path / "bench.png", env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "ringway: a plot needs matplotlib: pip install 'ringway[plot]'\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allsum", "there is no operation 'allsum'"),
        ("-n 0", "at least 1"),
        ("--sizes 8,big", "'big' is not a size"),
        ("--sizes 1000T", "choose smaller sizes"),
        ("--min-size 1M --max-size 1K", "1 MiB, is above the largest, 1 KiB"),
        ("--factor 1", "at least 2"),
        ("--iterations 0", "at least 1"),
        ("--dtype str", "there is no dtype 'str'"),
        ("--op xor", "float32 has no op 'xor'"),
        ("--dtype int32 --op mean", "int32 has no op 'mean'"),
        ("--plot bench.txt", "end the name with .png"),
        ("--plot missing/bench.png", "there is no folder 'missing'"),
        ("barrier --plot bench.png", "nothing to plot"),
    ],
)
def test_wrong_usage_gets_one_line(arguments, message, tmp_path):
    done = bench(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line


def test_size_range_ends_at_the_largest():
    assert size_range(8, 100, 4) == [8, 32, 100]
    assert size_range(0, 4, 2) == [0, 1, 2, 4]


def test_counts_are_whole_parts_and_not_repeated():
    sweep = Sweep(["allgather"], ranks=3, sizes=[1, 8, 16, 100])
    assert sweep.counts("allgather") == [3, 24]
    assert sweep.counts("allreduce") == [1, 2, 4, 25]


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_the_check_notices_a_wrong_rank_and_a_wrong_place(dtype):
    values = Values(dtype, "sum")
    count = PERIOD + 1000
    right = values.of(0, count)
    assert values.count_wrong(values.of(0, 2000, PERIOD - 1000), right[-2000:]) == 0
    assert values.count_wrong(values.of(1, count), right) > count / 3
    assert values.count_wrong(np.roll(right, 4096), right) > count / 3


def test_a_mean_may_round_differently_but_not_be_wrong():
    values = Values("float32", "mean")
    expected = np.float32([1, 2, 3])
    result = np.float32([np.nextafter(expected[0], np.float32(2)), 2.001, np.nan])
    assert values.count_wrong(result, expected) == 2
