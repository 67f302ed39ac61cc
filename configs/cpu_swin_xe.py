"""The paper's model on a pretrained Swin-T, sized for a laptop: six epochs on cached features, then one end to end.

    python main.py --config cpu_swin_xe --config.data.path=FOLDER

On Flickr8k it takes 53 minutes on one core of a Zen 5, features included, for a dev CIDEr of about 60.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("cpu_xe")
    config.model.backbone.name = "microsoft/swin-tiny-patch4-window7-224"
    config.model.backbone.frozen = False
    config.model.backbone.drop_path = 0.0  # One epoch is too short to overfit the backbone.
    config.model.width = 256
    config.train.epochs = 7
    config.train.frozen_epochs = 6
    config.train.batch_size = 32
    config.train.optimiser = "muon"
    config.train.learning_rate = 1e-2
    config.train.backbone_rate_scale = 0.1  # It is unfrozen late in the cosine, at 6e-5.
    config.decode.length_penalty = 1.0
    return config
