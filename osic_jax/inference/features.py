"""A model's inputs for a list of images: a frozen backbone's features from the cache, or else pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.data.feature_cache import CachedFeatures, FeatureCache, weights_digest
from osic_jax.data.pipeline import Inputs, Pixels
from osic_jax.data.records import ImageSource
from osic_jax.devices import DeviceMesh, compiled
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import BACKBONE
from osic_jax.runs.recipe import Recipe


def extraction_batch_size() -> int:
    """A CPU is fastest while a batch's activations stay in its cache."""
    return 4 if jax.default_backend() == "cpu" else 32


class FeatureExtractor:
    """Puts a frozen backbone, on one device, in front of the feature cache."""

    def __init__(self, recipe: Recipe, compute: Compute, params: Mapping[str, Any]) -> None:
        weights = {name: np.asarray(value) for name, value in BACKBONE.select(params).items()}
        self._model = recipe.model
        self._identity = repr((weights_digest(weights), recipe.backbone, compute.dtype, compute.bfloat16_products))
        self._weights = jax.device_put(weights, jax.local_devices()[0])
        blueprint = recipe.blueprint(compute)
        self._extract = compiled(lambda params, pixels: blueprint.bind(params).features(pixels))

    def __call__(self, pixels: np.ndarray) -> list[Any]:
        return self._extract(self._weights, pixels)

    def cached(self, images: Sequence[ImageSource], view: int = 0) -> CachedFeatures | None:
        """Extracts the features that are new. Returns None if they don't fit the disk."""
        backbone = self._model.backbone
        cache = FeatureCache(
            self._identity, self._model.feature_shapes, backbone.image_size, backbone.resize_filter, view
        )
        return cache.fill(images, self, extraction_batch_size())


def pixel_inputs(recipe: Recipe, images: Sequence[ImageSource], views: int = 0, augment: bool = False) -> Inputs:
    backbone = recipe.backbone
    pixels = [Pixels(images, backbone.image_size, backbone.resize_filter, view, augment) for view in range(1 + views)]
    return Inputs(pixels, *recipe.prompts(len(images)))


def cached_inputs(
    recipe: Recipe, extractor: FeatureExtractor, mesh: DeviceMesh, images: Sequence[ImageSource], views: int = 0
) -> Inputs | None:
    """Returns None if the features don't fit the disk of some host. Every host must call this at the same point."""
    features = [extractor.cached(images, view) for view in range(1 + views)]
    if mesh.on_any_host(any(each is None for each in features)):
        return None
    return Inputs(features, *recipe.prompts(len(images)))
