"""Writes the folder: the search as one ONNX model, its settings and tokenizer, and the code that runs it."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import onnx

from osic_jax.devices import compiled
from osic_jax.errors import OsicError
from osic_jax.files import building_folder, write_json, write_text
from osic_jax.inference.search import SearchOptions, make_search
from osic_jax.model.inputs import ModelInput
from osic_jax.runs.documents import write_trained_on
from osic_jax.runs.export import stored_as
from osic_jax.runs.recipe import Recipe
from osic_jax.text.captions import shown_caption
from osic_jax.text.subwords import Subwords
from osic_jax.workflows.onnx.check import check_folder, trial_pictures
from osic_jax.workflows.onnx.folder import write_code
from osic_jax.workflows.onnx.folder.caption import FORMAT_VERSION, model_digests
from osic_jax.workflows.onnx.graph import Untranslatable
from osic_jax.workflows.onnx.translate import translate

_WEIGHTS = "model.onnx.data"  # Apart from the graph, whose file can't exceed 2 GB.


def _save(model: onnx.ModelProto, folder: Path) -> None:
    # `save_as_external_data` would make a file that only its owner can read, and look for its name in the wrong folder.
    (folder / _WEIGHTS).touch()
    for tensor in model.graph.initializer:
        if np.prod(tensor.dims) > 256:  # Shapes and axes must stay in the graph.
            onnx.external_data_helper.set_external_data(tensor, _WEIGHTS)
    onnx.save_model(model, folder / "model.onnx")


def _fill(folder: Path, recipe: Recipe, weights: Mapping[str, np.ndarray], step: int, dtype: str) -> None:
    whole = make_search(recipe.blueprint().bind, SearchOptions.of(recipe))
    # The graph has one input, the pixels. A compiled program can't call another, so this calls its function.
    search = compiled(lambda params, pixels: whole.__wrapped__(params, ModelInput(pixels=pixels)))
    size = recipe.backbone.image_size
    try:
        _save(translate(search, weights, "pixels", jax.ShapeDtypeStruct((size, size, 3), np.uint8)), folder)
    except Untranslatable as error:
        raise OsicError(f"The model uses {error}, which the ONNX export can't convert. Use --format osic.") from error
    except OsicError as error:  # From a user's component, which ran when the model was opened.
        raise OsicError(f"{error}\nIn an ONNX export the batch size is a symbol: x.shape[0], not len(x).") from error
    about = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "dtype": dtype,
        "sha256": model_digests(folder),
        "image_size": size,
        "resize_filter": recipe.backbone.resize_filter,
        "max_words": recipe.config.data.max_words,
        "sentences": recipe.config.decode.sentences,
        "tokenizer": recipe.tokenizer.to_json(),
    }
    write_json(folder / "onnx.json", about)
    write_trained_on(folder, recipe.trained_on)
    write_code(folder, isinstance(recipe.tokenizer, Subwords))

    pixels = trial_pictures(size)
    decoded = jax.device_get(search(weights, pixels))
    log_probs = decoded.log_probs[:, 0]
    if not np.isfinite(log_probs).all():
        raise OsicError("The model gives no finite scores, so nothing was exported.")
    settings = (recipe.tokenizer, recipe.config.data.max_words, recipe.config.decode.sentences)
    captions = [shown_caption(row, *settings)[0] for row in decoded.tokens[:, 0]]
    check_folder(folder, pixels, list(zip(captions, log_probs, strict=True)))


def write_onnx(
    out: Path, recipe: Recipe, params: Mapping[str, np.ndarray], step: int, dtype: str, card: str = ""
) -> None:
    """`dtype` is how the weights are stored. The model computes in float32."""
    weights = stored_as(dtype, recipe, params)
    with building_folder(out, marker="onnx.json") as partial:
        _fill(partial, recipe, weights, step, dtype)
        if card:
            write_text(partial / "README.md", card)
