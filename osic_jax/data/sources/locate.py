"""Finds the file that each image name means. There is one rule:

A name is a path from its captions file, or from `data.images`. Where its folder is not there, it means the file under
the data's folder whose path ends most like it. Two files that fit equally are reported, and not chosen between.
"""

import filecmp
import functools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from osic_jax.data.records import DataFault, ImageFile
from osic_jax.data.sources.folders import has_image_suffix, list_folder, walk
from osic_jax.data.sources.listing import Entry
from osic_jax.data.sources.names import split_of_folder
from osic_jax.data.sources.readers.coco import id_in_name

_DEPTH = 4
# The data's folder is the one above, if the captions are in a folder like the first, beside one like the second.
_CAPTIONS_FOLDER = re.compile(r"ann(s|o.*)?|.*(annotation|caption|label|te?xt|token|meta|split|json|csv|list).*|data")
_IMAGE_FOLDER = re.compile(
    r"((?P<of>.*)[-_ ])?(images?|imgs?|photos|pictures)|(train|val|test)\d*|flicke?r\w*dataset", re.IGNORECASE
)
_OF_ANY_DATA = re.compile(r"train\w*|val\w*|test\w*|all|raw|resized|original|flicke?r\w*|(ms)?coco\w*")
_UPLOAD = re.compile(r"/upload/\d+/[0-9a-f]{8}-([^/]+)$")  # Label Studio puts that before a file's own name.

_Parts = tuple[str, ...]


def locate(entries: Sequence[Entry], root: Path, images: Path | None, notes: list[str]) -> list[DataFault]:
    """Sets `image` on each entry whose file is there. Returns the names that fit several, and notes a bold match."""
    groups: dict[tuple[Path, str, Path], list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.image is None:
            groups[entry.folder, posixpath.dirname(entry.name), entry.file].append(entry)
    names_in = functools.cache(_names_in)
    lost = []
    for (home, written, _), group in groups.items():
        folders = [os.path.normpath(os.path.join(base, written)) for base in ([images] if images else [home, root])]
        has_moved = images and os.path.isabs(written) and not Path(written).is_relative_to(images.absolute())
        if has_moved or not any(_take_from(folder, names_in(folder), group, bool(written)) for folder in folders):
            lost += group
    if not lost:
        return []
    # A URL's last part, such as 0.jpg, says too little to look further afield.
    search = _Search(images or root, entries, look_beside=not images and not all("://" in e.name for e in lost))
    problems = []
    for entry in lost:
        paths = search.find(entry, anywhere=bool(images) or "://" not in entry.name)
        if len(paths) == 1:
            entry.image = ImageFile(paths[0])
        elif paths:
            what = f"{entry.name} could be {paths[0]} or {paths[1]}; choose with --config.data.images=FOLDER"
            problems.append(DataFault(entry.where, what))
    for entry in () if images else lost:
        if entry.image and (search.is_beside or "://" in entry.name):
            mend = "If these are other pictures, pass the right folder with --config.data.images=FOLDER."
            notes.append(f"Images were matched by name, as {entry.name} with {entry.image.name}. {mend}")
            break
    return problems


def expected_path(entry: Entry, images: Path | None) -> str:
    """Returns where an image that was not found ought to be."""
    return entry.name if "://" in entry.name else os.path.join(images or entry.folder, entry.name)


def _names_in(folder: str) -> frozenset[str] | None:
    return frozenset(list_folder(Path(folder))[0]) if os.path.isdir(folder) else None


def _take_from(folder: str, names: frozenset[str] | None, group: list[Entry], named: bool) -> bool:
    """Sets the group's images if this is its folder. Those that the folder lacks are then missing, not elsewhere."""
    if names is None:
        return False
    wanted = [entry.name.rpartition("/")[2] for entry in group]
    found: list[str | None] = [name if name in names else None for name in wanted]
    if not all(found):
        spellings = _by_spelling(names)
        for index, name in enumerate(wanted):
            if found[index] is None and len(matches := spellings.get(_fold(name), [])) == 1:
                found[index] = matches[0]
    if 2 * sum(map(bool, found)) < len(group) and not (named and any(map(has_image_suffix, names))):
        return False
    for entry, match in zip(group, found, strict=True):
        if match:
            entry.image = ImageFile(os.path.join(folder, match))
    return True


class _Search:
    """An index of every image under the data's folder, by the endings of its path."""

    def __init__(self, root: Path, entries: Sequence[Entry], look_beside: bool) -> None:
        self._root = root
        self._entries = entries
        self._folders = dict(_image_folders(root))
        self.is_beside = look_beside and not self._folders
        if self.is_beside:
            self._root = Path(os.path.normpath(root / os.pardir))
            self._folders = dict(item for folder in _beside(root) for item in _image_folders(folder))
        self._files: dict[tuple[int, bool], dict[_Parts, list[str]]] = {}
        self._users: dict[int, dict[_Parts, list[Entry]]] = {}
        self._near = functools.cache(lambda folder: {folder, *_beside(folder)})
        self._deepest = max((len(Path(folder).absolute().parts) for folder in self._folders), default=0)

    def find(self, entry: Entry, anywhere: bool) -> list[str]:
        """Returns the files that fit best. Unless `anywhere`, a match of the base name must lie near the captions."""
        parts = _parts(entry.name)
        spellings = [parts, *([(match[1],)] if (match := _UPLOAD.search(entry.name)) else [])]
        for ending in (each[-length:] for each in spellings for length in range(min(len(each), self._deepest), 0, -1)):
            paths = self._ending_in(ending, loose=False) or self._ending_in(ending, loose=True)
            if len(ending) == 1 and not anywhere:
                paths = [path for path in paths if not self._near(entry.folder).isdisjoint(Path(path).parents)]
            if paths:
                return self._best(paths, entry, self._namesakes(ending, entry))
        return []

    def _ending_in(self, ending: _Parts, loose: bool) -> list[str]:
        if (index := self._files.get((len(ending), loose))) is None:
            index = self._files[len(ending), loose] = {}
            for folder, names in self._folders.items():
                above = _parts(os.path.abspath(folder) + "/")[-len(ending) : -1]
                for key, matches in _by_spelling(names).items() if loose else ((name, [name]) for name in names):
                    index.setdefault((*above, key), []).extend(os.path.join(folder, name) for name in matches)
        return index.get((*ending[:-1], _fold(ending[-1]) if loose else ending[-1]), [])

    def _namesakes(self, ending: _Parts, entry: Entry) -> list[Entry]:
        """Returns some other entries whose names end the same way. They may be other pictures."""
        if (users := self._users.get(len(ending))) is None:
            users = self._users[len(ending)] = {}
            for other in self._entries:
                users.setdefault(_parts(other.name)[-len(ending) :], []).append(other)
        return [other for other in users.get(ending, [])[:20] if other is not entry]

    def _best(self, paths: list[str], entry: Entry, namesakes: list[Entry]) -> list[str]:
        """Chooses among files that fit the name equally, by the captions file's folder and by the split."""
        elsewhere = [other for other in namesakes if expected_path(other, None) != expected_path(entry, None)]
        if any((other.folder, other.split) == (entry.folder, entry.split) for other in elsewhere):
            return []  # `cats/1.jpg` is not `dogs/1.jpg`.
        if namesakes:
            paths = [path for path in paths if self._split_of(path) in ("", entry.split)]
        if len(paths) < 2 and not elsewhere:
            return paths
        paths = (
            [path for path in paths if entry.folder != self._root and entry.folder in Path(path).parents]
            or [path for path in paths if entry.split and self._split_of(path) == entry.split]
            or ([] if elsewhere else paths)
        )
        if len(paths) > 1:
            paths = [path for path in paths if _IMAGE_FOLDER.fullmatch(Path(path).parent.name)] or paths
            top = os.path.join(os.path.dirname(paths[0]), "")
            nested = all(path.startswith(top) and os.sep in path[len(top) :] for path in paths[1:])
            if nested or _same_bytes(paths):
                return paths[:1]
        return paths

    def _split_of(self, path: str) -> str:
        return split_of_folder(Path(path).parent.relative_to(self._root).as_posix())


def _image_folders(root: Path) -> Iterator[tuple[str, list[str]]]:
    for folder, names in walk(root, _DEPTH, quiet=True):
        if images := list(filter(has_image_suffix, names)):
            yield str(folder), images


def _beside(captions: Path) -> Iterator[Path]:
    """Yields the image folders beside one like `annotations/`, but no unrelated one like `holiday-photos/`."""
    parent = Path(os.path.normpath(captions / os.pardir))
    above, own = (_fold(name) for name in ("", "", *Path(os.path.abspath(captions)).parts)[-2:])
    for name in list_folder(parent, quiet=True)[1] if _CAPTIONS_FOLDER.fullmatch(own) else ():
        if match := _IMAGE_FOLDER.fullmatch(name):
            of = _fold(match["of"] or "")
            if of in own or of in above or _OF_ANY_DATA.fullmatch(of):
                yield parent / name


def _same_bytes(paths: list[str]) -> bool:
    try:
        return all(filecmp.cmp(paths[0], path) for path in paths[1:])
    except OSError:
        return False


def _by_spelling(names: Iterable[str]) -> dict[str, list[str]]:
    """Indexes files by what a captions file may call them: the name in any case, the stem, or the COCO id."""
    index = defaultdict(list)
    for name in names:
        index[_fold(name)].append(name)
        if has_image_suffix(name):
            index[stem := _fold(os.path.splitext(name)[0])].append(name)
            if (number := id_in_name(name)) is not None and str(number) != stem:
                index[str(number)].append(name)
    return index


def _parts(name: str) -> _Parts:
    if "://" in name or "?d=" in name:  # Label Studio's local files are `/data/local-files/?d=photos/a%20b.jpg`.
        name = unquote(name.rpartition("?d=")[2].partition("?")[0]).replace("\\", "/")
    *folders, base = name.split("/")
    return *map(_fold, folders), base


def _fold(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()
