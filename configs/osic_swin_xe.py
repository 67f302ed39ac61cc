"""osic-swin's first stage: DMSE, cascade DDR and a small decoder on a frozen Swin-B.

python main.py --config osic_swin_xe --config.data.path=FLICKR8K

On one core of a Zen 3 the features take 50 minutes and training 21, for a dev CIDEr of about 72. docs/results.md gives
the flags of osic-swin's second cycle.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_swin_xe")
    config.seed = 1
    config.model.backbone.name = "microsoft/swin-base-patch4-window7-224"
    config.model.backbone.frozen = True
    config.model.dropout = 0.15
    config.train.epochs = 6
    config.train.frozen_epochs = 0
    config.train.cells = 20
    config.train.weight_decay = 0.2
    config.train.average = 0.99
    config.decode.sentences = True
    return config
