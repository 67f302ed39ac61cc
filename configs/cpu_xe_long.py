"""flickr8k-dinov2's first stage: a wider decoder than cpu_xe's, trained with Muon.

    python main.py --config cpu_xe_long --config.data.path=FOLDER

It leaves out DMSE and DDR, which add nothing on a frozen DINOv2. On Flickr8k it takes 16 minutes on one core of a
Zen 5, features included, for a dev CIDEr of about 70.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_xe")
    config.model.dmse.enabled = False
    config.model.ddr.layers = 0
    config.model.width = 256  # Better than 192 with a third layer. A finer grid and the class token add nothing.
    config.train.epochs = 8
    config.train.batch_size = 32
    config.train.optimiser = "muon"  # About 4 points of CIDEr over Adam.
    config.train.learning_rate = 1e-2
    return config
