import math

import pytest

from ringway.settings import JOB_VARIABLE, JOINED_VARIABLE, TABLE, Settings, load


def test_an_argument_beats_a_variable_which_beats_the_default():
    environ = {"RINGWAY_TIMEOUT": "5"}
    assert load({}, {}) == Settings()
    assert load({}, {"RINGWAY_TIMEOUT": " "}).timeout == math.inf
    assert load({"timeout": None}, environ).timeout == 5
    assert load({"timeout": 7}, environ).timeout == 7


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("segment_size", "1M", 1 << 20),
        ("segment_size", 1e6, 1_000_000),
        ("timeout", "inf", math.inf),
        ("reproducible", "Yes", True),
        ("reproducible", 0, False),
        ("address", "node-1.lan:80", ("node-1.lan", 80)),
        ("address", "[fe80::1%eth0]:80", ("fe80::1%eth0", 80)),
        ("algorithm", "Recursive_Doubling", "recursive-doubling"),
        ("warning_free_memory", "12.5%", 12.5),
        ("critical_temperature", "95 °C", 95),
    ],
)
def test_values_are_read_generously(name, given, value):
    assert getattr(load({name: given}, {}), name) == value


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("rank", -1),
        ("rank", 1.5),
        ("size", True),
        ("timeout", 0),
        ("timeout", "nan"),
        ("segment_size", "1T"),
        ("reproducible", "maybe"),
        ("algorithm", "fastest"),
        ("address", "node1"),
        ("address", "::1:80"),
        ("address", "node1:0"),
        ("address", "node..1:80"),
        ("transport", "udp"),
        ("critical_free_memory", 101),
        ("health_interval", "inf"),
        ("health_deadline", "nan"),
        ("health_failures", 0),
    ],
)
def test_a_bad_value_is_named_with_what_is_allowed(name, given):
    with pytest.raises(ValueError, match=f"^{name}=") as error:
        load({name: given}, {})
    assert TABLE[name].values.allowed in str(error.value)


def test_the_token_is_never_shown():
    chosen = load({"token": "sesame"}, {})
    assert "sesame" not in repr(chosen) + chosen.show("token")
    with pytest.raises(ValueError, match=r"^token is not valid; it takes any text$"):
        load({"token": b"sesame"}, {})


def test_an_unknown_name_warns_with_the_nearest():
    with pytest.warns(UserWarning, match="nearest is timeout"):
        load({"timeot": 1}, {})
    with pytest.warns(UserWarning, match="nearest is RINGWAY_ALGORITHM"):
        load({}, {"RINGWAY_ALGORITM": "ring"})


@pytest.mark.filterwarnings("error")
def test_our_other_variables_do_not_warn():
    ours = {JOB_VARIABLE: "a", JOINED_VARIABLE: "1", "RINGWAY_STATE_DIR": "/state"}
    assert load({}, ours) == Settings()


@pytest.mark.parametrize("name", TABLE)
def test_defaults_lie_in_their_ranges(name):
    assert load({name: getattr(Settings(), name)}, {}) == Settings()


def test_only_settings_that_must_agree_are_shared():
    assert Settings(timeout=1).shared() == Settings().shared()
    assert Settings(reproducible=True).shared() != Settings().shared()


def test_settings_cannot_be_misspelt_or_changed():
    with pytest.raises(TypeError, match="no setting timeot"):
        Settings(timeot=1)
    with pytest.raises(AttributeError, match="timeout cannot be changed"):
        Settings().timeout = 1
    assert Settings(timeout=1) != Settings()
