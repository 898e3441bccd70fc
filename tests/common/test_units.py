import pytest

from ringway.units import (
    GiB,
    KiB,
    MiB,
    format_rate,
    format_seconds,
    format_size,
    parse_duration,
    parse_rate,
    parse_seconds,
    parse_size,
)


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


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("25GB/s", 25e9),
        ("100Gb/s", 12.5e9),
        ("400 Gbps", 50e9),
        ("10gbit", 1.25e9),
        ("1GiB/s", GiB),
        ("1e9", 1e9),
    ],
)
def test_rates_tell_bits_from_bytes(text, rate):
    assert parse_rate(text) == rate


@pytest.mark.parametrize("text", ["", "100G", "100GB", "-1GB/s", "fast", "inf"])
def test_a_rate_without_a_whole_unit_is_refused(text):
    with pytest.raises(ValueError, match="100Gb/s"):
        parse_rate(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("5us", 5e-6),
        ("5 \N{MICRO SIGN}s", 5e-6),
        ("1.5ms", 1.5e-3),
        ("30", 30),
        ("1e-3", 1e-3),
        ("10min", 600),
        ("2h", 7200),
    ],
)
def test_times_read_as_people_type_them(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "-1s", "soon", "5 parsecs", "nan"])
def test_other_times_are_refused(text):
    with pytest.raises(ValueError, match="5us"):
        parse_seconds(text)


@pytest.mark.parametrize(
    "text", ["5400", "1.5h", "1h30m", "1H 29min 60s", "90:00", "01:30:00", "0-1:30:00"]
)
def test_durations_may_have_parts(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "-1", "1h30", "1:75:00", "1:5", "1-30:00", "h", "inf"])
def test_other_durations_are_refused(text):
    with pytest.raises(ValueError, match="1h30m"):
        parse_duration(text)


def test_rates_and_times_are_shown_to_four_digits():
    rates = [370.8e9, 999_999_999, 0]
    assert list(map(format_rate, rates)) == ["370.8 GB/s", "1 GB/s", "0 B/s"]
    times = [0.0123456, 5e-6, 90, 0]
    assert list(map(format_seconds, times)) == ["12.35 ms", "5 us", "1.5 min", "0 s"]
