"""Reading logs, comparing with them, and `ringway simulate collective`."""

import json

import pytest

from ringway.files import FileError
from ringway.simulate.collective import compare, fit, predict, read_log
from ringway.units import GiB, KiB, MiB
from tests import DATA
from tests.support.cli import call

LOGS = DATA / "nccl-tests"
SIZES = (KiB, MiB, GiB)


def seconds(size):
    return 20e-6 + size / 100e9


def run(name="all_reduce", ranks=4, columns="sum -1", factor=1.5, gpu="NVIDIA H100 80GB HBM3"):
    lines = [f"# Collective test starting: {name}_perf"] if name else []
    lines += [f"#  Rank {n} Group 0 Pid 7 on box device {n} [0x1b] {gpu}" for n in range(ranks)]
    for size in SIZES:
        rate = size / seconds(size) / 1e9
        figures = f"{seconds(size) * 1e6:.2f} {rate:.2f} {rate * factor:.2f} 0"
        lines.append(f"  {size} {size // 4} float {columns}  {figures} {figures}")
    return "\n".join([*lines, "# Avg bus bandwidth : 1.0", ""])


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "log").write_text(text)
        return tmp_path / "log"

    return save


@pytest.fixture
def command(capsys):
    return lambda *arguments: call(capsys, "simulate", "collective", *arguments)


@pytest.mark.parametrize(
    "text",
    [
        run(),
        run() * 3,
        run(name=None),
        run(name=None, columns="sum"),
        "\ufeff" + run().replace("\n", "\r\n"),
        run().replace("\n", "\nbox:7:9 [0] NCCL INFO Channel 00/02 : 0 1 2 3\n"),
        run().replace(" -1 ", " -1box:7:9 [0] NCCL INFO Launch mode Parallel\n"),
        run().replace(" -1 ", " -1node1:7:9 [0] NCCL INFO Connected\nb:7:9 [1] NCCL INFO too\n"),
        run().replace("\n", "\n[1,0]<stdout>:"),
        run().replace("\n", "\n 0: "),
        run() + "  2147483648 536870912 float sum -1",
    ],
    ids=lambda _: "",
)
def test_logs_as_they_come_read_the_same(saved, text):
    log = read_log(saved(text))
    assert (log.operation, log.ranks, log.hosts) == ("allreduce", 4, 1)
    assert log.seconds == pytest.approx({size: seconds(size) for size in SIZES}, rel=1e-3)


def test_a_run_is_chosen_among_several(saved):
    path = saved(run() + run(ranks=2, factor=1) + run("all_gather", columns="none -1"))
    assert read_log(path, "all_gather_perf").ranks == 4
    assert read_log(path, "allreduce", 2).ranks == 2
    with pytest.raises(FileError, match="allreduce or allgather"):
        read_log(path)
    with pytest.raises(FileError, match="runs on 2 and 4 ranks"):
        read_log(path, "allreduce")
    with pytest.raises(FileError, match="no run of alltoall"):
        read_log(path, "alltoall")


def test_old_columns_do_not_tell_allgather_from_alltoall(saved):
    path = saved(run(name=None, columns="", factor=0.75))
    assert read_log(path, "alltoall").operation == "alltoall"
    with pytest.raises(FileError, match="allgather or alltoall"):
        read_log(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no times"),
        (run().replace("30.49", "30,49"), "line 7: this row lacks"),
        (run().replace("30.49", "3049"), "line 7: 1048576 bytes in 3049 us"),
        ('{"ranks": 2}', "missing required field `results`"),
    ],
    ids=lambda _: "",
)
def test_a_bad_log_is_refused(saved, text, message):
    with pytest.raises(FileError, match=message):
        read_log(saved(text))


def excerpt(*listed, name=None, ranks=16):
    lines = run(name, ranks, factor=2 * (ranks - 1) / ranks).splitlines(keepends=True)
    heads = [
        f"#  Rank {n} Group 0 Pid 7 on box{n // 8} device {n % 8} [0x1b] GPU\n" for n in listed
    ]
    return "".join(heads + [line for line in lines if "Rank" not in line])


@pytest.mark.parametrize(
    ("listed", "hosts"),
    [(range(16), 2), ([15], 2), ([0, 1, 14, 15], 2), (range(8), None), ([], None)],
)
def test_an_excerpt_tells_its_ranks(saved, command, listed, hosts):
    path = saved(excerpt(*listed))
    log = read_log(path)
    assert (log.operation, log.ranks, log.hosts) == ("allreduce", 16, hosts)
    options = "--compare", path, "--topology=dgx-a100"
    assert command(*options)[1].startswith("allreduce on 16 ranks of 2 x")
    _, out, err = command(*options, "--nodes=4")
    assert "the log's hosts are 2" in err if len(listed) == 16 else "16 ranks of 4 x" in out


def test_ranks_that_the_digits_leave_open_are_not_guessed(saved):
    assert read_log(saved(excerpt(0, 1, ranks=4096))).ranks is None


def test_one_group_of_a_split_run_counts(saved):
    line = "#  Rank {0} Group {1} Pid 7 on box{2} device {1} [0x1b] GPU\n"
    heads = "".join(line.format(n, n % 2, n // 2) for n in range(8))
    log = read_log(saved(heads + excerpt(ranks=4)))
    assert (log.ranks, log.hosts) == (4, 4)


@pytest.mark.parametrize("root", ["", "-1", "0"])
@pytest.mark.parametrize(
    "figures",
    [
        "1000.0 1073.7 1073.7 0",
        "100.00 10737 10737 0",
        "10737 100.00 100.00 0e+00",
        "1e+07 0.11 0.11",
    ],
)
def test_figures_have_any_number_of_decimals(saved, root, figures):
    text = f"# Collective test starting: reduce_perf\n{GiB} 1 float sum {root} {figures}\n"
    assert read_log(saved(text)).seconds == {GiB: pytest.approx(float(figures.split()[0]) / 1e6)}


@pytest.mark.skipif(not LOGS.is_dir(), reason="the logs are not here")
def test_a_real_excerpt():
    log = read_log(LOGS / "gb200-72-excerpt.log")
    assert (log.operation, log.ranks, log.hosts) == ("allreduce", 72, 18)


def test_a_grace_hopper_is_no_dgx(saved, command):
    assert "say what hardware" in command("--compare", saved(run(gpu="NVIDIA GH200 480GB")))[2]


def test_a_fit_finds_the_latency_and_bandwidth(saved):
    found = fit(read_log(saved(run())))
    assert (found.latency, found.bus_bandwidth) == pytest.approx((20e-6, 150e9), rel=1e-3)
    assert found.mean_error < 1e-3


@pytest.mark.skipif(not LOGS.is_dir(), reason="the logs are not here")
@pytest.mark.parametrize("gpu", ["v100", "a100", "h100"])
def test_the_presets_agree_with_real_logs(gpu):
    log = read_log(LOGS / f"{gpu}-1x8-all_reduce.txt")
    comparison = compare(predict(log.operation, f"dgx-{gpu}", log.seconds), log)
    assert comparison.mean_error(64 * MiB) <= 0.10
    assert comparison.mean_error(MiB) <= 0.25


def test_json_has_the_best_for_each_size_and_all_beside_it(command):
    code, out, _ = command("all_gather", "--topology", "dgx-a100", "--size", "1G,4096", "--json")
    results = json.loads(out)["results"]
    assert (code, [result["bytes"] for result in results]) == (0, [GiB, 4096])
    for result in results:
        assert result["seconds"] == min(each["seconds"] for each in result["algorithms"])
        assert result["bus_bandwidth"] == pytest.approx(result["bytes"] / result["seconds"] * 7 / 8)


def test_a_comparison_takes_the_rest_from_the_log(command, saved, tmp_path):
    plot, trace = tmp_path / "plot.svg", tmp_path / "trace.json"
    code, out, _ = command("--compare", saved(run()), "--fit", "--plot", plot, "--trace", trace)
    assert code == 0
    assert out.startswith("allreduce on 4 ranks of dgx-h100")
    assert "from 64 MiB up" in out
    assert "Fit: latency 20 us" in out
    assert "measured" in plot.read_text()
    events = json.loads(trace.read_text())["traceEvents"]
    longest = max(event.get("dur", 0) for event in events)
    predicted = predict("allreduce", "dgx-h100", [GiB], ranks=4).results[0].seconds
    assert longest == pytest.approx(predicted * 1e6, abs=0.01)


def test_unknown_hardware_can_still_be_fitted(command, saved):
    code, out, _ = command("--compare", saved(run(gpu="Some GPU")), "--fit", "--json")
    assert (code, json.loads(out)["fit"]["latency"]) == (0, pytest.approx(20e-6, rel=1e-3))


def test_a_benchmark_is_compared_with_this_machine(command, saved, capsys):
    options = ("--sizes", "1K,64K", "--iterations", "1", "--json")
    measured = json.loads(call(capsys, "bench", "reduce-scatter", *options)[1])
    code, out, _ = command("--compare", saved(json.dumps(measured)), "--json")
    results = json.loads(out)["results"]
    assert (code, results[0]["protocol"]) == (0, "engine")
    assert [each["measured"] for each in results] == [e["seconds"] for e in measured["results"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allreduce", "--topology"),
        ("--topology dgx-a100", "name an operation"),
        ("hypercube --topology dgx-a100", "not a collective"),
        ("allreduce --topology dgx-a100 --size lots", "not a size"),
        ("allreduce --topology dgx-a100 --slow gpu0", "gives no rate"),
        ("allreduce --topology dgx-a100 --slow gpu0=1B/s", "too slow for a rate"),
        ("allreduce --topology dgx-a100 --order a,b", "not an order"),
        ("alltoall --topology dgx-a100 -n 2 --order 1,0", "needs a ring"),
        ("allreduce --topology dgx-a100 --dead gpu0", "no route"),
        ("allreduce --topology dgx-a100 --fit", "needs a log"),
    ],
)
def test_bad_arguments_get_one_message(command, arguments, message):
    code, out, err = command(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
