"""The smallest model that the tests can train, and ways to run and read it."""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

MAIN = [sys.executable, str(Path(__file__).parents[1] / "main.py")]

# Six steps an epoch.
TINY = {
    "data.max_words": 10,
    "model.width": 16,
    "model.heads": 2,
    "model.hidden": 16,
    "model.ddr.layers": 0,
    "model.dmse.enabled": False,
    "model.decoder.layers": 1,
    "train.epochs": 8,
    "train.batch_size": 8,
    "train.learning_rate": 0.02,
    "train.checkpoint_every": 4,
    "train.log_every": 5,
    "train.report": False,
}
TINY_SCST = {"train.epochs": 3, "train.batch_size": 8, "train.checkpoint_every": 4, "train.log_every": 5}
TINY_SCST |= {"scst.sampler": "sample", "scst.samples": 2, "train.validations_per_epoch": 1, "train.report": False}


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def lines_of(workdir):
    """The log, less what depends on the clock."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k not in ("time", "images_per_second")} for line in lines]


def around_steps(set_attribute, call):
    """Has every training step go through `call(step, state, frozen, batch)`."""
    from osic_jax.training.trainer import Trainer

    make = Trainer.__init__

    def wrapping(trainer, *args):
        make(trainer, *args)
        trainer.step = functools.partial(call, trainer.step)

    set_attribute(Trainer, "__init__", wrapping)


def dinov2_tensors(width=8, depth=4, seed=0):
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 26, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 2, 2), "layernorm": (width,)}
    for block in (f"encoder.layer.{i}" for i in range(depth)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        layers |= {f"{block}.norm{i}": (width,) for i in (1, 2)}
        shapes |= {f"{block}.layer_scale{i}.lambda1": (width,) for i in (1, 2)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def write_dinov2(folder, tensors=None):
    folder.mkdir(exist_ok=True)
    settings = {"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(settings | {"patch_size": 2}))
    safetensors.numpy.save_file(tensors or dinov2_tensors(), folder / "model.safetensors")
    return str(folder)
