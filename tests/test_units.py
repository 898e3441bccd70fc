import pytest

from ringway.units import GiB, KiB, MiB, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("0", 0),
        ("8 B", 8),
        ("64MiB", 64 * MiB),
        ("64M", 64 * MiB),
        ("64MB", 64_000_000),
        (" 1.5 kib ", 1536),
        ("1e6", 1_000_000),
        ("1_000", 1000),
        ("2T", 2 << 40),
        (str(2**63 + 1), 2**63 + 1),
    ],
)
def test_sizes_read_as_people_type_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "-1", "M", "12 apples", "1e999", "nan", "1,5M"])
def test_other_text_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="64KiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(0, "0 B"), (1000, "1000 B"), (KiB, "1 KiB"), (1536 * KiB, "1536 KiB"), (3 * GiB, "3 GiB")],
)
def test_sizes_are_shown_exactly(nbytes, text):
    assert format_size(nbytes) == text
    assert parse_size(text) == nbytes
