"""`ringway bench`: its measurements, its check of the results, and its errors."""

import json
import os
import sys

import numpy as np
import pytest

import ringway
from ringway.bench.measure import measure
from ringway.bench.operations import OPERATIONS
from ringway.bench.sweep import ITEM_SIZES, Sweep, size_range
from ringway.bench.values import PERIOD, Values
from tests.support.cli import call

pytestmark = pytest.mark.slow

OTHERS = [
    ("bfloat16", "sum"),
    ("float16", "mean"),
    ("float64", "min"),
    ("complex64", "prod"),
    ("int8", "sum"),
    ("uint64", "prod"),
    ("bool", "xor"),
]


@pytest.fixture
def bench(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda arguments: call(capfd, "bench", *arguments.split())


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_operation_is_measured_right_and_counted_as_nccl_tests_does(bench, ranks):
    code, out, err = bench(f"all -n {ranks} --sizes 0,24,1200000 --iterations 2 --json")
    assert code == 0, err
    rows = json.loads(out)["results"]
    assert [(row["operation"], row["bytes"]) for row in rows] == [
        (operation, size)
        for operation in OPERATIONS
        for size in ([0] if operation == "barrier" else [0, 24, 1200000])
    ]
    others = (ranks - 1) / ranks
    factors = {"allreduce": 2 * others, "reduce-scatter": others, "broadcast": 1}
    for row in rows:
        assert row["wrong"] == 0
        assert row["seconds"] > 0
        assert row["algorithm_bandwidth"] == pytest.approx(row["bytes"] / row["seconds"])
        if (factor := factors.get(row["operation"])) is not None:
            assert row["bus_bandwidth"] == pytest.approx(factor * row["algorithm_bandwidth"])


def test_other_dtypes_and_ops():
    sweeps = [Sweep(["allreduce"], 3, [65536], dtype, op, iterations=2) for dtype, op in OTHERS]

    def run(world):
        return [measure(world, sweep, "allreduce", *sweep.counts("allreduce")) for sweep in sweeps]

    rows = ringway.spawn(run, 3)[0]
    assert [(row.dtype, row.op, row.wrong) for row in rows] == [(*pair, 0) for pair in OTHERS]
    assert all(row.count * ITEM_SIZES[row.dtype] == row.bytes == 65536 for row in rows)


def test_a_table_with_the_default_iterations(bench):
    code, out, _ = bench("reduce_scatter --min-size 1K --max-size 2K --dtype float64 --op min")
    title, heading, _, *rows = out.splitlines()
    assert (code, title) == (0, "reduce-scatter on 2 ranks")
    assert heading.split() == ["size", "count", "dtype", "op", "time", "algbw", "busbw", "wrong"]
    assert [row.split()[:5] for row in rows] == [
        ["1", "KiB", "128", "float64", "min"],
        ["2", "KiB", "256", "float64", "min"],
    ]


def test_wrong_results_are_counted_and_fail_the_command(bench, monkeypatch, tmp_path):
    # The ranks add up, while the check expects the maximum.
    sabotage = "import numpy, ringway.bench.values as v; v.UFUNCS['sum'] = numpy.maximum"
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code, out, err = bench("--sizes 4K --iterations 2 --json")
    (row,) = json.loads(out)["results"]
    assert (code, row["operation"], row["dtype"], row["op"]) == (1, "allreduce", "float32", "sum")
    assert 2000 < row["wrong"] <= 2048
    assert f"{row['wrong']} elements were wrong" in err


def test_plot(bench, tmp_path):
    assert bench("all --sizes 0,8,4K --iterations 2 --plot bench.svg")[0] == 0
    assert "Bus bandwidth" in (tmp_path / "bench.svg").read_text()


def test_plot_without_matplotlib_is_refused_before_measuring(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    message = "ringway: a plot needs matplotlib: pip install 'ringway[plot]'\n"
    assert bench("--plot bench.png") == (2, "", message)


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
def test_wrong_usage_gets_one_line(bench, arguments, message):
    code, out, err = bench(arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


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
