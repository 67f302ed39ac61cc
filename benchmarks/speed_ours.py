"""Our side of `speed.py`: the steps that training and evaluation run."""

import statistics
import time
from typing import Any

import hlo
import jax
import workload
from rig import Rig
from workload import DECODED_WORDS, Work

from osic_jax import Captioner, SwinConfig
from osic_jax.cli.process import free_each_step_before_the_next
from osic_jax.data.feature_cache import extraction_batch_size
from osic_jax.devices import choose_precision, describe_devices
from osic_jax.heap import reuse_freed_memory
from osic_jax.inference.features import FeatureExtractor
from osic_jax.inference.search import SearchOptions, make_search

reuse_freed_memory()  # As the command line does.
free_each_step_before_the_next()

_PLAIN = {"train.remat": False, "train.micro_batches": 1, "train.sampling_increase": 0}
_CACHED = _PLAIN | {"model.backbone.frozen": True, "model.dmse.merge": "pool"}
_reward_seconds: list[float] = []


def describe() -> dict[str, Any]:
    return {
        "name": f"jax {jax.__version__} on {describe_devices()}",
        "device": jax.default_backend(),
        "dtype": choose_precision("auto", jax.devices()[0]),
        "batch": extraction_batch_size(224),
    }


def peak_memory() -> int:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or workload.resident_peak()


def _call(function: Any, *arguments: Any) -> Work:
    arguments = jax.device_put(arguments)
    return Work(
        lambda: jax.device_get(function(*arguments)), flops=hlo.flops(function.trace(*arguments).jaxpr, DECODED_WORDS)
    )


def _training(rig: Rig, steps: int) -> Work:
    state, batches = rig.state(may_end=rig.config.train.objective == "xe"), [rig.batch(i) for i in range(steps)]

    def run() -> None:
        nonlocal state
        for batch in batches:
            state = rig.step(state, batch)
        if state.counters.skipped:
            raise FloatingPointError("A step was skipped, so its time says nothing.")

    return Work(run, steps, sum(hlo.flops(rig.traced(i).jaxpr, DECODED_WORDS) for i in range(steps)))


def matmul(setting: dict[str, Any]) -> Work:
    matrix = jax.random.normal(jax.random.key(0), (workload.MATMUL_SIDE[setting["device"]],) * 2, setting["dtype"])
    product = jax.jit(jax.numpy.matmul)
    return Work(lambda: product(matrix, matrix).block_until_ready(), flops=2 * len(matrix) ** 3)


def xe_cached(setting: dict[str, Any]) -> Work:
    return _training(Rig("coco_xe", _CACHED), steps=4)


def xe_end_to_end(setting: dict[str, Any]) -> Work:
    return _training(Rig("coco_xe", _PLAIN | {"model.backbone.name": workload.SWIN_T}), steps=1)


def _papers_step(setting: dict[str, Any], batch_size: int) -> Work:
    backbone = SwinConfig(*workload.PAPERS_SWIN[setting["device"]])
    return _training(Rig("coco_xe", _PLAIN | {"train.batch_size": batch_size}, backbone), steps=1)


def paper_8(setting: dict[str, Any]) -> Work:
    return _papers_step(setting, 8)


def paper_24(setting: dict[str, Any]) -> Work:
    return _papers_step(setting, 24)


def scst(setting: dict[str, Any]) -> Work:
    rig = Rig("coco_scst", _CACHED | {"data.max_words": DECODED_WORDS})
    reward = rig.trainer.objective.rewards
    on_host = reward.on_host

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        earned = on_host(*arguments)
        _reward_seconds.append(time.perf_counter() - start)
        return earned

    reward.on_host = timed
    return _training(rig, steps=1)


def reward_seconds() -> float:
    """The host's part of a self-critical step: from tokens to texts, and their CIDEr."""
    return statistics.median(_reward_seconds)


def beam(setting: dict[str, Any]) -> Work:
    rig = Rig("coco_xe", _CACHED | {"data.max_words": DECODED_WORDS})
    return _call(
        make_search(rig.trainer.blueprint.bind, SearchOptions.of(rig.recipe)), rig.params(), rig.inputs.load(range(32))
    )


def features(setting: dict[str, Any]) -> Work:
    rig = Rig("cpu_xe")
    params = rig.params(with_backbone=True)
    extractor = FeatureExtractor(rig.recipe, rig.trainer.compute, params)
    pixels = workload.pixels(setting["batch"], rig.recipe.backbone.image_size)
    flops = hlo.flops(jax.make_jaxpr(rig.trainer.blueprint.bind(params).features)(pixels), DECODED_WORDS)
    return Work(lambda: jax.device_get(extractor(pixels)), setting["batch"], flops)


def vlm_caption(setting: dict[str, Any]) -> Work:
    """Times `Captioner`, as `osic caption` calls it, from arrays to texts."""
    tokens_a_word = 1.5
    settings = {
        "model.decoder.lora_rank": 0,
        "decode.beam_size": 1,
        "data.max_words": int(DECODED_WORDS / tokens_a_word),
    }
    rig = Rig("finetune_vlm", settings | _PLAIN)
    assert rig.recipe.max_tokens == DECODED_WORDS
    params = rig.params(with_backbone=True)
    pixels = workload.pixels(8, rig.recipe.backbone.image_size)
    search = make_search(rig.trainer.blueprint.bind, SearchOptions.of(rig.recipe))
    flops = hlo.flops(search.trace(params, rig.recipe.model_input(pixels)).jaxpr, DECODED_WORDS)
    captioner = Captioner(rig.recipe, params)
    return Work(lambda: list(captioner.describe(list(pixels))), 8, flops)


def vlm_lora(setting: dict[str, Any]) -> Work:
    sizes = {"train.batch_size": workload.LORA_BATCH, "model.decoder.lora_rank": workload.LORA_RANK}
    return _training(Rig("finetune_vlm", _PLAIN | sizes), steps=1)
