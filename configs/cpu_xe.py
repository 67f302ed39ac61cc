"""A small head on the cached features of a frozen DINOv2-small, for any data set and no GPU.

    python main.py --config cpu_xe --config.data.path=FOLDER

On Flickr8k it takes 16 minutes on a Zen 3, for a dev CIDEr of about 67.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config()
    config.model.backbone.name = "facebook/dinov2-small"
    config.model.backbone.frozen = True
    config.model.dmse.merge = "pool"
    config.model.width = 192
    config.model.heads = 4
    config.model.hidden = 512
    config.model.decoder.layers = 2
    config.train.epochs = 7
    config.train.batch_size = 16
    config.train.learning_rate = 1.5e-3
    config.train.warmup_epochs = 0.5
    config.train.schedule = "cosine"
    config.train.weight_decay = 0.1
    config.train.sampling_increase = 0.0
    config.train.expects_gpu = False
    config.decode.beam_size = 3
    return config
