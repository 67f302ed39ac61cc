"""The paper's cross-entropy stage on Flickr8k.

    python main.py --config flickr8k_xe --config.data.path=FOLDER

11,415 steps, on a GPU. The paper reports CIDEr 82.9 on the test split. docs/results.md has a run on a frozen Swin-B.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_xe")
    config.data.path = ""
    # The share of the run that 20,000 steps are on COCO.
    config.train.warmup_steps = 0
    config.train.warmup_epochs = 1.412
    return config
