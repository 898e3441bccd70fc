"""How a rank ends that is a `multiprocessing` worker. This differs between Python versions."""

import pytest

from tests.support.rendezvous import free_port
from tests.support.rendezvous import site as site

pytestmark = pytest.mark.slow

every_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def two_workers(site, method, work):
    """Run a parent of two workers that call `work(number)`. It notes their exit codes."""
    start = f"""
        import multiprocessing.util

        def join(number):
            return init(rank=number, size=2, address="localhost:{free_port()}")

        if __name__ == "__main__":
            start = multiprocessing.get_context({method!r}).Process
            workers = [start(target=work, args=[number]) for number in range(2)]
            try:
                1 / 0
            except ZeroDivisionError:  # which forked workers inherit, but have not raised
                for worker in workers:
                    worker.start()
            note("codes", [worker.join() or worker.exitcode for worker in workers])
    """
    site.forks = False
    (parent,) = site.finish(1, work, start)
    return parent


@every_method
@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [
        ("{}['lost']", 1, "rank 1 raised KeyError"),
        ("exit_in_handler(3)", 3, "rank 1 raised KeyError"),
        ("exit_in_handler(0)", 0, "rank 1 exited"),
        ("exit_in_handler(3, sys.exit)", 3, "rank 1 exited"),
        ("sys.exit(3)", 3, "rank 1 exited"),
    ],
)
def test_peers_learn_how_a_worker_ended_and_its_files_are_flushed(
    site, method, ending, code, shown
):
    work = f"""
        def exit_in_handler(code, first=lambda: {{}}["lost"]):
            try:
                first()
            except BaseException:
                sys.exit(code)

        def work(number):
            world = join(number)
            if number == 1:
                file = open({str(site.folder / "result")!r}, "w")
                file.write("kept")
                {ending}
            attempt("left", world.recv, np.ones(1), 1)
    """
    parent = two_workers(site, method, work)
    assert parent["codes"].value == [0, code]
    assert shown in parent["left"].text
    assert (site.folder / "result").read_text() == "kept"


@every_method
def test_a_mismatch_found_at_exit_fails_the_workers_once_they_have_cleaned_up(site, method):
    work = """
        def work(number):
            # As a Queue does, to finish sending.
            multiprocessing.util.Finalize(None, note, [f"clean {number}", True], exitpriority=-5)
            join(number).broadcast(np.ones(4), root=number)
    """
    parent = two_workers(site, method, work)
    assert parent["codes"].value == [1, 1]
    assert [parent[f"clean {number}"].value for number in range(2)] == [True, True]
    assert parent.output().count("rank 1 called broadcast(float64[4], root=1)") == 2


def test_a_spawned_worker_that_fails_late_still_ends_as_python_does(site):
    work = f"""
        import threading

        def late(number):
            global file
            threading.main_thread().join()
            file = open({str(site.folder)!r} + f"/result{{number}}", "w")
            file.write("kept")
            join(number).broadcast(np.ones(4), root=number)

        def work(number):
            threading.Thread(target=late, args=[number]).start()
    """
    assert two_workers(site, "spawn", work)["codes"].value == [1, 1]
    assert [path.read_text() for path in site.folder.glob("result?")] == ["kept"] * 2
