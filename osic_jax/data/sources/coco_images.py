"""Lists the images that COCO's test server wants captions for."""

import os

from osic_jax.data.images import find_images
from osic_jax.data.records import ImageFile, Record
from osic_jax.data.sources.listing import Listing
from osic_jax.data.sources.locate import expected_path, locate
from osic_jax.data.sources.readers import coco
from osic_jax.errors import OsicError
from osic_jax.files import expand_home


def read_images_to_caption(path: str | os.PathLike) -> list[Record]:
    """Returns COCO's images with their integer ids, from a file that lists them or from a folder of them."""
    source = expand_home(path)
    if not source.exists():
        raise OsicError(f"{source} does not exist.")
    found: list[tuple[int | str | None, str]]
    if source.is_dir():
        found = [(coco.id_in_name(file.name), str(file)) for file in find_images([source])]
    else:
        listing = Listing(coco.read_images(source), source)
        problems = listing.problems + locate(listing.entries, source.parent, None, notes=[])
        if problems:
            raise OsicError(f"{problems[0].where}: {problems[0].what}.")
        found = [(e.id, e.image.name if e.image else expected_path(e, None)) for e in listing.entries]
    records: dict[int, Record] = {}
    for number, name in found:
        if not isinstance(number, int):
            raise OsicError(f"{name} has no COCO id. Expected names like COCO_test2014_000000000001.jpg.")
        if number in records:
            raise OsicError(f"{name} and {records[number].image.name} share the id {number}. Pass one folder.")
        records[number] = Record(number, ImageFile(name), ())
    if not records:
        raise OsicError(f"Found no images in {source}.")
    return list(records.values())
