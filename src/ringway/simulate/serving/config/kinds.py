"""Works out which layers attend to every token, to a window, or to none.

Each family of models states that with keys of its own.
"""

import json
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

from ringway.simulate import checks
from ringway.simulate.serving.config.keys import Config, as_object, not_understood, whole
from ringway.simulate.serving.model import MAX_LAYERS


class Kind(NamedTuple):
    """What one layer keeps for a request."""

    attends: bool = True  # keys and values of its own
    recurs: bool = False  # a state of fixed size, as in Mamba and linear attention
    local: bool = False  # only a sliding window, or the current chunk
    indexed: bool = False  # a key for each token, by which sparse attention chooses tokens
    compression: int | None = None  # how many tokens share one entry; with 0 there are no entries


FULL, LOCAL, INDEXED = Kind(), Kind(local=True), Kind(indexed=True)
RECURRENT, STATELESS = Kind(attends=False, recurs=True), Kind(attends=False)

WINDOW = ("sliding_window_size", "sliding_window", "attention_window_size")
CHUNK = "attention_chunk_size"
INDEX_DIM = ("index_head_dim", "sparse_index_dim", "indexer_head_dim")

_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers")
_WITHOUT_ATTENTION = ("mamba", "falcon_mamba", "rwkv", "xlstm")
_ALL_WINDOWED = ("mistral", "mixtral", "phi", "qwen", "starcoder2")
_SPARSE = ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse")
_NAMED: dict[Any, Kind] = {
    **dict.fromkeys(("full_attention", "attention", "global"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "local"), LOCAL),
    **dict.fromkeys(("indexed_attention", *_SPARSE), INDEXED),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), RECURRENT),
    **dict.fromkeys(("moe", "mlp"), STATELESS),
    "hybrid": Kind(recurs=True),
    "hybrid_sliding": Kind(recurs=True, local=True),
}
# These keys have an entry for each layer.
_LISTS: dict[str, Mapping[Any, Kind]] = {
    "layer_types": _NAMED,
    "layers_block_type": _NAMED,
    "attention_layers": _NAMED,  # GPT-Neo
    "hybrid_override_pattern": {"*": FULL, "M": RECURRENT, "-": STATELESS, "E": STATELESS},
    "hybrid_layer_pattern": {0: FULL, 1: LOCAL},  # MiMo
    "attn_type_list": {0: RECURRENT, 1: FULL},  # MiniMax-01
    "sparse_attention_freq": {0: FULL, 1: INDEXED},  # MiniMax-M3
}


def of_layers(config: Config, given: int | None) -> list[Kind]:
    """Return each layer's kind. A `given` number that overrides the file makes all alike."""
    lists = {name: entries for name in _LISTS if (entries := config.entries(name))}
    count = config.count(*_COUNT) or next(map(len, lists.values()), None)
    if config.family == "longcat_flash" and (pairs := config.count("num_layers")):
        count = 2 * pairs  # Each of its layers has two attention blocks.
    if given and count:
        return [FULL] * given
    count = count or given or config.needed(_COUNT, "--layers")
    checks.whole(count, "the number of layers", 1, MAX_LAYERS)

    by_rule = [rule(config, count) for rule in _RULES]  # All run, so their keys count as read.
    kinds = next(filter(None, by_rule))
    if not lists and set(kinds) == {LOCAL} and not config.family.startswith(_ALL_WINDOWED):
        config.notes.append("Every layer is taken to have the sliding window.")
    for name, entries in list(lists.items())[:1]:
        meanings = {**_LISTS[name], **_compressed_types(config)}
        kinds = [_meaning(name, entry, meanings) for entry in each_layer(name, entries, count)]
    return _without_shared_indexers(config, _without_cacheless(config, kinds))


def each_layer(name: str, entries: list[Any], count: int) -> list[Any]:
    """Return the entries of the model's layers, without those of layers that draft tokens."""
    if len(entries) < count:
        raise ValueError(f"{name} has {len(entries)} entries for {count} layers")
    return entries[:count]


def _meaning(name: str, entry: Any, meanings: Mapping[Any, Kind]) -> Kind:
    if isinstance(entry, list | dict) or entry not in meanings:
        raise not_understood(f"{json.dumps(entry)[:40]} in {name}")
    return meanings[entry]


def _every(period: int, offset: int, count: int, other: Kind) -> list[Kind]:
    """Return layers of which one in each period has full attention."""
    return [FULL if at % period == offset % period else other for at in range(count)]


def _recurrent(config: Config, count: int) -> list[Kind] | None:
    """Return the layers of a recurrent or hybrid model, or None for another model."""
    if config.family.startswith(_WITHOUT_ATTENTION):
        return [RECURRENT] * count
    if config.family == "falcon_h1":
        config.get("attn_layer_indices")  # Its files have the key, and its code does not use it.
        return [_NAMED["hybrid"]] * count
    listed = config.entries("attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids")
    if listed is not None:  # Bamba, LFM2 and Zamba2
        return [FULL if at in listed else RECURRENT for at in range(count)]
    listed = config.updated(config.section("linear_attn_config")).entries("full_attn_layers")
    if listed is not None:  # Kimi Linear counts from 1.
        return [FULL if at + 1 in listed else RECURRENT for at in range(count)]
    if period := config.count("full_attention_interval", "layer_group_size"):
        return _every(period, -1, count, RECURRENT)
    if period := config.count("attn_layer_period"):
        kinds = _every(period, config.count("attn_layer_offset") or 0, count, RECURRENT)
        if config.family == "zamba":  # Its period starts after three layers, and all have Mamba.
            kinds = [RECURRENT, RECURRENT, FULL, *kinds][:count]
            return [kind._replace(recurs=True) for kind in kinds]
        return kinds
    if blocks := config.entries("block_types", "_block_types"):  # RecurrentGemma
        meanings = {"recurrent": RECURRENT, "attention": LOCAL}
        return [_meaning("block_types", each, meanings) for each in islice(cycle(blocks), count)]
    return None


def _compressed(config: Config, count: int) -> list[Kind] | None:
    """Return the layers of DeepSeek V4, in which those that compress by four have an indexer."""
    if not (entries := config.entries("compress_ratios")):
        return None
    ratios = (whole("compress_ratios", n) for n in each_layer("compress_ratios", entries, count))
    return [Kind(indexed=ratio == 4, compression=ratio) for ratio in ratios]


def _compressed_types(config: Config) -> dict[str, Kind]:
    """Return DeepSeek V4's kinds, by the names under which `transformers` saves them."""
    if config.family != "deepseek_v4":
        return {}
    rates = config.updated(config.section("compress_rates"))
    sparse, heavy = "compressed_sparse_attention", "heavily_compressed_attention"
    return {
        "sliding_attention": Kind(compression=0),
        sparse: Kind(indexed=True, compression=rates.count(sparse) or 4),
        heavy: Kind(compression=rates.count(heavy) or 128),
    }


def _windowed(config: Config, count: int) -> list[Kind] | None:
    """Return the layers of a model with sliding windows or chunks, or None for another model."""
    window = config.get(*WINDOW)
    chunk = config.family == "llama4" and config.get(CHUNK)
    pattern = config.get(
        "sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"
    )
    if config.get("use_sliding_window") is False or not (window or chunk):
        return None
    if not window:  # In Llama 4, the layers with rotary embeddings attend within chunks.
        if rotary := config.entries("no_rope_layers"):
            return [LOCAL if each else FULL for each in each_layer("no_rope_layers", rotary, count)]
        return _every(config.count("no_rope_layer_interval") or 4, -1, count, LOCAL)
    if isinstance(pattern, str) and pattern:
        letters = islice(cycle(pattern), count)
        return [_meaning("the window's pattern", each, {"L": LOCAL, "G": FULL}) for each in letters]
    if pattern:
        return _every(whole("sliding_window_pattern", pattern), -1, count, LOCAL)
    first = config.count("max_window_layers") or 0
    return [LOCAL if at >= first else FULL for at in range(count)]


def _alike(config: Config, count: int) -> list[Kind]:
    sparse = config.count(*INDEX_DIM) and config.get("use_sparse_attention") is not False
    return [INDEXED if sparse else FULL] * count


_RULES: tuple[Callable[[Config, int], list[Kind] | None], ...] = (
    _recurrent,
    _compressed,
    _windowed,
    _alike,
)


def _without_cacheless(config: Config, kinds: list[Kind]) -> list[Kind]:
    """Drop the cache of layers that use another's, attend to an image, or were pruned."""
    count = len(kinds)
    cacheless = set(range(count - min(config.count("num_kv_shared_layers") or 0, count), count))
    cacheless |= {whole("a layer", at) for at in config.entries("cross_attention_layers") or ()}
    sources = config.entries("kv_source_layers") or ()
    cacheless |= {at for at, source in enumerate(sources) if source != at}
    if (share := config.count("cla_share_factor")) and config.get("use_cla"):  # Hunyuan
        cacheless |= {at for at in range(count) if at % share}
    for at, block in enumerate(blocks(config, count)):
        if block.get("no_op") or block.get("replace_with_linear"):
            cacheless.add(at)
        elif block.get("window_length"):
            kinds[at] = LOCAL
    return [
        kind._replace(attends=False) if at in cacheless else kind for at, kind in enumerate(kinds)
    ]


def blocks(config: Config, count: int) -> list[dict[str, Any]]:
    """Return each layer's attention keys in a model from architecture search, such as Nemotron."""
    if not (entries := config.entries("block_configs")):
        return []
    listed = (as_object("a block", each) for each in each_layer("block_configs", entries, count))
    if not all("attention" in each for each in listed):
        raise not_understood("a block without attention in block_configs")
    return [as_object("a block's attention", each["attention"]) for each in entries[:count]]


def _without_shared_indexers(config: Config, kinds: list[Kind]) -> list[Kind]:
    """Drop the indexer of layers that reuse an earlier layer's choice (GLM 5)."""
    period = config.count("index_topk_freq") or 1
    offset = config.count("index_skip_topk_offset")
    own = [
        max(at + 1 - (2 if offset is None else offset), 0) % period == 0 for at in range(len(kinds))
    ]
    if entries := config.entries("indexer_types", "index_topk_pattern"):
        own = [
            each not in ("shared", "S") for each in each_layer("indexer_types", entries, len(own))
        ]
    return [
        kind if has else kind._replace(indexed=False) for kind, has in zip(kinds, own, strict=True)
    ]
