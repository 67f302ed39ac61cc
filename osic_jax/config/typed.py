"""The checked config that the rest of the package reads, and the rules that span several keys."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from osic_jax.config.components import Component, is_code
from osic_jax.config.keys import Role, in_list
from osic_jax.config.sections import DataOptions, Sections
from osic_jax.config.values import KEYS, OPTIONS, Values, changed, flatten, key_of, nest, parse
from osic_jax.errors import OsicError
from osic_jax.files import expand_home

_PATHS = (
    "data.path",
    "data.images",
    "data.tokenizer",
    "model.backbone.name",
    "model.decoder.name",
    "train.init_from",
    "scst.synonyms",
    "scst.match_model",
)
NAMED_DATA = ("tfds:", "demo:")
_READING = (
    "data.path",
    "data.images",
    "data.format",
    "data.options.",
    "data.image_column",
    "data.caption_column",
    "data.prompt_column",
    "data.encoding",
)
# By the key that holds a component's options: the key that names it, and its kind.
_CODE = {
    "data.options": ("data.format", "reader"),
    "model.backbone.options": ("model.backbone.name", "backbone"),
    "model.embedding.options": ("model.embedding.name", "embedding"),
    "model.ddr.options": ("model.ddr.mode", "refiner"),
    "model.decoder.options": ("model.decoder.name", "decoder"),
    "train.objective_options": ("train.objective", "objective"),
    "train.extra_loss_options": ("train.extra_loss", "extra loss"),
    "train.logger_options": ("train.logger", "logger"),
    "scst.options": ("scst.reward", "reward"),
}
_BUILT_IN_OPTIONS = {("pixel_shuffle", "model.embedding.options.factor")}


def _filled(section: Any, tree: Mapping[str, Any]) -> Any:
    def fill(name: str, value: Any) -> Any:
        if name.endswith("options"):
            return tuple(sorted(value.items()))
        return _filled(getattr(section, name), value) if isinstance(value, dict) else value

    return dataclasses.replace(section, **{name: fill(name, value) for name, value in tree.items()})


def _absolute_in_list(path: str) -> str:
    if not os.path.exists(expand_home(path)):
        return path
    absolute = os.path.abspath(expand_home(path))
    if "," in absolute:
        raise OsicError(
            f"data.extra_train has commas between its paths, so it can't name {absolute}. Give a link to it."
        )
    return absolute


@dataclass(frozen=True)
class Config(Sections):
    explicit: frozenset[str] = field(default=frozenset(), compare=False)  # Keys that the user set, even to a default.
    overridden: frozenset[str] = field(default=frozenset(), compare=False)  # Those of them set outside a file.

    @classmethod
    def of(cls, values: Mapping[str, Any], explicit: Iterable[str] = (), overridden: Iterable[str] = ()) -> Self:
        """A key that is left out takes its default, so a new key's default must keep the old behaviour."""
        return _filled(cls(explicit=frozenset(explicit), overridden=frozenset(overridden)), nest(parse(values)))

    @property
    def values(self) -> Values:
        flat = flatten(dataclasses.asdict(self))
        options = {f"{section}.{name}": value for section in OPTIONS for name, value in flat[section]}
        return {name: flat[name] for name in KEYS} | options

    @property
    def changed(self) -> Values:
        return changed(self.values)

    @property
    def asked_memory(self) -> tuple[bool | None, int | None]:
        """`remat` and `micro_batches`, each None if it is left to the run."""
        return (
            self.train.remat if "train.remat" in self.explicit else None,
            self.train.micro_batches if "train.micro_batches" in self.explicit else None,
        )

    def updated(self, values: Mapping[str, Any]) -> Self:
        return self.of(self.values | dict(values), self.explicit, self.overridden)

    def for_use(self, overrides: Mapping[str, Any]) -> Self:
        """With changes that leave the trained model as it is."""
        values = self.values
        for name in overrides.keys() - {"model.decoder.prompt"}:
            if key_of(name).role in (Role.SHAPE, Role.TEXT) or not name.startswith(("data.", "decode.")):
                raise OsicError(f"{name} was settled in training. Here only data.* and decode.* keys can change.")
        if overrides.get("data.format", self.data.format) != self.data.format:
            values = {name: value for name, value in values.items() if not name.startswith("data.options.")}
        if "data.path" in overrides:
            values["data.images"] = self.images_for(str(overrides["data.path"]))
        config = self.of(values | dict(overrides), overrides, overrides)
        config._check_decoder()
        return config

    def images_for(self, data_path: str) -> str:
        """Returns `data.images` for other captions. In another folder, the same names may mean other pictures."""
        paths = (expand_home(path).absolute() for path in (data_path, self.data.path))
        new, old = (path if path.is_dir() else path.parent for path in paths)
        return self.data.images if new.resolve() == old.resolve() else ""

    def _check_decoder(self) -> None:
        decoder = self.model.decoder
        if not decoder.is_pretrained and (decoder.prompt or decoder.lora_rank):
            raise OsicError(
                f"{'A prompt' if decoder.prompt else 'model.decoder.lora_rank'} is for a model whose decoder is a "
                f"language model, such as HuggingFaceTB/SmolVLM-256M-Instruct. This one's is {decoder.name}."
            )

    def with_beam(self, size: int | None) -> Self:
        return self if size is None else self.updated({"decode.beam_size": size})

    def components(self, section: str = "") -> list[Component]:
        values = self.values
        named = [(kind, values[key]) for key, kind in _CODE.values() if key.startswith(section)]
        named = [(kind, name) for kind, text in named for name in (in_list(text) if kind == "reward" else [text])]
        return [Component(kind, name) for kind, name in named if is_code(name)]

    def code(self, section: str = "") -> set[str]:
        return {component.name for component in self.components(section)}

    def with_absolute_paths(self) -> Self:
        """So that a stored config means the same from any directory. Hub ids and `tfds:` names stay as they are."""
        paths = {name: expand_home(value) for name, value in self.values.items() if name in _PATHS and value}
        if self.data.tokenizer in ("words", "subwords"):
            del paths["data.tokenizer"]
        if not self.model.decoder.is_pretrained:
            paths.pop("model.decoder.name")
        absolute = {name: os.path.abspath(path) for name, path in paths.items() if os.path.exists(path)}
        absolute["data.extra_train"] = ",".join(map(_absolute_in_list, self.data.extra_paths))
        return self.updated(absolute)

    def without_paths(self) -> Self:
        """An export gets shared, and the folders of the machine that trained it are nobody's business."""
        paths = {name: value for name, value in self.values.items() if name in _PATHS or name not in KEYS}
        names = {name: Path(path).name for name, path in paths.items() if os.path.isabs(str(path))}
        extra = (Path(path).name if os.path.isabs(path) else path for path in self.data.extra_paths)
        names["data.extra_train"] = ",".join(extra)
        # The model's own options are needed to build it. A logger's may name an account.
        names = {name: path for name, path in names.items() if name in KEYS or not name.startswith("model.")}
        values = self.values | names
        shared = {name: value for name, value in values.items() if not name.startswith("train.logger")}
        return self.of(shared | {"cluster.coordinator": ""})

    def without_data(self) -> Self:
        """Drops an export's data path, whose remainder might name an unrelated folder here."""
        values = self.values
        if not all(path.startswith(NAMED_DATA) for path in self.data.extra_paths):
            del values["data.extra_train"]
        if not self.data.path.startswith(NAMED_DATA):
            values = {name: value for name, value in values.items() if not name.startswith(_READING)}
        return self.of(values)

    def check(self) -> None:
        data = self.data
        model = self.model
        cluster = self.cluster
        rules = [
            (data.path, "This config needs data: add --config.data.path=FOLDER_OR_CAPTIONS_FILE."),
            (
                data.val_fraction + data.test_fraction < 1,
                "data.val_fraction and data.test_fraction leave nothing to train on.",
            ),
            (
                model.width % model.heads == 0 and model.width % 2 == 0,
                f"model.width ({model.width}) must be even and a multiple of model.heads ({model.heads}).",
            ),
            (
                data.tiles == 1 or (model.backbone.frozen and not data.views),
                "data.tiles above 1 needs --config.model.backbone.frozen=True, and can't go with data.views.",
            ),
            (
                data.feature_precision == "auto" or (model.backbone.frozen and data.cache_features),
                "data.feature_precision needs model.backbone.frozen and data.cache_features.",
            ),
            (
                self.train.init_from or not self.train.continues,
                "Self-critical training starts from a cross-entropy run: add --config.train.init_from=RUN.",
            ),
            (
                self.scst.samples > 1 or self.scst.baseline == "greedy",
                f"scst.baseline={self.scst.baseline} compares an image's captions, so scst.samples must be 2 or more.",
            ),
            (
                len(self.scst.reward_weights) in (0, len(in_list(self.scst.reward))),
                f"scst.reward_weights needs one weight for each of scst.reward={self.scst.reward}.",
            ),
            (
                self.scst.synonyms or not self.scst.object_penalty,
                "scst.object_penalty needs --config.scst.synonyms=FILE, the list of objects that CHAIR uses.",
            ),
            (
                cluster.processes == 1 or cluster.coordinator,
                "cluster.processes needs --config.cluster.coordinator=HOST:PORT, the address of process 0.",
            ),
            (
                cluster.process_id < cluster.processes,
                "cluster.process_id counts from 0, and must be below cluster.processes.",
            ),
        ]
        values = self.values
        for name in values.keys() - KEYS:
            owner, _ = _CODE[name.rpartition(".")[0]]
            is_taken = self.code(owner) or (values[owner], name) in _BUILT_IN_OPTIONS
            rules.append((is_taken, f"{name} has no effect: {owner}={values[owner]} takes no options of that name."))
        for holds, message in rules:
            if not holds:
                raise OsicError(message)
        self._check_decoder()


def data_options(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> DataOptions:
    """Returns the data's options, for the commands that have no config."""
    if other := [name for name in parse(overrides) if not name.startswith("data.")]:
        raise OsicError(f"{other[0]} has no effect here: this command takes only data.* keys.")
    return Config.of({"data.path": path, **overrides}).data
