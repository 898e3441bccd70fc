"""The KV caches of models whose layers differ."""

import json
import random
from contextlib import suppress

import pytest

from ringway.files import FileError
from ringway.simulate.serving import Cache, Model, Trace, read_model, simulate
from tests import DATA
from tests.support.cli import call

CONFIGS = DATA / "model-configs"
BASE = {
    "num_hidden_layers": 6,
    "hidden_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "dtype": "bfloat16",
}
LAYER = 2 * 2 * 10 * 2  # bytes for a token
LATENT = {"kv_lora_rank": 12, "qk_rope_head_dim": 3}
MAMBA = {"mamba_d_state": 8, "mamba_expand": 2, "mamba_d_conv": 4}
WINDOW = {"sliding_window": 10}
GLOBAL = {"global_head_dim": 30, "num_global_key_value_heads": 1, "attention_k_eq_v": True}


def block(**attention):
    return {"attention": attention, "ffn": {}}


# Each has the bytes of a request of 100 tokens.
FAMILIES = {
    "pattern": ({"hybrid_override_pattern": "M*-E*M"}, 200 * LAYER),
    "list with no count": (
        {"num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "attention"]},
        100 * LAYER,
    ),
    "list with draft layers": ({"layer_types": ["full_attention"] * 8}, 600 * LAYER),
    "jamba": (
        MAMBA | {"attn_layer_period": 4, "attn_layer_offset": 1},
        200 * LAYER + 4 * 2 * (80 * 8 + 80 * 3),
    ),
    "bamba": (
        MAMBA | {"attn_layer_indices": [2], "mamba_n_groups": 1, "mamba_ssm_dtype": "float32"},
        100 * LAYER + 5 * (4 * 80 * 8 + 2 * 96 * 3),
    ),
    "falcon-h1": (
        MAMBA | {"model_type": "falcon_h1", "attn_layer_indices": None, "mamba_d_ssm": 20},
        600 * LAYER + 6 * 2 * (20 * 8 + 20 * 3),
    ),
    "zamba": ({"model_type": "zamba"}, 100 * 2 * LAYER),
    "zamba2": ({"model_type": "zamba2", "layers_block_type": ["mamba", "hybrid"] * 3}, 600 * LAYER),
    "qwen3-next": (
        {"model_type": "qwen3_next", "linear_conv_kernel_dim": 4}
        | {"linear_num_key_heads": 1, "linear_key_head_dim": 3}
        | {"linear_num_value_heads": 2, "linear_value_head_dim": 5},
        100 * LAYER + 5 * 2 * (2 * 3 * 5 + 16 * 3),
    ),
    "minimax": (
        {"model_type": "minimax_text_01", "attn_type_list": [0, 0, 1] * 2},
        200 * LAYER + 4 * 2 * 4 * 10 * 10,
    ),
    "lfm2": ({"full_attn_idxs": [1, 4], "conv_L_cache": 3}, 200 * LAYER + 4 * 2 * 40 * 2),
    "kimi": (
        LATENT | {"linear_attn_config": {"full_attn_layers": [6], "num_heads": 2, "head_dim": 3}},
        100 * 30 + 5 * 2 * 2 * 3 * 3,
    ),
    "searched blocks": (
        {
            "block_configs": [block(n_heads_in_group=4), block(n_heads_in_group=1, window_length=5)]
            + [block(no_op=True), block(replace_with_linear=True)] * 2
        },
        50 * LAYER + 5 * 2 * LAYER,
    ),
    "heads by layer": ({"num_key_value_heads_per_layer": [4, 2, 2, 2, 1, 1]}, 600 * LAYER),
    "narrow values": ({"v_head_dim": 5}, 450 * LAYER),
    "shared": ({"num_kv_shared_layers": 2}, 400 * LAYER),
    "shared in pairs": ({"use_cla": True, "cla_share_factor": 2}, 300 * LAYER),
    "not shared": ({"use_cla": False, "cla_share_factor": 2}, 600 * LAYER),
    "cross-attention": ({"cross_attention_layers": [3]}, 500 * LAYER),
    "longcat": ({"model_type": "longcat_flash", "num_layers": 6} | LATENT, 1200 * 30),
    "mistral": (WINDOW | {"model_type": "mistral"}, 60 * LAYER),
    "qwen2": (WINDOW | {"model_type": "qwen2", "max_window_layers": 2}, 600 * LAYER),
    "qwen2 with windows": (
        WINDOW | {"model_type": "qwen2", "max_window_layers": 2, "use_sliding_window": True},
        240 * LAYER,
    ),
    "gemma2": (WINDOW | {"model_type": "gemma2"}, 330 * LAYER),
    "gemma4": (WINDOW | GLOBAL | {"model_type": "gemma4_text"}, (50 + 150) * LAYER),
    "saved by layer": ({"per_layer_config": {"05": {"head_dim": 30}}}, 800 * LAYER),
    "exaone": (WINDOW | {"sliding_window_pattern": "LLG"}, 240 * LAYER),
    "llama4": ({"model_type": "llama4_text", "attention_chunk_size": 10}, 150 * LAYER),
    "mimo": (
        WINDOW | {"hybrid_layer_pattern": [0, 1, 1] * 2, "swa_num_key_value_heads": 4},
        280 * LAYER,
    ),
    "indexer": (LATENT | {"index_head_dim": 128}, 600 * (30 + 132)),
    "shared indexer": (
        LATENT | {"index_head_dim": 128, "indexer_types": ["full", "shared", "shared"] * 2},
        600 * 30 + 200 * 132,
    ),
    "sparse heads": ({"sparse_attention_config": {"sparse_index_dim": 7}}, 600 * (LAYER + 14)),
    "compressed": (
        WINDOW
        | {"num_key_value_heads": 1, "index_head_dim": 3, "compress_ratios": [0, 4, 50] * 2 + [0]},
        2 * (25 * 26 + 2 * 20) + 6 * 10 * 20,
    ),
    "quantised cache": (
        {"quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}},
        300 * LAYER,
    ),
}


@pytest.fixture
def read(tmp_path):
    def model(keys, **given):
        (tmp_path / "config.json").write_text(json.dumps(BASE | keys))
        return read_model(tmp_path, **given)

    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_a_request(read, family):
    keys, expected = FAMILIES[family]
    model = read(keys)
    assert model.cache_bytes(100) == expected
    assert not [note for note in model.assumptions if "not understood" in note]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer_types": ["novel"] * 6}, '"novel" in layer_types is not understood'),
        ({"hybrid_override_pattern": "M*M*MX"}, '"X" in hybrid_override_pattern'),
        ({"kv_reuse_group": [[1, 2]]}, "kv_reuse_group is not understood"),
        ({"total_ut_steps": 4}, "total_ut_steps is not understood"),
        ({"layer_types": ["full_attention"]}, "1 entries for 6 layers"),
        ({"model_type": "mamba2"}, "no layer of this model keeps a KV cache"),
    ],
)
def test_an_unknown_layout_is_refused_unless_the_layers_are_given(read, keys, message):
    with pytest.raises(FileError, match=message):
        read(keys)
    assert read(keys, layers=2).token_bytes == 2 * LAYER


def test_an_unknown_key_is_named(read):
    model = read({"kv_sharing_factor": 2, "attention_dropout": 0.1, "moe_layers": [1]})
    assert model.assumptions == (
        "These keys are not understood, and may change the cache: kv_sharing_factor.",
    )


def test_a_wrong_value_never_gives_a_traceback(read):
    chance = random.Random(0)
    values = [None, 0, -1, 2.5, 1e300, True, "", "x", [], [[]] * 6, [{}] * 6, [0] * 6, {"0": 1}]
    for keys, _ in [*FAMILIES.values()] * 30:
        with suppress(FileError):
            model = read(keys | {chance.choice([*keys, *BASE]): chance.choice(values)})
            assert model.token_bytes > 0


def test_windows_and_state_set_what_moves_and_what_is_held():
    model = Model(2, dtype="int8", parts=(Cache(1, 1, 1), Cache(1, 1, 10, window=8)), state_bytes=5)
    result = simulate(Trace([0], 100, 20), model, bandwidth=1e6, decode_memory=205)
    assert (result.links[0].bytes, result.peak_memory) == (185, 205)
    assert result.memory_held()[1].tolist() == [205, 0]
    assert simulate(Trace([0], 100, 21), model, decode_memory=205).requests.too_large.all()


def test_the_parts_are_printed(read, tmp_path, capsys):
    read(FAMILIES["compressed"][0])
    (tmp_path / "trace").write_text("time,input_tokens,output_tokens\n0,100,2\n")
    arguments = "simulate", "serving", tmp_path / "trace", "--model", tmp_path
    assert "x 10 / 50, bfloat16), and 1.172 KiB per request" in call(capsys, *arguments)[1]
    model = json.loads(call(capsys, *arguments, "--json")[1])["setup"]["model"]
    assert [part["compression"] for part in model["parts"]] == [4, 4, 50]


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="the configs are not here")
@pytest.mark.parametrize(
    ("name", "growing", "windowed"),
    [
        ("Qwen3-VL-8B-Instruct", 36 * 2 * 8 * 128 * 2, 0),
        ("Qwen3.5-35B-A3B", 10 * 2 * 2 * 256 * 2, 0),
        ("MiMo-V2-Flash", 9 * 4 * 320 * 2, 39 * 8 * 320 * 2),
        ("DeepSeek-V3", 61 * 576 * 2, 0),
        ("DeepSeek-V3.2", 61 * (576 * 2 + 132), 0),
        ("DeepSeek-V4-Flash", 21 * 640 * 2 // 4 + 20 * 512 * 2 // 128, 0),
        ("gemma-4-26B-A4B", 5 * 2 * 2 * 512 * 2, 25 * 2 * 8 * 256 * 2),
        ("Llama-4-Scout-17B-16E-Instruct", 12 * 2 * 8 * 128 * 2, 36 * 2 * 8 * 128 * 2),
        ("Kimi-K3", 24 * 576 * 2, 0),
        ("Llama-3_3-Nemotron-Super-49B-v1", 49 * 2 * 8 * 128 * 2, 0),
        ("Nemotron-H-56B-Base-8K", 10 * 2 * 8 * 128 * 2, 0),
    ],
)
def test_real_models(name, growing, windowed):
    model = read_model(*CONFIGS.glob(f"*--{name}.json"))
    assert (model.token_bytes, model.assumptions) == (growing + windowed, ())
    assert model.cache_bytes(2**17) - model.cache_bytes(2**16) == growing * 2**16
