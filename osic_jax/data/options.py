"""What the user may say about a data set. Each field is the config key `data.<field>`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataOptions:
    path: str
    images: str = ""
    format: str = "auto"
    image_column: str = ""
    caption_column: str = ""
    encoding: str = ""
    val_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0
    max_bad_share: float = 0.01
