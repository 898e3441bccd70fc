"""Merging the ranks' text into lines, with a made-up clock."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ringway.launch.lines import MAX_WAITING, OPEN_LINE_TIMEOUT, PAUSE, Lines, Source
from ringway.launch.messages import STDERR, STDOUT, Output
from ringway.launch.output import TAIL_LINES, Tails


class Screen:
    def __init__(self):
        self.lines = Lines()
        self.sources = [Source(b"[%d] " % rank) for rank in range(3)]
        self.now = 0.0

    def write(self, rank, data):
        self.lines.add(self.sources[rank], data, self.now)
        return self.lines.take(self.now)

    def wait(self, seconds):
        self.now += seconds * 1.01
        return self.lines.take(self.now)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", min_size=1), st.booleans()), max_size=15)
)
def test_lines_stay_whole_however_they_are_cut(writes):
    screen = Screen()
    writes = [*writes, *((rank, "\n", False) for rank in range(3))]
    shown = b""
    for rank, text, pause in writes:
        shown += screen.write(rank, text.encode()) + screen.wait(PAUSE * pause)
    lines = (shown + screen.lines.finish(newline=True)).decode().splitlines(True)
    for rank in range(3):
        own = [line[4:] for line in lines if line.startswith(f"[{rank}] ")]
        assert "".join(own) == "".join(text for writer, text, _ in writes if writer == rank)


def test_an_open_line_holds_others_up_until_it_ends():
    screen = Screen()
    assert screen.write(0, b"loading") == b""
    assert screen.wait(PAUSE) == b"[0] loading"
    assert screen.write(1, b"news\n") == b""
    assert screen.write(0, b" done\n") == b" done\n[1] news\n"


def test_an_open_line_is_broken_after_its_timeout():
    screen = Screen()
    screen.write(0, b"name? ")
    screen.wait(PAUSE)
    screen.write(1, b"news\n")
    assert screen.wait(OPEN_LINE_TIMEOUT) == b"\n[1] news\n"
    assert screen.write(0, b"hello\n") == b"[0] hello\n"


def test_a_progress_bar_is_redrawn_with_its_tag_and_holds_nobody_up():
    screen = Screen()
    screen.write(0, b"\r10%")
    assert screen.wait(PAUSE) == b"\r[0] 10%"
    assert screen.write(0, b"\r20%\r") == b"\r[0] 20%\r"
    assert screen.write(0, b"30%") == b"[0] 30%"
    assert screen.write(1, b"news\r\n\r\n") == b"\n[1] news\r\n[1] \r\n"


def test_an_endless_line_takes_bounded_memory():
    screen = Screen()
    assert len(screen.write(0, b"x" * (MAX_WAITING + 1))) > MAX_WAITING
    assert not screen.lines.has_waiting


def test_the_tail_is_bounded_and_quoted_only_if_other_output_followed():
    tails = Tails()
    tails.add(Output(0, STDERR, b"line\n" * 9999 + b"1%\r2%\n\xff\n"))
    assert tails.to_quote(0) == []
    tails.add(Output(1, STDOUT, b"later\n"))
    assert tails.to_quote(0) == ["line"] * (TAIL_LINES - 2) + ["2%", "\ufffd"]
    assert tails.to_quote(1) == []
