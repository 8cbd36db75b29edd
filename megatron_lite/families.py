"""The model families as data, and the way between a Hugging Face `config.json` and an Architecture.

Both transformers 4's spelling (`rope_theta`, `rope_scaling`) and 5's (`rope_parameters`) are read. A field that is
neither implemented nor known to leave the model's output alone is refused. This module does not import torch.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_lite.architecture import Architecture, RopeScaling
from megatron_lite.errors import UserError, suggest
from megatron_lite.files import read_text

Config = dict[str, Any]


class Family(NamedTuple):
    model_type: str
    # Architecture fields that make the family what it is.
    traits: dict[str, Any]
    # Those of its released models, for a new model that names no others.
    usual: dict[str, Any]


FAMILIES = {
    "llama": Family("llama", {}, {"norm_epsilon": 1e-6, "max_positions": 2048}),
    "llama2": Family("llama", {}, {}),
    "llama3": Family("llama", {}, {"rope_theta": 5e5, "max_positions": 8192}),
    "codellama": Family("llama", {}, {"rope_theta": 1e6, "max_positions": 16384}),
    "mistral": Family("mistral", {}, {"window": 4096, "max_positions": 32768}),
    "gemma": Family(
        "gemma",
        {"norm_style": "gemma", "scale_embeddings": True},
        {"activation": "gelu_tanh", "tied_embeddings": True, "norm_epsilon": 1e-6, "max_positions": 8192},
    ),
    "qwen2": Family("qwen2", {"qkv_bias": True}, {"norm_epsilon": 1e-6, "rope_theta": 1e6, "max_positions": 32768}),
    "qwen3": Family("qwen3", {"qk_norm": "head"}, {"norm_epsilon": 1e-6, "rope_theta": 1e6, "max_positions": 32768}),
    "olmo2": Family(
        "olmo2",
        {"qk_norm": "all", "norm_after": True, "norm_style": "olmo2"},
        {"norm_epsilon": 1e-6, "rope_theta": 5e5},
    ),
}

# What transformers assumes for a field that config.json leaves out. A model type takes no other optional field.
_COMMON_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rope_theta": 10_000.0,
    "rope_scaling": None,
    "rope_parameters": None,
}
_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_DEFAULTS: dict[str, Config] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "gemma": {
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_activation": None,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "olmo2": {"rms_norm_eps": 1e-5},
}
_REQUIRED = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_CONFIG_NAMES = {
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tied_embeddings": "tie_word_embeddings",
}
_ROPE_NAMES = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_positions": "original_max_position_embeddings",
}
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu": "relu", "linear": "linear"}
_ACTIVATION_ALIASES = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}

# Bookkeeping, and settings of generation or of training. None of them changes the logits of given weights.
_INERT = frozenset(
    """model_type architectures dtype torch_dtype use_cache initializer_range attention_dropout pretraining_tp
    tokenizer_class max_sequence_length model_max_length is_llama_config attn_implementation gradient_checkpointing
    return_dict output_attentions output_hidden_states output_past id2label label2id chunk_size_feed_forward
    task_specific_params finetuning_task tie_encoder_decoder is_decoder keys_to_ignore_at_inference max_length
    min_length max_new_tokens do_sample num_beams num_beam_groups num_return_sequences temperature top_k top_p
    typical_p repetition_penalty length_penalty diversity_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    early_stopping cache_implementation bad_words_ids suppress_tokens begin_suppress_tokens output_scores
    return_dict_in_generate remove_invalid_values exponential_decay_length_penalty encoder_repetition_penalty
    epsilon_cutoff eta_cutoff prefix problem_type num_labels torchscript use_bfloat16 name_or_path model_name
    seq_length max_seq_length use_flash_attn use_flash_attention_2""".split()  # noqa: SIM905
)
_INERT_PREFIXES = ("_", "transformers", "unsloth_")
_INERT_SUFFIXES = ("_token_id", "_version")
_NEUTRAL_VALUES = {"partial_rotary_factor": 1.0, "is_causal": True}


def find_family(name: str) -> Family:
    if name not in FAMILIES:
        raise UserError(f"there is no model family {name!r}. {suggest(name, FAMILIES)}")
    return FAMILIES[name]


def check_family(architecture: Architecture, name: str) -> None:
    """Refuse a family name that contradicts the model. The Llama generations stand in for each other."""
    if find_family(name).model_type != find_family(architecture.family).model_type:
        raise UserError(f"the model is a {architecture.family}, not a {name}. Name it {architecture.family}.")


def new_architecture(family: str, **fields: Any) -> Architecture:
    """A model of this family and shape. `kv_heads` defaults to `heads`, and `head_size` to `hidden_size / heads`."""
    found = find_family(family)
    fields = {"family": family} | found.traits | found.usual | fields
    if isinstance(heads := fields.get("heads"), int) and isinstance(fields.get("hidden_size"), int) and heads > 0:
        fields = {"kv_heads": heads, "head_size": fields["hidden_size"] // heads} | fields
    return _validated(fields, {})


def _validated(fields: dict[str, Any], names: dict[str, str]) -> Architecture:
    """`names` gives the words under which the user knows the fields."""
    try:
        architecture = msgspec.convert(msgspec.to_builtins(fields), Architecture)
    except msgspec.ValidationError as error:
        # Either "problem - at `$.field`" from msgspec, or "field: problem" from Architecture's own checks.
        problem, _, field = str(error).rstrip("`").partition(" - at `$.")
        if not field:
            field, _, problem = problem.rpartition(": ")
        raise UserError(f"{names.get(field, field) or 'the model'}: {problem}.") from None
    numbers = {
        field: getattr(architecture, field) for field in ("max_positions", "norm_epsilon", "rope_theta", "window")
    }
    numbers["the RoPE factor"] = architecture.rope_scaling and architecture.rope_scaling.factor
    for field, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{names.get(field, field)} must be positive, not {value}.")
    return architecture


def read_config(path: Path) -> Config:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold one JSON object.")
    return config


def read_architecture(path: Path, family: str | None = None) -> Architecture:
    """The model that a `config.json` describes."""
    config = read_config(path)
    try:
        return architecture_from_config(config, family)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def architecture_from_config(config: Config, family: str | None = None) -> Architecture:
    """The family is detected unless it is named."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _DEFAULTS:
        raise UserError(f"model_type {model_type!r} is not implemented. These are: {', '.join(_DEFAULTS)}.")
    defaults = _COMMON_DEFAULTS | _DEFAULTS[model_type]
    _refuse_unimplemented(config, model_type, {*defaults, *_REQUIRED})
    config = defaults | config
    for name in _REQUIRED:
        if type(config.get(name)) is not int or config[name] < 1:
            raise UserError(f"{name} must be a positive whole number, not {config.get(name)!r}.")
    fields = {field: config[name] for field, name in _CONFIG_NAMES.items()}
    if fields["kv_heads"] is None:
        fields["kv_heads"] = fields["heads"]
    if fields["head_size"] is None:
        fields["head_size"] = fields["hidden_size"] // fields["heads"]
    fields |= {"family": model_type, "activation": _activation(config)} | FAMILIES[model_type].traits
    fields |= _rope(config) | _window(config)
    architecture = _validated(fields, _CONFIG_NAMES | {"window": "sliding_window"})
    architecture = msgspec.structs.replace(architecture, family=detect_family(architecture))
    if family is None:
        return architecture
    check_family(architecture, family)
    return msgspec.structs.replace(architecture, family=family)


def detect_family(architecture: Architecture) -> str:
    """Tell the Llama generations apart. They compute alike, so the name is only a label."""
    if FAMILIES[architecture.family].model_type != "llama":
        return architecture.family
    if architecture.rope_theta == 5e5 or (architecture.rope_scaling and architecture.rope_scaling.kind == "llama3"):
        return "llama3"
    if architecture.rope_theta == 1e6:
        return "codellama"
    return "llama" if architecture.norm_epsilon == 1e-6 and architecture.max_positions <= 2048 else "llama2"


def _refuse_unimplemented(config: Config, model_type: str, implemented: set[str]) -> None:
    expected = _model_class(model_type)
    if config.get("architectures") not in (None, [], [expected], [expected.replace("Llama", "LLaMA")]):
        raise UserError(f"the architecture {config['architectures']!r} is not implemented, only {expected}.")
    for name, value in config.items():
        if name in implemented or name in _INERT or name.startswith(_INERT_PREFIXES) or name.endswith(_INERT_SUFFIXES):
            continue
        neutral: tuple[object, ...] = (
            (_NEUTRAL_VALUES[name], None) if name in _NEUTRAL_VALUES else (None, False, {}, [])
        )
        if value not in neutral:
            raise UserError(
                f"the field {name!r} = {json.dumps(value)[:80]} is not implemented for {model_type}. "
                "If you know that it does not change what the model computes, delete it from config.json."
            )


def _model_class(model_type: str) -> str:
    return f"{model_type.capitalize()}ForCausalLM"


def _activation(config: Config) -> str:
    name = _ACTIVATION_ALIASES.get(str(config["hidden_act"]), config["hidden_act"])
    if config["model_type"] == "gemma":
        # The released configs say `gelu` and mean its tanh form.
        name = "gelu_pytorch_tanh" if name == "gelu" else name
        if config["hidden_activation"] not in (None, name):
            raise UserError(f"hidden_activation {config['hidden_activation']!r} contradicts hidden_act. Keep one.")
    for activation, spelling in _ACTIVATIONS.items():
        if spelling == name:
            return activation
    raise UserError(f"hidden_act {name!r} is not implemented. These are: {', '.join(_ACTIVATIONS.values())}.")


def _rope(config: Config) -> dict[str, Any]:
    given = config["rope_scaling"] or config["rope_parameters"] or {}
    if not isinstance(given, dict):
        raise UserError(f"rope_scaling and rope_parameters must be objects, not {given!r}.")
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise UserError(f"rope_type {kind!r} is not implemented. These are: default, linear, llama3.")
    needed = {"default": {}, "linear": {"factor": "factor"}, "llama3": _ROPE_NAMES}[kind]
    for name, value in given.items():
        known = name in ("rope_type", "type", "rope_theta", "original_max_position_embeddings", *needed.values())
        if not known and value not in (None, _NEUTRAL_VALUES.get(name)):
            raise UserError(f"the RoPE field {name!r} is not implemented for rope_type {kind!r}.")
    implied = {
        "rope_theta": config["rope_theta"],
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    given = implied | given
    if missing := [name for name in needed.values() if name not in given]:
        raise UserError(f"rope_type {kind!r} needs the field {missing[0]!r}.")
    scaling = {"kind": kind} | {field: given[name] for field, name in needed.items()}
    return {"rope_theta": given["rope_theta"], "rope_scaling": None if kind == "default" else scaling}


def _window(config: Config) -> dict[str, Any]:
    if config["model_type"] == "mistral":
        return {"window": config["sliding_window"]}
    if "use_sliding_window" not in _DEFAULTS[config["model_type"]]:
        return {}
    layers, first, types = config["num_hidden_layers"], config["max_window_layers"], config["layer_types"]
    window = config["sliding_window"] if config["use_sliding_window"] else None
    if types is not None:
        first = types.count("full_attention") if isinstance(types, list) else 0
        if types != _layer_types(layers, first) or (window is None and first < layers):
            raise UserError("layer_types is implemented only as full layers followed by layers with a sliding_window.")
    if window is None:
        return {}
    if not isinstance(first, int):
        raise UserError(f"max_window_layers must be a whole number, not {first!r}.")
    return {"window": window, "first_window_layer": max(first, 0)} if first < layers else {}


def _layer_types(layers: int, first_window_layer: int) -> list[str]:
    return ["full_attention" if layer < first_window_layer else "sliding_attention" for layer in range(layers)]


def differences(ours: Architecture, theirs: Architecture) -> dict[str, tuple[Any, Any]]:
    """The fields in which two models compute differently. The family is only a label, so it is left out."""
    pairs = {field: (getattr(ours, field), getattr(theirs, field)) for field in Architecture.__struct_fields__}
    return {field: pair for field, pair in pairs.items() if field != "family" and pair[0] != pair[1]}


def config_from_architecture(architecture: Architecture, original: Config | None = None) -> Config:
    """A `config.json` that transformers 4 and 5 both read. Token ids and the like are kept from `original`."""
    if architecture.window and architecture.window >= architecture.max_positions and not _takes_window(architecture):
        architecture = msgspec.structs.replace(architecture, window=None, first_window_layer=0)
    model_type = find_family(architecture.family).model_type
    if model_type == "llama" and (architecture.window or architecture.hidden_size % architecture.heads):
        # transformers' Llama takes neither. Its Mistral does, and is otherwise the same model.
        model_type = "mistral"
    described = {name for defaults in (_COMMON_DEFAULTS, *_DEFAULTS.values()) for name in defaults}
    config = {name: value for name, value in (original or {}).items() if name not in described}
    config |= {"architectures": [_model_class(model_type)], "model_type": model_type}
    config |= {name: getattr(architecture, field) for field, name in _CONFIG_NAMES.items()}
    config |= {"hidden_act": _ACTIVATIONS[architecture.activation], "rope_theta": architecture.rope_theta}
    config["rope_scaling"] = architecture.rope_scaling and _rope_config(architecture.rope_scaling)
    if "sliding_window" in _DEFAULTS[model_type]:
        config["sliding_window"] = architecture.window
    if "use_sliding_window" in _DEFAULTS[model_type]:
        config["use_sliding_window"] = architecture.window is not None
        config["max_window_layers"] = architecture.first_window_layer if architecture.window else architecture.layers
    if lost := differences(architecture, architecture_from_config(config)):
        listed = ", ".join(f"{field} = {ours!r}" for field, (ours, _) in lost.items())
        raise UserError(f"transformers' {_model_class(model_type)} cannot express {listed}.")
    return config


def _takes_window(architecture: Architecture) -> bool:
    return "sliding_window" in _DEFAULTS[find_family(architecture.family).model_type]


def _rope_config(scaling: RopeScaling) -> Config:
    names = _ROPE_NAMES if scaling.kind == "llama3" else {"factor": "factor"}
    return {"rope_type": scaling.kind} | {name: getattr(scaling, field) for field, name in names.items()}
