"""Puts a frozen backbone in front of the feature cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.data.feature_cache import CachedFeatures, FeatureCache, weights_digest
from osic_jax.data.records import ImageSource
from osic_jax.devices import compiled
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, OSICConfig
from osic_jax.model.parameters import Blueprint
from osic_jax.model.paths import BACKBONE


def extraction_batch_size() -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    return 4 if jax.default_backend() == "cpu" else 32


def extractor(blueprint: Blueprint[OSIC]) -> Any:
    """A compiled `extract(params, pixels) -> features`."""
    return compiled(lambda params, pixels: blueprint.bind(params).features(pixels))


def cached_features(
    config: OSICConfig, compute: Compute, params: Mapping[str, Any], images: Sequence[ImageSource], view: int = 0
) -> CachedFeatures | None:
    """The features of `images`, extracted on one device if they are new. None if they don't fit the disk."""
    weights = {name: np.asarray(value) for name, value in BACKBONE.select(params).items()}
    identity = repr((weights_digest(weights), config.backbone, compute.dtype, compute.bfloat16_products))
    blueprint = Blueprint(lambda rngs: OSIC(config, compute, rngs=rngs))
    on_device = jax.device_put(weights, jax.local_devices()[0])
    extract = extractor(blueprint)
    backbone = config.backbone
    cache = FeatureCache(identity, config.feature_shapes, backbone.image_size, backbone.resize_filter, view)
    return cache.fill(images, lambda pixels: extract(on_device, pixels), extraction_batch_size())
