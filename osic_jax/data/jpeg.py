"""Finds the damage in a JPEG that libjpeg only warns of. Pillow hides the warnings, and fills in grey."""

import re

import simplejpeg

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # Its marker and its length.
_SCAN = b"\xda"
_FIRST_METADATA = b"\xe0"
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_END = b"\xff\xd9"
_LOST_DATA = re.compile(r"premature end of data segment|bad \w+ code|instead of RST|Inconsistent progression")
_UNREAD_DATA = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_FEW_BYTES = 512


def check_jpeg(data: bytes, progressive: bool, cmyk: bool) -> None:
    """Raises ValueError if part of the picture is lost."""
    data = _with_plain_header(data, progressive)
    try:
        simplejpeg.decode_jpeg(data, "CMYK" if cmyk else "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as warning:
        unread = _UNREAD_DATA.search(str(warning))
        if _LOST_DATA.search(str(warning)) or (unread and _lost_its_place(data, int(unread[1]))):
            raise ValueError(f"the file is damaged ({warning})") from None


def _with_plain_header(data: bytes, progressive: bool) -> bytes:
    """Only libjpeg's first warning is told, and many cameras' headers earn a harmless one."""
    kept = [data[:2]]
    position = 2
    while found := _SEGMENT.search(data, position):
        position = found.start(2) + max(int.from_bytes(found[2]), 2)
        segment = data[found.start() : position]
        if found[1] == _SCAN:
            kept.append(segment if progressive else segment[:-3] + _ALL_COEFFICIENTS)
            break
        if found[1] < _FIRST_METADATA:
            kept.append(segment)
    return b"".join([*kept, data[position:]])


def _lost_its_place(data: bytes, unread: int) -> bool:
    """Says whether the decoder stopped far from the end. Sound files may leave a few bytes, or pad with zeros."""
    padded = data.partition(_END)[0]
    size = len(padded.rstrip(b"\0"))
    decoded = len(padded) - unread
    return abs(decoded - size) > max(size / 10, _FEW_BYTES)
