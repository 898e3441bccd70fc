"""The state that a recurrent layer keeps for a request, however long the request is."""

from typing import NamedTuple

from ringway.simulate.serving.config.keys import HEADS, HIDDEN, Config
from ringway.simulate.serving.model import size_of


class _State(NamedTuple):
    recurrence: int  # in values
    channels: int  # of the short convolution before it
    kernel: int | None


def state_bytes(config: Config, dtype: str) -> int:
    """Return the size of one layer's state, or 0 if the config does not tell."""
    state = _mamba(config) or _delta_rule(config) or _other(config)
    if state is None:
        return 0
    own = config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    inputs = state.channels * ((state.kernel or 1) - 1)  # The newest input is not kept.
    return size_of(state.recurrence, dtype if own in (None, "auto") else own) + size_of(
        inputs, dtype
    )


def _mamba(config: Config) -> _State | None:
    if not (size := config.count("mamba_d_state", "ssm_state_size", "mamba_state_dim")):
        return None
    heads, head = config.count("mamba_num_heads"), config.count("mamba_head_dim")
    expanded = (config.count("mamba_expand", "expand") or 2) * (config.count(*HIDDEN) or 0)
    width = config.count("mamba_d_ssm") or (heads * head if heads and head else expanded)
    # Only Mamba 2 has groups, whose B and C go through the convolution too.
    groups = config.count("mamba_n_groups", "mamba_ngroups", "mamba_num_groups", "n_groups") or 0
    return _State(
        width * size, width + 2 * groups * size, config.count("mamba_d_conv", "conv_kernel")
    )


def _delta_rule(config: Config) -> _State | None:
    """Return the state of the gated linear attention of Qwen3-Next and Kimi Linear."""
    kimi = config.updated({"num_heads": None} | config.section("linear_attn_config"))
    if heads := kimi.count("num_heads", "linear_num_heads"):
        head = kimi.count("linear_head_dim", "head_dim") or 0
        kernel = kimi.count("short_conv_kernel_size", "linear_conv_kernel_dim")
        return _State(heads * head * head, 3 * heads * head, kernel)
    names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    keys, key, values, value = (config.count(f"linear_{name}") or 0 for name in names)
    channels = 2 * keys * key + values * value
    kernel = config.count("linear_conv_kernel_dim")
    return _State(values * key * value, channels, kernel) if values else None


def _other(config: Config) -> _State | None:
    hidden = config.count(*HIDDEN) or 0
    if kernel := config.count("conv_L_cache"):  # LFM2
        return _State(0, hidden, kernel)
    if config.family == "recurrent_gemma":
        width = config.count("lru_width") or hidden
        return _State(width, width, config.count("conv1d_width"))
    if config.family.startswith("minimax") and (heads := config.count(*HEADS)):
        return _State(heads * (config.count("head_dim") or hidden // heads) ** 2, 0, None)
    return None
