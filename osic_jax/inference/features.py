"""A model's inputs for a list of records: a frozen backbone's features from the cache, or else pixels."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from osic_jax.data.feature_cache import CachedFeatures, FeatureCache, extraction_batch_size, weights_digest
from osic_jax.data.pipeline import Inputs, Pixels
from osic_jax.data.records import Record
from osic_jax.data.tiles import count_tiles, list_tiles
from osic_jax.devices import DeviceMesh, compiled
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import BACKBONE
from osic_jax.runs.recipe import Recipe


def pixel_inputs(recipe: Recipe, records: Sequence[Record], views: int = 0, augment: bool = False) -> Inputs:
    resizing = recipe.resizing
    images, grids = list_tiles([record.image for record in records], resizing)
    resize_filter = resizing.filter if resizing.tiles == 1 else "nearest"  # A tile has its size already.
    pixels = [Pixels(images, resizing.size, resize_filter, view, augment) for view in range(1 + views)]
    prompts = recipe.prompts([record.prompt for record in records], grids)
    return Inputs(pixels, prompts, np.cumsum([0, *map(count_tiles, grids)]) if recipe.reads_tiles else None)


class FeatureExtractor:
    """Puts a frozen backbone, on one device, in front of the feature cache."""

    def __init__(self, recipe: Recipe, compute: Compute, params: Mapping[str, Any]) -> None:
        blueprint = recipe.blueprint(compute)
        weights = {name: np.asarray(value) for name, value in blueprint.quantised(BACKBONE.select(params)).items()}
        self._shapes = recipe.model.feature_shapes
        self._identity = repr((weights_digest(weights), recipe.backbone, compute.dtype, compute.bfloat16_products))
        self._weights = jax.device_put(weights, jax.local_devices()[0])
        self._extract = compiled(lambda params, pixels: blueprint.bind(params).features(pixels))

    def __call__(self, pixels: np.ndarray) -> list[Any]:
        return self._extract(self._weights, pixels)

    def cached(self, inputs: Inputs, mesh: DeviceMesh) -> Inputs | None:
        """Returns `inputs` with features for its pixels, or None if those don't fit the disk of some host.

        It extracts those that are new. Every host must call this at the same point.
        """
        features = list(map(self._of_view, inputs.views))
        if mesh.on_any_host(any(each is None for each in features)):
            return None
        return dataclasses.replace(inputs, views=features)

    def _of_view(self, pixels: Pixels) -> CachedFeatures | None:
        cache = FeatureCache(self._identity, self._shapes, pixels.size, pixels.resize_filter, pixels.view)
        return cache.fill(pixels.images, self, extraction_batch_size(pixels.size))
