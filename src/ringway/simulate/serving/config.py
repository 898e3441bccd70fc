"""A model's shape from a Hugging Face `config.json`."""

import json
import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ringway.files import blaming, read_text
from ringway.simulate.serving.model import Model
from ringway.units import MiB

_Config = Mapping[str, Any]

_LIMIT = 16 * MiB
_NESTS = ("text_config", "llm_config", "language_config")  # of models that also see or hear
# Each family of models has its own names. The most usual comes first.
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads")
_HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
_WITHOUT_CACHE = ("linear_attention", "mamba", "conv")
_GEMMA_HEAD_DIM = 256  # its class's default, which files leave out


def read_model(
    path: str | os.PathLike[str],
    *,
    layers: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    dtype: str | None = None,
    latent_dim: int | None = None,
) -> Model:
    """From a `config.json`, or the folder that has one. The other arguments beat the file."""
    given = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim, "latent_dim": latent_dim}
    shape: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if dtype is not None:
        shape["dtype"] = dtype
    Model(**shape)  # so that the file is not blamed for a wrong argument
    if os.path.isdir(path):  # noqa: PTH112 (it never raises)
        path = Path(path, "config.json")
    with blaming(path):
        return _model(json.loads(read_text(path, _LIMIT)), shape)


def _model(outer: object, shape: dict[str, Any]) -> Model:
    if not isinstance(outer, dict):
        raise ValueError("a config.json is one object, with keys such as num_hidden_layers")
    if outer.get("is_encoder_decoder"):
        raise ValueError("this model has an encoder, and only decoder-only models are simulated")
    inner = next((outer[name] for name in _NESTS if isinstance(outer.get(name), dict)), outer)
    attention = inner.get("attn_config")  # MPT and DBRX
    config = ChainMap(inner, attention if isinstance(attention, dict) else {})
    notes: list[str] = []

    if "layers" not in shape:
        shape["layers"] = _layers(config, notes)
    by_heads = "kv_heads" in shape or "head_dim" in shape
    if "latent_dim" not in shape and not by_heads and (rank := _count(config, "kv_lora_rank")):
        shape["latent_dim"] = rank + (_count(config, "qk_rope_head_dim") or 0)
    if "latent_dim" in shape:
        shape.update(kv_heads=1, head_dim=shape["latent_dim"])
    if "kv_heads" not in shape:
        shape["kv_heads"] = _kv_heads(config)
    if "head_dim" not in shape:
        shape["head_dim"] = _head_dim(config)
    if "dtype" not in shape:
        stated = (each.get(key) for each in (inner, outer) for key in ("dtype", "torch_dtype"))
        if dtype := next((each for each in stated if each and each != "auto"), None):
            shape["dtype"] = str(dtype)
        else:
            notes.append("The config has no dtype, so a value is taken to have 16 bits.")
    model = Model(**shape)
    if config.get("sliding_window") and config.get("use_sliding_window") is not False:
        notes.append("Every layer is taken to keep every token, despite the sliding window.")
    return replace(model, assumptions=tuple(notes))


def _layers(config: _Config, notes: list[str]) -> int:
    layers = _needed(config, _LAYERS, "--layers")
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(kinds, list):
        keeping = layers - sum(kind in _WITHOUT_CACHE for kind in kinds)
    else:
        period = _count(config, "attn_layer_period", "full_attention_interval")
        keeping = layers // (period or 1)
    if keeping < layers:
        notes.append(f"{keeping} of {layers} layers keep a cache; the others' state is left out.")
    return keeping


def _kv_heads(config: _Config) -> int:
    # Falcon's new architecture says multi_query too, and ignores it.
    single = config.get("multi_query") and not config.get("new_decoder_architecture")
    if single or config.get("attn_type") == "multiquery_attention":
        return 1
    if config.get("multi_query_attention"):  # ChatGLM
        return _count(config, "multi_query_group_num") or 1
    return _needed(config, _KV_HEADS + _HEADS, "--kv-heads")


def _head_dim(config: _Config) -> int:
    if stated := _count(config, *_HEAD_DIM):
        return stated
    if str(config.get("model_type")).startswith("gemma"):
        return _GEMMA_HEAD_DIM
    return _needed(config, _HIDDEN, "--head-dim") // _needed(config, _HEADS, "--head-dim")


def _needed(config: _Config, names: tuple[str, ...], option: str) -> int:
    if count := _count(config, *names):
        return count
    raise ValueError(f"there is no {names[0]}; give {option}")


def _count(config: _Config, *names: str) -> int | None:
    for name in names:
        if (value := config.get(name)) is not None:
            if type(value) not in (int, float) or not value >= 0 or value % 1:
                raise ValueError(f"{name} must be a whole number, not {json.dumps(value)[:40]}")
            return int(value)
    return None
