"""Every config key, as a field of a frozen section. The defaults are the paper's XE recipe."""

from dataclasses import dataclass

from osic_jax.config.components import Options, is_code
from osic_jax.config.keys import (
    FINITE,
    OPTIONAL_CODE,
    POSITIVE,
    RISING,
    SEED,
    SHARE,
    Role,
    between,
    built_in_or_code,
    in_list,
    key,
    one_of,
    several,
)

SHAPE, TEXT, FREE = Role.SHAPE, Role.TEXT, Role.FREE
DEFAULT_MATCHER = "google/siglip-base-patch16-224"


# fmt: off
@dataclass(frozen=True)
class DataOptions:
    # How the data is read may change on a resume, because what was read is compared instead.
    path: str = key("", "A folder, a captions file, `tfds:coco_captions` or `demo:shapes`", role=FREE)
    extra_train: str = key("", "Further data sets, with commas between, whose training splits join that of `data.path`", role=FREE)
    images: str = key("", "The image folder, if it isn't found beside the captions", role=FREE)
    format: str = key("auto", "The layout, if detection is unsure, or a reader's `module:object`", role=FREE)
    options: Options = key((), "For a reader of your own", role=FREE)
    image_column: str = key("", "The column or field that names the image", role=FREE)
    caption_column: str = key("", "The column or field that holds the caption", role=FREE)
    prompt_column: str = key("", "The column or field that holds each caption's prompt, if it has an unusual name. A conversation has its own. `none` reads no prompts", role=FREE)
    encoding: str = key("", "The text encoding, if detection is unsure", role=FREE)
    val_fraction: float = key(0.1, "Share drawn for validation from data without splits", SHARE)
    test_fraction: float = key(0.1, "Share drawn for testing from data without splits", SHARE)
    split_seed: int = key(0, "Seeds that draw; `seed` leaves the split alone", SEED)
    max_bad_share: float = key(0.01, "Share of bad training images that may be skipped", SHARE, FREE)
    tokenizer: str = key("words", "`words`, `subwords`, or a `tokenizer.json` by path or hub id", role=TEXT)
    min_count: int = key(5, "Times a word or sub-word must occur in training to enter the vocabulary", between(1), TEXT)
    max_words: int = key(20, "Captions are cut at this many words, in training and in decoding", between(2, 512))
    augment: bool = key(True, "Crop and relight images a little while the backbone trains")
    views: int = key(0, "Cropped views of each training image that a frozen backbone also sees, in turn. Every other one is mirrored, starting with the first", between(0, 10))
    tiles: int = key(1, "For a vision-language model: the picture's longer side is so many tiles long, and the whole picture is one more. 1 is that one alone", between(1, 6))
    cache_features: bool = key(True, "Keep a frozen backbone's features on disk", role=FREE)
    feature_precision: str = key("auto", "Of a frozen backbone, as it fills that cache for training; `auto` is `train.precision`", one_of("auto", "int8"))
    workers: int = key(-1, "Loader processes; 0 uses threads, -1 chooses from the core count", between(-1, 1024), FREE)

    @property
    def reads_prompts(self) -> bool:
        return self.prompt_column != "none"

    @property
    def extra_paths(self) -> list[str]:
        return in_list(self.extra_train)


@dataclass(frozen=True)
class BackboneOptions:
    name: str = key("timm/swin_large_patch4_window12_384.ms_in22k_ft_in1k", "A hub id, a folder, or a family's `module:object`", role=SHAPE)
    options: Options = key((), "For a backbone of your own", role=SHAPE)
    pretrained: bool = key(True, "False starts the named architecture from random weights", role=SHAPE)
    image_size: int = key(0, "The side of its input, in pixels; 0 is the weights' own", between(0, 2048), SHAPE)
    grid: int = key(0, "The side that a ViT's sights are pooled to; 0 is 7 or a little more", between(0, 64), SHAPE)
    frozen: bool = key(False, "Never train the backbone")
    drop_path: float = key(0.1, "Stochastic depth in Swin's last block", SHARE)


@dataclass(frozen=True)
class EmbeddingOptions:
    name: str = key("dmse", "What turns the sights into tokens", built_in_or_code("dmse", "pixel_shuffle"), SHAPE)
    options: Options = key((), "For an embedding of your own. `pixel_shuffle` takes `factor`, which is 2", role=SHAPE)


@dataclass(frozen=True)
class DMSEOptions:
    enabled: bool = key(True, "False uses the last sight alone", role=SHAPE)
    merge: str = key("patch", "How sights reach one grid; `pool` keeps a Swin's cache small", one_of("patch", "pool"), SHAPE)


@dataclass(frozen=True)
class DDROptions:
    mode: str = key("cascade", "How a layer refines", built_in_or_code("spatial", "channel", "parallel", "cascade"), SHAPE)
    options: Options = key((), "For a refiner of your own", role=SHAPE)
    layers: int = key(1, "0 turns DDR off", between(0, 6), SHAPE)
    channel_scale: str = key("tokens", "Channel scores are divided by the root of this count; the paper names the width", one_of("tokens", "width"), SHAPE)


@dataclass(frozen=True)
class DecoderOptions:
    name: str = key("transformer", "What writes the caption: `transformer`, a Llama-family language model by hub id or folder, or `module:object`", role=SHAPE)
    options: Options = key((), "For a decoder of your own", role=SHAPE)
    layers: int = key(3, "The Transformer's depth", between(1, 128), SHAPE)
    lora_rank: int = key(0, "Rank of the LoRA terms that train in a language model; 0 is none", between(0, 1024), SHAPE)
    prompt: str = key("", "The text that a language model reads between the picture and the caption, where the data gives no prompt", role=TEXT)

    @property
    def is_pretrained(self) -> bool:
        return self.name != "transformer" and not is_code(self.name)


@dataclass(frozen=True)
class ModelOptions:
    backbone: BackboneOptions = BackboneOptions()
    width: int = key(512, "Width of DMSE, DDR and the decoder", between(2, 16_384), SHAPE)
    heads: int = key(8, "Attention heads in DDR and the decoder", between(1), SHAPE)
    hidden: int = key(2048, "Width of their feed-forward blocks", between(1, 262_144), SHAPE)
    dropout: float = key(0.1, "Dropout in the cross-entropy stage", SHARE)
    embedding: EmbeddingOptions = EmbeddingOptions()
    dmse: DMSEOptions = DMSEOptions()
    ddr: DDROptions = DDROptions()
    decoder: DecoderOptions = DecoderOptions()


@dataclass(frozen=True)
class TrainOptions:
    objective: str = key("xe", "Cross-entropy, self-critical training, or a subclass of `Objective`", built_in_or_code("xe", "scst"))
    objective_options: Options = key((), "For an objective of your own")
    init_from: str = key("", "A run, export, shipped name or hub id: the model to start from")
    epochs: int = key(15, "Passes over the training images; a resume may raise it, unless that lifts the learning rate", between(1), FREE)
    max_steps: int = key(0, "End here, as a finished run; 0 is no limit", between(0), FREE)
    select_by: str = key("auto", "What picks the best checkpoint, stops a run and gives the verdict", one_of("auto", "cider", "loss", "reward", "last"))
    patience: int = key(0, "End after this many validations in a row that are no better; 0 never does", between(0), FREE)
    batch_size: int = key(8, "Images in a batch, over all devices, each with all its captions", between(1))
    optimiser: str = key("adam", "With `muon`, the head's linear layers use Muon and the rest Adam", one_of("adam", "muon"))
    learning_rate: float = key(4e-4, "The peak rate", POSITIVE)
    warmup_steps: int = key(0, "Length of the linear warm-up; 0 defers to `train.warmup_epochs`", between(0))
    warmup_epochs: float = key(0.0, "The same in epochs, to suit any size of data", between(0))
    schedule: str = key("step", "After the warm-up: decay in steps, or a cosine to 0", one_of("step", "cosine"))
    decay_after: tuple[int, ...] = key((8,), "The step schedule decays after each of these numbers of epochs", RISING)
    decay_factor: float = key(0.1, "What each decay multiplies the rate by", between(0, 1))
    weight_decay: float = key(0.0, "Decoupled, on the matrices alone", between(0))
    drift_penalty: float = key(0.0, "The loss gains half this times the squared distance from the weights that the run began with, divided by the number of training captions", between(0))
    clip_norm: float = key(1.0, "Limit of the gradient's global norm; 0 is none", between(0))
    backbone_rate_scale: float = key(0.025, "The backbone's share of the learning rate", POSITIVE)
    frozen_epochs: int = key(0, "Keep the backbone frozen for this many epochs first", between(0))
    trainable: str = key("", "Glob patterns of the parameters that train, with commas between; empty is all but a language model's own. A frozen backbone stays frozen")
    average: float = key(0.0, "Decay of a moving average of the weights, which is then what is validated and kept; 0 is none", SHARE)
    cells: int = key(0, "Patch dropout: training keeps so many of an image's patch tokens, drawn anew at each step; 0 is all", between(0))
    label_smoothing: float = key(0.1, "In the cross-entropy", SHARE)
    sampling_increase: float = key(0.05, "Rise of the scheduled-sampling probability; 0 turns it off", between(0, 1))
    sampling_every: int = key(3, "Epochs between those rises", between(1))
    extra_loss: str = key("", "A further term of the loss, in either stage", OPTIONAL_CODE)
    extra_loss_options: Options = key((), "For that term")
    logger: str = key("", "Is handed each line of `metrics.jsonl`", OPTIONAL_CODE, FREE)
    logger_options: Options = key((), "For that logger", role=FREE)
    validations_per_epoch: int = key(1, "Each one also saves a checkpoint", between(1), FREE)
    checkpoint_every: int = key(2000, "Steps between checkpoints", between(1), FREE)
    log_every: int = key(50, "Steps between lines of `metrics.jsonl`", between(1), FREE)
    max_skipped_steps: int = key(25, "Non-finite steps in a row that stop the run", between(1), FREE)
    precision: str = key("auto", "Of matrix products; `auto` suits the device", one_of("auto", "float32", "bfloat16", "float16"), FREE)
    attention: str = key("auto", "The backbone's kernel on a GPU; `auto` is XLA's", one_of("auto", "xla", "pallas"), FREE)
    remat: bool = key(False, "Recompute backbone blocks in the backward pass, to save memory; unless it is given, the run picks", role=FREE)
    micro_batches: int = key(1, "Accumulate each batch's gradient in this many parts, to save memory; unless it is given, the run picks", between(1), FREE)
    shard_parameters: bool = key(False, "Spread weights and optimiser state over the devices", role=FREE)
    report: bool = key(True, "Write `report.html` at the end", role=FREE)
    expects_gpu: bool = key(True, "Warn if only a CPU is found", role=FREE)

    @property
    def continues(self) -> bool:
        """Whether it goes on from a trained model and keeps that model's tokens, data and decoding, as SCST does."""
        return self.objective == "scst"

    @property
    def trainable_patterns(self) -> tuple[str, ...]:
        return tuple(in_list(self.trainable))


@dataclass(frozen=True)
class SCSTOptions:
    sampler: str = key("sample", "Where the captions to reward come from", one_of("sample", "beam"))
    baseline: str = key("mean", "What a reward is compared with", one_of("mean", "leave_one_out", "greedy"))
    samples: int = key(5, "Captions an image", between(1, 1024))
    temperature: float = key(1.0, "Divides the logits, in drawing and in the loss alike", POSITIVE)
    reward: str = key("cider", "What a caption earns. Each is logged as `reward/NAME`", several(built_in_or_code("cider", "match")))
    reward_weights: tuple[float, ...] = key((), "One weight for each reward; empty is 1 for all", FINITE)
    options: Options = key((), "For a reward of your own. Of several, each gets those that it names")
    match_model: str = key(DEFAULT_MATCHER, "For `match`: a SigLIP, SigLIP 2 or CLIP, by hub id or folder")
    normalise: bool = key(False, "Divide a picture's advantages by the spread of its rewards, as GRPO does")
    kl: float = key(0.0, "The weight of a caption's KL divergence from the starting model, which is then logged as `kl`", between(0))
    object_penalty: float = key(0.0, "Taken from the reward for each of COCO's objects that a caption names and no reference does", between(0))
    synonyms: str = key("", "For that penalty: the file of objects and their synonyms that CHAIR uses")

    @property
    def rewards(self) -> dict[str, float]:
        """Each reward's weight, by its name."""
        names = in_list(self.reward)
        return dict(zip(names, self.reward_weights or [1.0] * len(names), strict=True))


@dataclass(frozen=True)
class DecodeOptions:
    beam_size: int = key(2, "1 is greedy", between(1, 256))
    length_penalty: float = key(0.0, "Beams are ranked by log-probability / length ** this", between(0, 3))
    sentences: bool = key(False, "Give every caption a capital and a full stop. Unless it is given, fine-tuning follows most of its captions", role=FREE)
    batch_size: int = key(32, "Images decoded at once", between(1), FREE)
    precision: str = key("auto", "Of `eval` and `caption`; `auto` is as in training on a GPU, and float32 on a CPU", one_of("auto", "float32", "bfloat16", "float16", "int8"), FREE)


@dataclass(frozen=True)
class ClusterOptions:
    coordinator: str = key("", "`host:port` of process 0; empty detects SLURM", role=FREE)
    processes: int = key(1, "Processes that join through the coordinator", between(1), FREE)
    process_id: int = key(0, "This one's number among them", between(0), FREE)


@dataclass(frozen=True)
class Sections:
    seed: int = key(42, "Seeds the weights, the order of the data, dropout and sampling", SEED)
    data: DataOptions = DataOptions()
    model: ModelOptions = ModelOptions()
    train: TrainOptions = TrainOptions()
    scst: SCSTOptions = SCSTOptions()
    decode: DecodeOptions = DecodeOptions()
    cluster: ClusterOptions = ClusterOptions()
# fmt: on
