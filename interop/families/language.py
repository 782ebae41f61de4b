"""Hugging Face's configs of language models as the arguments of ours, and back."""

from collections.abc import Collection, Mapping
from typing import Any

from jcomposer.data.conventions import Conventions
from jcomposer.layers.feed_forward import ACTIVATIONS
from jcomposer.models import GPT2, Bert, BertClassification, Llama
from jcomposer.storage.hub import full_name
from jcomposer.utils.errors import JComposerError

from ..formats.hub import fetch, read_settings
from .family import ModelMatch, Unsupported, refuse_unknown, require_head, require_options
from .labels import label_maps

__all__ = ["FAMILIES", "arguments_for", "config_of", "find_language_model"]

# For each family, the keys that we take, with the values that transformers assumes where a config leaves one out.
_GPT2: dict[str, Any] = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_inner": None, "n_positions": 1024}
_GPT2 |= {"vocab_size": 50257, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}
_GPT2 |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
_BERT: dict[str, Any] = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 768, "vocab_size": 30522}
_BERT |= {"intermediate_size": 3072, "max_position_embeddings": 512, "type_vocab_size": 2, "hidden_act": "gelu"}
_BERT |= {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "layer_norm_eps": 1e-12}
_LLAMA: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096, "vocab_size": 32000}
_LLAMA |= {"num_key_value_heads": None, "head_dim": None, "intermediate_size": 11008, "max_position_embeddings": 2048}
_LLAMA |= {"tie_word_embeddings": False, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6, "attention_dropout": 0.0}
_MISTRAL = _LLAMA | {"num_key_value_heads": 8, "intermediate_size": 14336, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {"num_key_value_heads": 32, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {"vocab_size": 151936}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001}
_KEYS: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2,
    "bert": _BERT,
    "llama": _LLAMA | {"attention_bias": False, "mlp_bias": False},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | _EXPERTS | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128, "attention_bias": False},
}
FAMILIES = tuple(_KEYS)
_OUR_NAMES = {
    **dict.fromkeys(("resid_pdrop", "hidden_dropout_prob"), "dropout"),
    **dict.fromkeys(("attn_pdrop", "attention_probs_dropout_prob", "attention_dropout"), "attn_dropout"),
    "embd_pdrop": "embd_dropout",
}
# Other names that transformers reads, and lets win.
_ALIASES = {
    "gpt2": {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
    | {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    "mixtral": {"num_experts": "num_local_experts"},
}
# The options of which one value is implemented.
_FIXED: dict[str, Any] = {
    "add_cross_attention": False,
    "quantization_config": None,
    "auto_map": None,
    "pruned_heads": {},
    "is_encoder_decoder": False,
    "attention_chunk_size": None,
    "per_layer_config": {},
    "transformers_weights": None,
}
_FIXED_IN: dict[str, dict[str, Any]] = {
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True},
    "bert": {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
}
_FIXED_IN_LLAMAS = {"use_sliding_window": False, "rope_interleaved": False, "router_jitter_noise": 0}
_FIXED_IN_LLAMAS |= {"partial_rotary_factor": 1}
_ROTARY = ("rope_scaling", "rope_parameters", "original_max_position_embeddings", "layer_types")
_UNREAD_IN_QWEN = ("sliding_window", "max_window_layers")  # without use_sliding_window
_DEFAULT_MODELS = {"gpt2": "openai-community/gpt2", "bert": "google-bert/bert-base-uncased"}  # so they need no hub
_BERT_HEADS = ("cls.predictions", "cls.seq_relationship", "bert.pooler", "pooler", "classifier", "qa_outputs")


def find_language_model(config: Mapping[str, Any], names: Collection[str], num_classes: int | None) -> ModelMatch:
    """`names` are those of its weights."""
    if (family := str(config.get("model_type"))) not in _KEYS:
        raise Unsupported(f"is of the type {family}")
    aliases = _ALIASES.get(family, {})
    config = {**config, **{own: config[alias] for alias, own in aliases.items() if alias in config}}
    require_options(config, fixed := _FIXED | _FIXED_IN.get(family, _FIXED_IN_LLAMAS) | {"is_causal": family != "bert"})
    read = [*_KEYS[family], *aliases, "hidden_act", *_ROTARY * (family not in _FIXED_IN)]
    refuse_unknown(config, {*fixed, *read, *_UNREAD_IN_QWEN * family.startswith("qwen")})
    arguments = {_OUR_NAMES.get(key, key): config.get(key, default) for key, default in _KEYS[family].items()}
    for key in ("hidden_act", "activation_function"):
        if key in config and config[key] not in (ACTIVATIONS if key in arguments else ("silu", "swish")):
            raise Unsupported(f"has {key}: {config[key]}")
    architecture = str(next(iter(config.get("architectures") or ()), ""))
    if family == "bert":
        return _bert(config, arguments, architecture, names, num_classes)
    if num_classes or not (architecture.endswith(("ForCausalLM", "Model")) or not architecture):
        raise Unsupported("would need a head for classes" if num_classes else f"is a {architecture}")
    if family == "gpt2":
        return ModelMatch("gpt2", arguments)
    layers = "sliding_attention" if arguments.get("sliding_window") else "full_attention"
    if odd := set(config.get("layer_types") or ()) - {layers}:
        raise Unsupported(f"has layer_types: {min(odd)}")
    arguments |= _rotary(config, arguments["max_position_embeddings"]) | {"model_type": family}
    return ModelMatch("mixtral" if family == "mixtral" else "llama", arguments)


def arguments_for(family: str, config: Mapping[str, Any] | str) -> dict[str, Any]:
    """Those of an untrained model, from its config, or from the name of a `gpt2` or `bert` that has one."""
    if isinstance(config, str):
        is_default = full_name(config) == _DEFAULT_MODELS[family]
        config = {} if is_default else read_settings(fetch(config, weights=False) / "config.json")
    if config.get("model_type", family) != family:
        raise JComposerError(f"describes a {config['model_type']}, and not a {family}.")
    try:
        return find_language_model({**config, "model_type": family, "architectures": ()}, ["cls.predictions."], None)[1]
    except (Unsupported, TypeError) as problem:
        raise JComposerError(f"{problem}, which is not implemented.") from None


def config_of(model: Any, trained: Conventions) -> dict[str, Any] | None:
    """The `config.json` of a built-in language model."""
    if not isinstance(model, GPT2 | Bert | BertClassification | Llama):
        return None
    settings: Any = model.settings  # type: ignore[union-attr]
    family = "gpt2" if isinstance(model, GPT2) else settings.get("model_type", "bert")
    config = {"model_type": family} | {key: settings[_OUR_NAMES.get(key, key)] for key in _KEYS[family]}
    if isinstance(model, BertClassification):
        config |= label_maps(trained, settings["num_labels"]) | {"classifier_dropout": settings["classifier_dropout"]}
        return config | {"architectures": ["BertForSequenceClassification"]}
    if isinstance(model, Llama):  # in the spelling that both transformers 4 and 5 read
        config["rope_scaling"] = settings["rope_scaling"] and dict(settings["rope_scaling"])
    architecture = {"gpt2": "GPT2LMHeadModel", "bert": "BertForMaskedLM"}.get(family, f"{family.title()}ForCausalLM")
    return config | {"architectures": [architecture]}


def _rotary(config: Mapping[str, Any], positions: int) -> dict[str, Any]:
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    require_options(scaling, {"partial_rotary_factor": 1})
    scaling.pop("partial_rotary_factor", None)
    theta = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    if kind not in ("default", "llama3", "linear"):
        raise Unsupported(f"has rope_type: {kind}")
    if kind == "llama3":
        key = "original_max_position_embeddings"
        scaling[key] = config.get(key) or scaling.get(key, positions)
    return theta | {"rope_scaling": None if kind == "default" else {"rope_type": kind, **scaling}}


def _bert(
    config: Mapping[str, Any], arguments: dict[str, Any], architecture: str, names: Collection[str], classes: int | None
) -> ModelMatch:
    heads = [head for head in _BERT_HEADS if any(name.startswith(f"{head}.") for name in names)]
    classifies = architecture == "BertForSequenceClassification" and "classifier" in heads
    own = len(config.get("id2label") or range(config.get("num_labels", 2))) if classifies else None
    if own and classes in (None, own):
        require_head(config, own)
    if not (classes or own):
        if "cls.predictions" in heads:
            return ModelMatch("bert", arguments, unused=tuple(head for head in heads if head != "cls.predictions"))
        if "For" in architecture:
            raise Unsupported(f"is a {architecture}")
    pooler = [head for head in heads if head.endswith("pooler")]
    kept = [*pooler, *["classifier"] * (classifies and classes in (None, own))]
    fresh = ("bert.pooler",) * (not pooler) + ("classifier",) * ("classifier" not in kept)
    arguments |= {"num_labels": classes or own, "classifier_dropout": config.get("classifier_dropout")}
    return ModelMatch("bert_classification", arguments, fresh, tuple(head for head in heads if head not in kept))
