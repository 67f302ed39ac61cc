"""The bundled configs hold the paper's values, and the full-size model is sound without being run."""

import itertools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from rig import Rig, recipe_of

from osic_jax import OSIC
from osic_jax.config import bundled_names, check_together, flatten, load_config, parse
from osic_jax.training.schedule import Schedule

IMAGES = {"coco": 113_287, "flickr30k": 29_000, "flickr8k": 6_091}


@pytest.mark.parametrize("name", bundled_names())
def test_bundled_configs_are_valid(name):
    values = parse(flatten(load_config(name)))
    check_together(values | {"data.path": "given"})
    assert values["train.init_from"] == (f"runs/{name.replace('scst', 'xe')}" if "scst" in name else "")


@pytest.mark.parametrize("data", IMAGES)
def test_the_papers_xe_schedule(data):
    values = flatten(load_config(f"{data}_xe"))
    assert [values[key] for key in ("train.epochs", "train.batch_size", "seed", "decode.beam_size")] == [
        15,
        8,
        42,
        2,
    ]
    schedule = Schedule.of(values, IMAGES[data])
    epoch, warmup = schedule.steps_per_epoch, schedule.warmup_steps
    assert warmup == 20_000 if data == "coco" else warmup / (15 * epoch) == pytest.approx(20_000 / 212_400, rel=1e-3)
    rates = {0: 4e-4 / warmup, warmup - 1: 4e-4, 8 * epoch - 1: 4e-4, 8 * epoch: 4e-5, 15 * epoch - 1: 4e-5}
    for step, rate in rates.items():
        assert schedule.learning_rate(step) == pytest.approx(rate, rel=5e-3)
    for epochs, before, after in [(3, 0, 0.05), (6, 0.05, 0.1), (9, 0.1, 0.15), (12, 0.15, 0.2)]:
        assert schedule.sampling_probability(epochs * epoch - 1) == pytest.approx(before)
        assert schedule.sampling_probability(epochs * epoch) == pytest.approx(after)


@pytest.mark.parametrize("data", IMAGES)
def test_the_papers_scst_schedule(data):
    schedule = Schedule.of(flatten(load_config(f"{data}_scst")), IMAGES[data])
    epoch = schedule.steps_per_epoch
    assert schedule.last_step == 15 * epoch
    for step, rate in {
        0: 4e-5,
        4 * epoch - 1: 4e-5,
        4 * epoch: 4e-6,
        8 * epoch: 4e-7,
        12 * epoch: 4e-8,
    }.items():
        assert schedule.learning_rate(step) == pytest.approx(rate, rel=1e-4)


def test_the_cosine_schedule_and_validations_within_an_epoch():
    overrides = {
        "train.epochs": 11,
        "train.batch_size": 1,
        "train.warmup_epochs": 1,
        "train.learning_rate": 1,
    }
    schedule = Schedule.of(flatten(load_config("cpu_xe")) | overrides | {"train.validations_per_epoch": 3}, 10)
    assert [schedule.learning_rate(step) for step in (4, 10, 60, 110)] == pytest.approx([0.5, 1, 0.5, 0], abs=1e-6)
    assert [step for step in range(1, 21) if schedule.validates_at(step)] == [4, 7, 10, 14, 17, 20]


def test_every_row_of_table_4_is_an_override_and_another_model():
    refiners = [
        {"model.ddr.layers": 0},
        *({"model.ddr.mode": m} for m in ("spatial", "channel", "parallel", "cascade")),
    ]
    programs = set()
    for dmse, refiner in itertools.product((False, True), refiners):
        config = recipe_of("coco_xe", {"model.dmse.enabled": dmse, "model.backbone.name": "swin_demo", **refiner}).model
        sights = [jax.ShapeDtypeStruct((2, *shape), jnp.float16) for shape in config.feature_shapes]
        program = jax.make_jaxpr(lambda x, config=config: OSIC(config, rngs=nnx.Rngs(0)).encode(x))(sights)
        assert program.out_avals[0].shape == (2, 4, 512)
        programs.add(str(program))
    assert len(programs) == 10


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_coco_xe_lowers_for_cuda_at_full_size(dtype):
    ((step, arguments),) = Rig("coco_xe", {"train.precision": dtype}).programs()
    params = arguments[0].params
    assert sum(p.size for name, p in params.items() if name.startswith("backbone.")) == 195_198_516
    flat, tree = jax.tree.flatten(arguments)
    flat_step = jax.jit(lambda *flat: jax.tree.leaves(step.__wrapped__(*tree.unflatten(flat))))
    exported = jax.export.export(flat_step, platforms=["cuda"])(*flat)
    assert exported.platforms == ("cuda",)
    assert [(a.shape, a.dtype) for a in exported.out_avals] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(arguments[0])
    ]
