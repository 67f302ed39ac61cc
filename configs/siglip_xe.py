"""flickr8k-siglip's first stage, for a few thousand pictures: a small decoder on a frozen SigLIP.

    python main.py --config siglip_xe --config.data.path=FOLDER

On Flickr8k it takes 45 minutes on one core of a Zen 5, features included, for a dev CIDEr of about 86.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_xe_long")
    config.model.backbone.name = "google/siglip-base-patch16-224"
    config.model.backbone.grid = 14
    config.train.cells = 40  # A new draw of the 196 at each step overfits later than a pooled 7x7, at the same cost.
    config.model.dropout = 0.2
    config.train.epochs = 12
    config.train.weight_decay = 0.2
    config.decode.length_penalty = 1.0
    config.decode.sentences = True
    return config
