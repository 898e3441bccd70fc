import io
import pickle
import random
import subprocess
import sys

import pytest

from ringway.files import FileError, read_text, state_dir


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "a").write_bytes(f"café{end}two{end}".encode(encoding))
    assert read_text(tmp_path / "a", 100) == "café\ntwo\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_every_letter_survives(tmp_path, encoding):
    chance = random.Random(0)
    letters = "üöéßµ€“§Ñ\xa0\x1b#,1\n" + "日П😀" * (encoding != "cp1252")
    texts = ["Müller\nMöller\n", "size (µs),€\n", "# coding: latin-1\nü", "1,2\n" * 9999 + "Søren"]
    # A last "é" is never valid UTF-8 when it is saved as Windows-1252.
    texts += ("".join(chance.choices(letters, k=size)) + "é" for size in range(100))
    for text in texts:
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a", 10**6) == text


def test_a_stray_byte_does_not_spoil_a_file(tmp_path):
    (tmp_path / "a").write_bytes(b"one\x81\ntwo")
    assert read_text(tmp_path / "a", 100).split() == ["one\x81", "two"]


@pytest.mark.parametrize(
    ("data", "line", "encoding"),
    [
        ("Müller\nx".encode() + b"\xff\n", 2, "UTF-8"),
        (b"\x81\n" + "日本\n".encode(), 1, "UTF-8"),
        ("a\rMüller\r\n€".encode()[:-1], 3, "UTF-8"),
        ("Müller\n".encode() + "Möller\n".encode("cp1252"), 2, "UTF-8"),
        ("a\n".encode("utf-8-sig") + "Möller\n".encode("cp1252"), 2, "UTF-8"),
        ("a\nb\nü".encode("utf-16")[:-1], 3, "UTF-16"),
        ("a\nü".encode("utf-32")[:-1], 2, "UTF-32"),
    ],
)
def test_damaged_unicode_is_refused_with_its_line(tmp_path, data, line, encoding):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(FileError, match=f"a, line {line}: the byte 0x.. is not {encoding}"):
        read_text(tmp_path / "a", 100)


def test_the_decoder_is_imported_on_use():
    code = "import sys, ringway.files, ringway.cli; print('charset_normalizer' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_markdown_fence_is_skipped_and_lines_keep_their_numbers(tmp_path):
    (tmp_path / "a").write_text("```csv\na,b\n```\n")
    assert read_text(tmp_path / "a", 100) == "\na,b\n"


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"12345")))
    assert read_text("-", 5) == "12345"


def test_a_stream_without_end_is_refused():
    with pytest.raises(FileError, match="larger than the limit of 1 KiB"):
        read_text("/dev/zero", 1024)


@pytest.mark.parametrize(
    ("name", "cause"), [("gone", "no such file"), ("", "is a directory"), ("bin", "not a text")]
)
def test_what_cannot_be_read_says_why(tmp_path, name, cause):
    (tmp_path / "bin").write_bytes(b"\x7fELF\0\0")
    with pytest.raises(FileError, match=cause):
        read_text(tmp_path / name, 100)


def test_an_error_names_its_line_and_holds_no_control_codes():
    error = pickle.loads(pickle.dumps(FileError("a.txt", "bad \x1b[2J", 3)))
    assert str(error) == r"a.txt, line 3: bad \x1b[2J"


def test_the_state_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGWAY_STATE_DIR", str(tmp_path / "a/b"))
    assert state_dir() == tmp_path / "a/b"
    assert state_dir().stat().st_mode & 0o777 == 0o700
