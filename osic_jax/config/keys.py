"""Every config key, with its default, its meaning and its valid values. The defaults are the paper's XE recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from osic_jax.data.dataset import FORMATS
from osic_jax.data.options import DataOptions


class Range(NamedTuple):
    text: str
    holds: Callable[[Any], bool]


def one_of(*choices: str) -> Range:
    return Range(f"one of {', '.join(choices)}", lambda value: value in choices)


def between(low: float, high: float) -> Range:
    return Range(f"from {low} to {high}", lambda value: low <= value <= high)


def at_least(low: float) -> Range:
    return Range(f"{low} or more", lambda value: low <= value < math.inf)


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
SHARE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
SEED = between(0, 2**31 - 1)
RISING = Range("rising, from 1", lambda value: all(a < b for a, b in zip((0, *value), value, strict=False)))


class Role(Enum):
    RECIPE = auto()  # Changes the run, so it must stay the same on a resume.
    SHAPE = auto()  # As RECIPE, and fixed by the weights that a run starts from.
    FREE = auto()  # May change on a resume.


@dataclass(frozen=True)
class Key:
    default: Any
    meaning: str
    valid: Range | None = None
    role: Role = Role.RECIPE


_DATA = DataOptions(path="")
SHAPE, FREE = Role.SHAPE, Role.FREE

# fmt: off
KEYS: dict[str, Key] = {
    "seed": Key(42, "Seeds the weights, the order of the data, dropout and sampling", SEED),

    # How the data is read may change on a resume, because what was read is compared instead.
    "data.path": Key("", "A folder, a captions file, `tfds:coco_captions` or `demo:shapes`", role=FREE),
    "data.images": Key(_DATA.images, "The image folder, if it isn't found beside the captions", role=FREE),
    "data.format": Key(_DATA.format, "The layout, if detection is unsure", one_of(*dict.fromkeys(("auto", *FORMATS))), FREE),
    "data.image_column": Key(_DATA.image_column, "The column or field that names the image", role=FREE),
    "data.caption_column": Key(_DATA.caption_column, "The column or field that holds the caption", role=FREE),
    "data.encoding": Key(_DATA.encoding, "The text encoding, if detection is unsure", role=FREE),
    "data.val_fraction": Key(_DATA.val_fraction, "Share drawn for validation from data without splits", SHARE),
    "data.test_fraction": Key(_DATA.test_fraction, "Share drawn for testing from data without splits", SHARE),
    "data.split_seed": Key(_DATA.split_seed, "Seeds that draw; `seed` leaves the split alone", SEED),
    "data.max_bad_share": Key(_DATA.max_bad_share, "Share of bad training images that may be skipped", SHARE, FREE),
    "data.min_count": Key(5, "Times a word must occur in training to enter the vocabulary", at_least(1), SHAPE),
    "data.max_words": Key(20, "Captions are cut, and decoding stops, at this length", between(2, 512)),
    "data.augment": Key(True, "Crop and relight images a little while the backbone trains"),
    "data.cache_features": Key(True, "Keep a frozen backbone's features on disk", role=FREE),
    "data.workers": Key(-1, "Loader processes; 0 uses threads, -1 chooses from the core count", at_least(-1), FREE),

    "model.backbone.name": Key("timm/swin_large_patch4_window12_384.ms_in22k_ft_in1k", "A Swin or DINOv2: hub id or folder", role=SHAPE),
    "model.backbone.pretrained": Key(True, "False starts the named architecture from random weights", role=SHAPE),
    "model.backbone.frozen": Key(False, "Never train the backbone"),
    "model.backbone.drop_path": Key(0.1, "Stochastic depth in Swin's last block", SHARE),
    "model.width": Key(512, "Width of DMSE, DDR and the decoder", at_least(2), SHAPE),
    "model.heads": Key(8, "Attention heads in DDR and the decoder", at_least(1), SHAPE),
    "model.hidden": Key(2048, "Width of their feed-forward blocks", at_least(1), SHAPE),
    "model.dropout": Key(0.1, "Dropout in the cross-entropy stage", SHARE),
    "model.dmse.enabled": Key(True, "False uses the last sight alone", role=SHAPE),
    "model.dmse.merge": Key("patch", "How sights reach one grid; `pool` keeps a Swin's cache small", one_of("patch", "pool"), SHAPE),
    "model.ddr.mode": Key("cascade", "How a layer refines", one_of("spatial", "channel", "parallel", "cascade"), SHAPE),
    "model.ddr.layers": Key(1, "0 turns DDR off", between(0, 6), SHAPE),
    "model.decoder.layers": Key(3, "Decoder depth", at_least(1), SHAPE),

    "train.objective": Key("xe", "Cross-entropy, or self-critical training", one_of("xe", "scst")),
    "train.init_from": Key("", "A run whose best weights, model shape and vocabulary this one starts from"),
    "train.epochs": Key(15, "Passes over the training images; a resume may raise it", at_least(1), FREE),
    "train.max_steps": Key(0, "End here, as a finished run; 0 is no limit", at_least(0), FREE),
    "train.batch_size": Key(8, "Images an update, over all devices, each with all its captions", at_least(1)),
    "train.optimiser": Key("adam", "With `muon`, the head's linear layers use Muon and the rest Adam", one_of("adam", "muon")),
    "train.learning_rate": Key(4e-4, "The peak rate", POSITIVE),
    "train.warmup_steps": Key(0, "Length of the linear warm-up; 0 defers to `train.warmup_epochs`", at_least(0)),
    "train.warmup_epochs": Key(0.0, "The same in epochs, to suit any size of data", at_least(0)),
    "train.schedule": Key("step", "After the warm-up: decay in steps, or a cosine to 0", one_of("step", "cosine")),
    "train.decay_after": Key((8,), "The step schedule decays after each of these numbers of epochs", RISING),
    "train.decay_factor": Key(0.1, "What each decay multiplies the rate by", between(0, 1)),
    "train.weight_decay": Key(0.0, "Decoupled, on the matrices alone", at_least(0)),
    "train.clip_norm": Key(1.0, "Limit of the gradient's global norm; 0 is none", at_least(0)),
    "train.backbone_rate_scale": Key(0.025, "The backbone's share of the learning rate", POSITIVE),
    "train.frozen_epochs": Key(0, "Keep the backbone frozen for this many epochs first", at_least(0)),
    "train.label_smoothing": Key(0.1, "In the cross-entropy", SHARE),
    "train.sampling_increase": Key(0.05, "Rise of the scheduled-sampling probability; 0 turns it off", between(0, 1)),
    "train.sampling_every": Key(3, "Epochs between those rises", at_least(1)),
    "train.validations_per_epoch": Key(1, "Each one also saves a checkpoint", at_least(1), FREE),
    "train.checkpoint_every": Key(2000, "Steps between checkpoints", at_least(1), FREE),
    "train.log_every": Key(50, "Steps between lines of `metrics.jsonl`", at_least(1), FREE),
    "train.max_skipped_steps": Key(25, "Non-finite steps in a row that stop the run", at_least(1), FREE),
    "train.precision": Key("auto", "Of matrix products; `auto` suits the device", one_of("auto", "float32", "bfloat16", "float16"), FREE),
    "train.attention": Key("auto", "`auto` uses cuDNN's where it works", one_of("auto", "xla"), FREE),
    "train.remat": Key(False, "Recompute backbone blocks in the backward pass, to save memory", role=FREE),
    "train.micro_batches": Key(1, "Accumulate each batch's gradient in this many parts, to save memory", at_least(1), FREE),
    "train.shard_parameters": Key(False, "Spread weights and optimiser state over the devices", role=FREE),
    "train.report": Key(True, "Write `report.html` at the end", role=FREE),
    "train.expects_gpu": Key(True, "Warn if only a CPU is found", role=FREE),

    "scst.sampler": Key("sample", "Where the captions to reward come from", one_of("sample", "beam")),
    "scst.baseline": Key("mean", "What a reward is compared with", one_of("mean", "leave_one_out", "greedy")),
    "scst.samples": Key(5, "Captions an image", at_least(1)),
    "scst.temperature": Key(1.0, "Divides the logits, in drawing and in the loss alike", POSITIVE),

    "decode.beam_size": Key(2, "1 is greedy", between(1, 256)),
    "decode.length_penalty": Key(0.0, "Beams are ranked by log-probability / length ** this", between(0, 3)),
    "decode.batch_size": Key(32, "Images decoded at once", at_least(1), FREE),

    "cluster.coordinator": Key("", "`host:port` of process 0; empty detects SLURM", role=FREE),
    "cluster.processes": Key(1, "Processes that join through the coordinator", at_least(1), FREE),
    "cluster.process_id": Key(0, "This one's number among them", at_least(0), FREE),
}
# fmt: on
