"""Composer's `parallelism_config`, `fsdp_config` and `tp_config`, as the keys that mean the same here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ...utils.errors import ConfigError, at, require, warn
from ...utils.validation import validate_arguments
from ..schema import Config

__all__ = ["with_native_parallelism"]

_KEYS = ("parallelism_config", "fsdp_config", "tp_config")

# These steer PyTorch's wrapper or its files. XLA and the checkpoints here need none of them.
_WITHOUT_EFFECT = {
    *("activation_checkpointing_reentrant", "auto_wrap", "backward_prefetch", "backward_prefetch_limit"),
    *("forward_prefetch", "forward_prefetch_limit", "ignored_modules", "keep_low_precision_grads"),
    *("limit_all_gathers", "load_monolith_rank0_only", "load_planner", "mixed_precision", "process_group"),
    *("save_planner", "sharded_ckpt_prefix_dir", "state_dict_type", "sync_module_states"),
    *("te_checkpoint_wrapper", "te_shard_fp8_weight", "use_orig_params", "verbose"),
}


@dataclass(frozen=True)
class _Sections:
    fsdp: Any = None
    tp: Any = None

    renamed = {"fsdp_config": "fsdp", "tp_config": "tp"}  # noqa: RUF012


@dataclass(frozen=True)
class _FSDP:
    sharding_strategy: Literal["NO_SHARD", "SHARD_GRAD_OP", "FULL_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"] = (
        "FULL_SHARD"
    )
    data_parallel_shard_degree: int = -1
    data_parallel_replicate_degree: int | None = None
    activation_checkpointing: bool = False
    activation_cpu_offload: bool = False
    cpu_offload: bool = False

    def axes(self) -> dict[str, Any]:
        strategy, shards, replicas = (
            self.sharding_strategy,
            self.data_parallel_shard_degree,
            self.data_parallel_replicate_degree,
        )
        require(
            not self.cpu_offload, "cpu_offload", "of weights is not implemented, as in Composer. Shard them further."
        )
        if strategy == "NO_SHARD":
            return {"replicas": -1 if -1 in (shards, replicas) else shards * (replicas or 1), "fsdp": 1}
        resharding = {"reshard_after_forward": strategy in ("FULL_SHARD", "HYBRID_SHARD")}
        if "HYBRID" in strategy and replicas is None:
            return {"replicas": -1, "fsdp": "host" if shards == -1 else shards} | resharding
        return {"replicas": replicas or 1, "fsdp": shards} | resharding


@dataclass(frozen=True)
class _TP:
    tensor_parallel_degree: int = 1
    layer_plan: Mapping[str, Any] | None = field(default=None)

    def axes(self) -> dict[str, Any]:
        # Composer's paths start at its wrapper.
        plan = {path.removeprefix("module."): style for path, style in (self.layer_plan or {}).items()}
        return {"tensor": self.tensor_parallel_degree, "layer_plan": plan}


def with_native_parallelism(config: Config) -> Config:
    given = [key for key in _KEYS if getattr(config, key) is not None]
    if not given:
        return config
    require(not config.parallelism, given[0], "and parallelism both set the layout. Keep one.")
    with at("parallelism_config"):
        sections = validate_arguments(_Sections, config.parallelism_config or {})
    paths = {name: ("parallelism_config", name) for name in sections}
    for name, key in (("fsdp", "fsdp_config"), ("tp", "tp_config")):
        if key in given:
            require(sections.get(name) is None, key, f"and parallelism_config.{name} set the same thing. Keep one.")
            sections[name], paths[name] = getattr(config, key), (key,)  # type: ignore[assignment]

    parallelism: dict[str, Any] = {}
    checkpointing = config.activation_checkpointing
    if sections.get("tp") is not None:
        with at(*paths["tp"]):
            parallelism |= _TP(**validate_arguments(_TP, sections["tp"])).axes()
    if sections.get("fsdp") is not None:
        with at(*paths["fsdp"]):
            fsdp = _fsdp(sections["fsdp"])
            parallelism |= fsdp.axes()
        if fsdp.activation_checkpointing or fsdp.activation_cpu_offload:
            asked = "offload" if fsdp.activation_cpu_offload else True
            checkpointing = checkpointing if checkpointing and checkpointing != "auto" else asked
    provenance = config.provenance.rewritten(("parallelism",), config.provenance.place_of((given[0],)))
    changes: dict[str, Any] = {
        "parallelism": parallelism,
        "activation_checkpointing": checkpointing,
        "provenance": provenance,
    }
    return dataclasses.replace(config, **changes, parallelism_config=None, fsdp_config=None, tp_config=None)


def _fsdp(settings: Any) -> _FSDP:
    if not isinstance(settings, Mapping):
        raise ConfigError(f"expected settings such as {{sharding_strategy: FULL_SHARD}}, not {settings!r}.")
    if unused := sorted(_WITHOUT_EFFECT & settings.keys()):
        hint = " The key precision sets the types, and weights stay in float32." if "mixed_precision" in unused else ""
        warn(f"These FSDP settings are specific to PyTorch, and have no effect here: {', '.join(unused)}.{hint}")
    kept = {key: value for key, value in settings.items() if key not in _WITHOUT_EFFECT}
    if isinstance(strategy := kept.get("sharding_strategy"), str):
        kept["sharding_strategy"] = strategy.upper()
    return _FSDP(**validate_arguments(_FSDP, kept))
