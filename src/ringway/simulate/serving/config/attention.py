"""Works out what each attention layer caches for a token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ringway.simulate.serving.config import kinds
from ringway.simulate.serving.config.keys import HEADS, HIDDEN, Config, as_object
from ringway.simulate.serving.config.kinds import Kind
from ringway.simulate.serving.model import Cache, size_of

_KV_HEADS = (
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "n_kv_heads",
    "kv_n_heads",
    "num_attention_groups",
    "num_query_groups",
)
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "head_size", "dim_head", "d_head")
_VALUE_DIM = "v_head_dim"
_INDEX_SCALES = 32  # DeepSeek's indexer keeps fp8 keys, with a float32 scale for 128 values.


def caches(
    config: Config, layers: Mapping[int, Kind], given: Mapping[str, Any]
) -> list[list[Cache]]:
    """Return each layer's caches: its keys and values, and then its indexer's keys."""
    special = _special_layers(config, layers, given)
    found = []
    for at, kind in layers.items():
        own = config.updated(_keys_of_kind(config, kind) | special.get(at, {}))
        main = _keys_and_values(own, given)
        if kind.compression is not None:  # One vector is both the key and the value.
            main = replace(main, value_dim=0, compression=kind.compression or 1)
        if kind.local:
            main = replace(
                main, window=own.count(*kinds.WINDOW, kinds.CHUNK, "window_size") or None
            )
        layer = [] if kind.compression == 0 else [main]
        if kind.indexed and (width := own.count(*kinds.INDEX_DIM)):
            ratio = own.count("indexer_compress_ratio", "index_kpool") or main.compression
            index = Cache(1, own.count("indexer_kv_heads") or 1, width, compression=ratio)
            if own.count("kv_lora_rank"):
                index = replace(index, key_dim=width + width // _INDEX_SCALES, dtype="fp8")
            layer.append(index)
        found.append(layer)
    if not any(found):
        raise ValueError("no layer of this model keeps a KV cache")
    return found


def buffer_bytes(config: Config, layers: Mapping[int, Kind], dtype: str) -> int:
    """Return the size of the fixed buffers in which compressing layers keep recent tokens."""
    count = sum(kind.compression is not None for kind in layers.values())
    window = config.count(*kinds.WINDOW) if count else None
    return count * window * size_of(_head_dim(config), dtype) if window else 0


def _special_layers(
    config: Config, layers: Mapping[int, Kind], given: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    """Return the config keys that the file gives for single layers, by layer."""
    if "layers" in given:
        return {}
    count = max(layers) + 1
    special: dict[int, dict[str, Any]] = {at: {} for at in range(count)}
    for name in ("num_key_value_heads_per_layer", *_KV_HEADS):
        if isinstance(entries := config.get(name), list):
            for at, heads in enumerate(kinds.each_layer(name, entries, count)):
                special[at][_KV_HEADS[0]] = heads
    for at, block in enumerate(kinds.blocks(config, count)):
        own = config.updated(block)
        if group := own.count("n_heads_in_group"):
            special[at][_KV_HEADS[0]] = config.needed(HEADS, "--kv-heads") // group
        special[at] |= block | {kinds.WINDOW[0]: own.count("window_length")}
    for number, values in config.section("per_layer_config").items():
        if number.isdecimal() and int(number) in special:
            special[int(number)] |= as_object("a layer of per_layer_config", values)
    return special


def _keys_of_kind(config: Config, kind: Kind) -> dict[str, Any]:
    """Return the config keys that differ between layers with a window and those without."""
    names = (_KV_HEADS[0], _HEAD_DIM[0], _VALUE_DIM, "kv_lora_rank", "qk_rope_head_dim")
    local = {name: config.get(f"swa_{name}") for name in names}
    if config.family == "mimo_v2_flash" and not local[names[0]]:
        local[names[0]] = 2 * config.needed(_KV_HEADS, "--kv-heads")
    local |= config.section("attention_other_setting")  # Step 3.5
    # Gemma 4 makes its keys and values with one projection, but caches both.
    full = {"head_dim": config.get("global_head_dim")}
    heads = config.get("num_global_key_value_heads")
    if config.get("attention_k_eq_v") is not False:
        full[names[0]] = heads
    return {name: value for name, value in (local if kind.local else full).items() if value}


def _keys_and_values(config: Config, given: Mapping[str, Any]) -> Cache:
    rank, value_dim = config.count("kv_lora_rank"), config.count(_VALUE_DIM)
    config.get(*_HEAD_DIM, *_KV_HEADS)  # mark these as read, even if they go unused
    if "latent_dim" in given:
        return Cache(1, 1, given["latent_dim"])
    if rank and not given.keys() & {"kv_heads", "head_dim"}:
        return Cache(1, 1, rank + (config.count("qk_rope_head_dim") or 0))
    heads = given.get("kv_heads") or _kv_heads(config)
    key_dim = given.get("head_dim") or _head_dim(config)
    return Cache(1, heads, key_dim, given.get("head_dim") or value_dim or key_dim)


def _kv_heads(config: Config) -> int:
    # Falcon's new architecture says multi_query too, and ignores it.
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    if single or config.get("attn_type") == "multiquery_attention":
        return 1
    if config.get("multi_query_attention"):  # ChatGLM
        return config.count("multi_query_group_num") or 1
    return config.needed(_KV_HEADS + HEADS, "--kv-heads")


def _head_dim(config: Config) -> int:
    if config.family.startswith("zamba"):  # Zamba's attention also sees the embedding.
        return 2 * config.needed(HIDDEN, "--head-dim") // config.needed(HEADS, "--head-dim")
    if plain := config.count("qk_nope_head_dim"):  # Here head_dim may be the rotary part alone.
        return plain + (config.count("qk_rope_head_dim") or 0)
    if stated := config.count(*_HEAD_DIM):
        return stated
    if config.count("kv_lora_rank"):  # Latent attention's heads do not divide the hidden size.
        raise ValueError("there is no qk_nope_head_dim; give --head-dim")
    return config.needed(HIDDEN, "--head-dim") // config.needed(HEADS, "--head-dim")
