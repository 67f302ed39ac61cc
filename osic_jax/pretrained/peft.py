"""LoRA adapters as PEFT stores them.

PEFT has a pair of matrices for each of transformers' linear maps, and one of ours may span several, as queries, keys
and values do. Their pairs then lie side by side in one wider term. Where we have no LoRA, as in the tower, a pair is
merged into the weights.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.pretrained.family import LoraSites
from osic_jax.pretrained.hub import fetch_if_there, is_cached
from osic_jax.pretrained.locate import ADAPTER_CONFIG, has_cached_weights, has_weights
from osic_jax.pretrained.reading import opened_tensors
from osic_jax.pretrained.settings import choice, count, positive, read_settings

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# The settings that we obey, or that say only how it was trained. Any other that is in use changes what it computes.
_KNOWN = {"peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "base_model_name_or_path"}
_KNOWN |= {"revision", "task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "eva_config"}
_KNOWN |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_KNOWN |= {"megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"}
_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base model's weights.


class Pair(NamedTuple):
    """It adds `x @ down @ up`. PEFT's scale is in `up`."""

    down: Float[np.ndarray, "inputs rank"]
    up: Float[np.ndarray, "rank outputs"]


class Adapter(NamedTuple):
    folder: Path
    base: str
    pairs: dict[str, Pair]  # By the name of transformers' module.

    def error(self, what: str) -> OsicError:
        return OsicError(f"The adapter in {self.folder} doesn't fit {self.base}: {what}.")


def is_adapter_on_the_hub(name: str) -> bool:
    """Needs no network once a model's or an adapter's files are in the cache."""
    if is_cached(name, ADAPTER_CONFIG) or has_cached_weights(name):
        return is_cached(name, ADAPTER_CONFIG)
    return bool(fetch_if_there(name, ADAPTER_CONFIG))


def read_adapter(folder: Path) -> Adapter:
    settings = read_settings(folder / ADAPTER_CONFIG)
    try:
        choice(settings, "peft_type", "LORA")
        choice(settings, "bias", "none")
        choice(settings, "init_lora_weights", *_STARTS)
        if unknown := sorted(name for name, value in settings.items() if value and name not in _KNOWN):
            raise OsicError(f"It uses {unknown[0]!r:.80}, and only plain LoRA and rsLoRA load.")
        rank = count(settings, "r", 8)
        scale = positive(settings, "lora_alpha", 8) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise OsicError(f"It has no {ADAPTER_WEIGHTS}, and pickled weights (.bin) are never loaded.")
        return Adapter(folder, _base(folder, settings), _read_pairs(folder / ADAPTER_WEIGHTS, rank, scale))
    except OsicError as error:
        raise OsicError(
            f"The PEFT adapter in {folder} can't be loaded. {error}\n"
            "PEFT's merge_and_unload() makes a whole model of any adapter, which you can save to a new folder."
        ) from error


def _base(folder: Path, settings: Mapping[str, Any]) -> str:
    if has_weights(folder):
        return str(folder)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (name and isinstance(name, str)):
        raise OsicError("It names no base model. Set its base_model_name_or_path to a hub id or a folder.")
    return f"{name}@{revision}" if revision and not expand_home(name).is_dir() else name


def _read_pairs(file: Path, rank: int, scale: float) -> dict[str, Pair]:
    pairs = {}
    with opened_tensors(str(file), [file]) as tensors:
        if others := [name for name in tensors.left if not _TENSOR.fullmatch(name)]:
            raise OsicError(f"It holds {others[0]!r:.200}, which is not LoRA on a linear layer.")
        for module in dict.fromkeys(_TENSOR.sub(r"\1", name) for name in list(tensors.left)):
            down, up = (tensors.take(f"base_model.model.{module}.lora_{half}.weight", 2).T for half in "AB")
            if not down.shape[1] == len(up) == rank or not (np.isfinite(down).all() and np.isfinite(up).all()):
                raise OsicError(f"Its matrices for {module!r:.200} are not finite, or not of rank {rank}.")
            pairs[module] = Pair(down, up * scale)
    if not pairs:
        raise OsicError("It holds no tensors.")
    return pairs


def _joined(adapter: Adapter, modules: Mapping[str, int]) -> list[Pair]:
    """Returns the modules' pairs, each as wide as all their outputs. Those that share their `down` become one."""
    pairs: dict[bytes, Pair] = {}
    start = 0
    for module, outputs in modules.items():
        if pair := adapter.pairs.get(module):
            if pair.up.shape[1] != outputs:
                raise adapter.error(f"{module} has {outputs} outputs, not {pair.up.shape[1]}")
            blank = Pair(pair.down, np.zeros((len(pair.up), sum(modules.values())), np.float32))
            pairs.setdefault(pair.down.tobytes(), blank).up[:, start : start + outputs] = pair.up
        start += outputs
    return list(pairs.values())


def lora_rank(adapter: Adapter, sites: LoraSites) -> int:
    """Returns the rank that our LoRA needs to hold the adapter."""
    spans = (modules for layers in sites.values() for modules in layers)
    return max(sum(len(pair.up) for pair in _joined(adapter, modules)) for modules in spans)


def lora_weights(adapter: Adapter, sites: LoraSites, shapes: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns our LoRA's parameters. The rank that is left over starts as new LoRA does, so that it can train."""
    rng = np.random.default_rng(0)
    weights: dict[str, np.ndarray] = {}
    for path, layers in sites.items():
        down_shape, up_shape = shapes[f"{path}.lora_a"].shape, shapes[f"{path}.lora_b"].shape
        inputs = down_shape[-2]
        down = (math.sqrt(6 / inputs) * rng.uniform(-1, 1, (len(layers), *down_shape[-2:]))).astype(np.float32)
        up = np.zeros((len(layers), *up_shape[-2:]), np.float32)
        for layer, modules in enumerate(layers):
            used = 0
            for pair in _joined(adapter, modules):
                if len(pair.down) != inputs:
                    raise adapter.error(f"{next(iter(modules))} has {inputs} inputs, not {len(pair.down)}")
                ranks = slice(used, used + len(pair.up))
                down[layer, :, ranks], up[layer, ranks] = pair
                used = ranks.stop
        weights |= {f"{path}.lora_a": down.reshape(down_shape), f"{path}.lora_b": up.reshape(up_shape)}
    return weights


def pairs_to_merge(adapter: Adapter, sites: LoraSites) -> dict[str, Pair]:
    """Returns the pairs that our LoRA has no place for, by the name of their base's tensor."""
    held = {module for layers in sites.values() for modules in layers for module in modules}
    return {f"{module}.weight": pair for module, pair in adapter.pairs.items() if module not in held}


def as_peft(params: Mapping[str, np.ndarray], sites: LoraSites, base: str) -> tuple[str, dict[str, np.ndarray]]:
    """Returns the text of an adapter's config, and its tensors, for our LoRA's parameters."""
    tensors = {}
    for path, layers in sites.items():
        downs, ups = (params[f"{path}.lora_{half}"] for half in "ab")
        downs, ups = (x.reshape(len(layers), *x.shape[-2:]) for x in (downs, ups))
        for modules, down, up in zip(layers, downs, ups, strict=True):
            for module, part in zip(modules, np.split(up, np.cumsum(list(modules.values()))[:-1], axis=1), strict=True):
                tensors[f"base_model.model.{module}.lora_A.weight"] = down.T
                tensors[f"base_model.model.{module}.lora_B.weight"] = part.T
    # As a pattern, since the tower has modules of the same last names.
    patterns = dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(_TENSOR.sub(r"\1", name))) for name in tensors)
    name, _, revision = (base, "", "") if expand_home(base).is_dir() else base.partition("@")
    settings: dict[str, Any] = {"peft_type": "LORA", "base_model_name_or_path": name, "revision": revision or None}
    rank = ups.shape[1]
    settings |= {"r": rank, "lora_alpha": rank, "target_modules": "|".join(patterns), "inference_mode": True}
    return json.dumps(settings, indent=1) + "\n", tensors
