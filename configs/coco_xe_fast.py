"""coco_xe for a GPU with bfloat16: large batches, 12 epochs on cached features, then 3 end to end.

    python main.py --config coco_xe_fast [--config.data.path=COCO_FOLDER]

Not the paper's recipe, and not yet run on COCO. The feature cache takes 98 GB.
"""

from ml_collections import ConfigDict

from osic_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("coco_xe")
    config.model.dmse.merge = "pool"
    config.train.batch_size = 64
    config.train.precision = "bfloat16"
    config.train.warmup_steps = 2500
    config.train.frozen_epochs = 12
    config.train.backbone_rate_scale = 0.25  # It is unfrozen after the decay, at 1e-5.
    return config
