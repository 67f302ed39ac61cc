"""Self-critical training after coco_xe_fast: 8 epochs on cached features, then 2 end to end.

    python main.py --config coco_scst_fast [--config.train.init_from=RUN]

Not the paper's recipe, and not yet run on COCO. The backbone has changed, so it caches another 98 GB.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_scst")
    config.train.init_from = "runs/coco_xe_fast"
    config.train.epochs = 10
    config.train.batch_size = 64
    config.train.precision = "bfloat16"
    config.train.decay_after = (6,)
    config.train.frozen_epochs = 8
    config.train.backbone_rate_scale = 0.25  # It is unfrozen after the decay, at 1e-6.
    return config
