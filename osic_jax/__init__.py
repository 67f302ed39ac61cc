"""OSIC, the one-stage image captioner, in JAX and Flax.

The names in `__all__` are the public interface. Modules inside the package may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from osic_jax.captioner import Captioner
    from osic_jax.config import load_config
    from osic_jax.data.records import Example, ImageSource
    from osic_jax.errors import OsicError
    from osic_jax.inference.search import Sampling
    from osic_jax.metrics.cider import CiderD
    from osic_jax.metrics.extra import ExtraMetrics
    from osic_jax.model.ddr import DDR
    from osic_jax.model.decoder import Decoder
    from osic_jax.model.dmse import DMSE
    from osic_jax.model.inputs import ModelInput
    from osic_jax.model.osic import OSIC, OSICConfig
    from osic_jax.pretrained.dinov2.model import Dinov2, Dinov2Config
    from osic_jax.pretrained.family import BackboneFamily
    from osic_jax.pretrained.swin.model import Swin, SwinConfig
    from osic_jax.training.objectives.base import Objective
    from osic_jax.training.objectives.scst import SelfCritical
    from osic_jax.training.objectives.xe import CrossEntropy
    from osic_jax.workflows.evaluate import evaluate
    from osic_jax.workflows.train import train

# Imported on first use, so that `osic --help` and loader workers don't wait for JAX.
_HOMES = {
    "captioner": ["Captioner"],
    "inference.search": ["Sampling"],
    "pretrained.family": ["BackboneFamily"],
    "data.records": ["Example", "ImageSource"],
    "config": ["load_config"],
    "errors": ["OsicError"],
    "workflows.evaluate": ["evaluate"],
    "metrics.cider": ["CiderD"],
    "metrics.extra": ["ExtraMetrics"],
    "model.ddr": ["DDR"],
    "model.decoder": ["Decoder"],
    "pretrained.dinov2.model": ["Dinov2", "Dinov2Config"],
    "model.dmse": ["DMSE"],
    "model.osic": ["OSIC", "OSICConfig"],
    "pretrained.swin.model": ["Swin", "SwinConfig"],
    "training.objectives": ["CrossEntropy", "Objective", "SelfCritical"],
    "model.inputs": ["ModelInput"],
    "workflows.train": ["train"],
}
__all__ = [
    "DDR", "DMSE", "OSIC", "BackboneFamily", "Captioner", "CiderD", "CrossEntropy", "Decoder", "Dinov2", "Dinov2Config",
    "Example", "ExtraMetrics", "ImageSource", "ModelInput", "OSICConfig", "Objective", "OsicError", "Sampling",
    "SelfCritical", "Swin", "SwinConfig", "evaluate", "load_config", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
