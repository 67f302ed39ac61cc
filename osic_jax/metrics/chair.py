"""CHAIR (Rohrbach et al., 2018): how often captions name one of COCO's objects that the picture lacks."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

import numpy as np

from osic_jax.data.text import tokenize
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.metrics.paired import Tally

Phrase = tuple[str, ...]

_ANIMALS = {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"}
_NO_OBJECTS = [("train", "track"), ("home", "plate")]
_IRREGULAR_PLURALS = {"child": "children", "person": "people", "man": "men", "goose": "geese", "mouse": "mice"}


def _plurals(word: str) -> Iterator[str]:
    yield word + "s"
    if word.endswith(("s", "x", "ch", "sh", "o")):
        yield word + "es"
    yield re.sub("y$", "ies", word)
    yield re.sub("fe?$", "ves", word)
    for singular, plural in _IRREGULAR_PLURALS.items():
        yield re.sub(f"{singular}$", plural, word)


class Synonyms:
    """Finds the objects that a caption names. Each of `lines` is one object's synonyms, with its own name first."""

    def __init__(self, lines: Sequence[Sequence[str]]) -> None:
        self.objects = {names[0] for names in lines}
        self._meaning: dict[Phrase, str | None] = {tuple(name.split()): names[0] for names in lines for name in names}
        self._meaning |= dict.fromkeys(_NO_OBJECTS)

        # These words are people on their own, and not in front of an animal or a vehicle.
        animals = [phrase for phrase, name in self._meaning.items() if name in _ANIMALS] + [("animal",), ("cub",)]
        pairs = [(age, animal) for age in ("baby", "adult") for animal in animals]
        pairs += [("passenger", ("jet",)), ("passenger", ("train",))]
        self._meaning |= {(word, *phrase): self._meaning.get(phrase) for word, phrase in pairs}

        words = {word for phrase in self._meaning for word in phrase}
        self._singular = {plural: word for word in sorted(words) for plural in _plurals(word) if plural not in words}
        self._longest = max(map(len, self._meaning))

    @classmethod
    def read(cls, file: Path, option: str = "--chair-synonyms") -> "Synonyms":
        lines = _read_text(file, option).lower().splitlines()
        names = [[name.strip() for name in line.split(",") if name.strip()] for line in lines]
        return cls([line for line in names if line])

    def mentions(self, caption: str) -> list[str]:
        """Returns the objects named, in order and with repeats. The longest phrase wins, so a hot dog is no dog."""
        words = [self._singular.get(word, word) for word in tokenize(caption)]
        if "toilet" in words:
            words = [word for word in words if word != "seat"]
        found = []
        start = 0
        while start < len(words):
            phrases = (tuple(words[start : start + length]) for length in range(self._longest, 0, -1))
            phrase = next((phrase for phrase in phrases if phrase in self._meaning), (words[start],))
            if name := self._meaning.get(phrase):
                found.append(name)
            start += len(phrase)
        return found


class Chair:
    def __init__(self, instances: Path, synonyms: Path) -> None:
        self._file = instances
        self.synonyms = Synonyms.read(synonyms)
        text = _read_text(instances, "--chair-objects")
        try:
            coco = json.loads(text)
            categories = {category["id"]: category["name"].lower() for category in coco["categories"]}
            self._ids = {PurePath(image["file_name"]).name: image["id"] for image in coco["images"]}
            self._labels: dict[int | str, set[str]] = {image["id"]: set() for image in coco["images"]}
            for annotation in coco["annotations"]:
                self._labels.setdefault(annotation["image_id"], set()).add(categories[annotation["category_id"]])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise OsicError(
                f"--chair-objects {instances} is not a file of COCO's instances, such as instances_val2014.json "
                f"({error!r:.100})."
            ) from error
        if unlisted := sorted(set(categories.values()) - self.synonyms.objects):
            raise OsicError(
                f"No line of --chair-synonyms {synonyms} starts with {unlisted[0]!r}, an object of {instances}. "
                "It needs a line for each object: its name and then its synonyms, with commas between."
            )

    def labels(self, ids: Sequence[int | str], names: Sequence[str]) -> list[set[str]]:
        """Returns each image's labelled objects. `ids` are the data's own, and `names` those of the image files."""
        found = [self._labels.get(self._coco_id(own, PurePath(name))) for own, name in zip(ids, names, strict=True)]
        if missing := [name for name, labels in zip(names, found, strict=True) if labels is None]:
            raise OsicError(
                f"--chair-objects {self._file} lacks {len(missing):,} of the {len(names):,} images, such as "
                f"{missing[0]}. Karpathy's val and test images are in instances_val2014.json."
            )
        return [labels for labels in found if labels is not None]

    def _coco_id(self, own_id: int | str, file: PurePath) -> int | str:
        if file.name in self._ids:
            return self._ids[file.name]
        if number := re.search(r"(?<!\d)\d{12}$", file.stem):  # The 2014 and 2017 releases differ in the prefix.
            return int(number[0])
        # Another data set's ids may match COCO's by chance, so a file's name has to agree.
        return own_id if file.suffix.lower() not in (".jpg", ".jpeg", ".png") or file.stem == str(own_id) else ""

    def score(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], labels: Sequence[set[str]]
    ) -> dict[str, Tally]:
        """Returns CHAIRs and CHAIRi, as percentages of the captions and of the mentions."""
        invented, named = [], []
        for caption, texts, labelled in zip(captions, references, labels, strict=True):
            present = labelled.union(*map(self.synonyms.mentions, texts))
            mentions = self.synonyms.mentions(caption)
            invented.append(sum(name not in present for name in mentions))
            named.append(len(mentions))
        return {
            "CHAIRs": Tally.of_ratio(100.0 * np.greater(invented, 0), np.ones(len(captions))),
            "CHAIRi": Tally.of_ratio(100.0 * np.array(invented), np.array(named)),
        }


def _read_text(file: Path, option: str) -> str:
    try:
        return expand_home(file).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise OsicError(f"Cannot read {option} {file} as UTF-8 text: {error}") from error
