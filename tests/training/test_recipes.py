"""The bundled configs hold the paper's values, and the full-size model is sound without being run."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from rig import Rig, recipe_of
from workload import SMOLVLM

from osic_jax import OSIC, ModelInput
from osic_jax.config import bundled_names, load_config, resolve
from osic_jax.model.parameters import BACKBONE
from osic_jax.training.schedule import Schedule

IMAGES = {"coco": 113_287, "flickr30k": 29_000, "flickr8k": 6_091}


@pytest.mark.parametrize("name", bundled_names())
def test_bundled_configs_are_valid(name):
    from_the_start = {"model.decoder.name": SMOLVLM} if name == "finetune_vlm" else {}
    config = resolve(load_config(name), {"data.path": "given"} | from_the_start)
    config.check()
    source = f"runs/{name.replace('scst', 'xe')}" if "scst" in name else ""
    tuned = {"finetune": "osic-siglip", "finetune_vlm": SMOLVLM, "finetune_scst": "runs/finetune"}
    assert config.train.init_from == tuned.get(name, source)


@pytest.mark.parametrize("data", IMAGES)
def test_the_papers_xe_schedule(data):
    config = resolve(load_config(f"{data}_xe"), {})
    assert (config.train.epochs, config.train.batch_size, config.seed, config.decode.beam_size) == (15, 8, 42, 2)
    schedule = Schedule.of(config, IMAGES[data])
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
    schedule = Schedule.of(resolve(load_config(f"{data}_scst"), {}), IMAGES[data])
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
    schedule = Schedule.of(resolve(load_config("cpu_xe"), overrides | {"train.validations_per_epoch": 3}), 10)
    assert [schedule.learning_rate(step) for step in (4, 10, 60, 110)] == pytest.approx([0.5, 1, 0.5, 0], abs=1e-6)
    assert [step for step in range(1, 21) if schedule.validates_at(step)] == [4, 7, 10, 14, 17, 20]


def test_an_average_that_is_still_mostly_the_starting_model_is_not_validated():
    def validated(overrides):
        schedule = Schedule.of(resolve(load_config("finetune"), {"train.average": 0.875} | overrides), 40)
        return [step for step in range(1, 26) if schedule.validates_at(step)]

    assert validated({}) == [20, 25]
    assert validated({"train.max_steps": 7})[0] == 7
    assert validated({"train.init_from": ""}) == validated({"train.average": 0.0}) == [5, 10, 15, 20, 25]


def test_every_row_of_table_4_is_an_override_and_another_model():
    refiners = [
        {"model.ddr.layers": 0},
        *({"model.ddr.mode": m} for m in ("spatial", "channel", "parallel", "cascade")),
    ]
    programs = set()
    for dmse, refiner in itertools.product((False, True), refiners):
        config = recipe_of("coco_xe", {"model.dmse.enabled": dmse, "model.backbone.name": "swin_demo", **refiner}).model
        sights = [jax.ShapeDtypeStruct((2, *shape), jnp.float16) for shape in config.feature_shapes]
        program = jax.make_jaxpr(lambda x, config=config: OSIC(config, rngs=nnx.Rngs(0)).read(x).memory)(
            ModelInput(features=sights)
        )
        assert len(sights) == (4 if dmse else 1)  # Nothing is cached that isn't used.
        assert program.out_avals[0].shape == (2, 4, 512)
        programs.add(str(program))
    assert len(programs) == 10


def test_coco_xe_at_full_size_lowers_for_cuda_with_16_bit_products_and_no_loop():
    rig = Rig("coco_xe", {"train.precision": "float16"}, memory=60e9)
    assert sum(p.size for p in BACKBONE.select(rig.trainer.trained).values()) == 195_198_516
    assert rig.trainer.plan[:2] == (False, 1) and 8e9 < rig.trainer.plan.estimate < 14e9
    program = rig.traced().lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"dot_general.*-> tensor<([\dx]+)x(\w+)>", program)
    # DDR's attention is in float32, and is nowhere as wide as 2,048.
    assert {dtype for shape, dtype in products if max(map(int, shape.split("x"))) >= 2048} == {"f16"}
    assert "stablehlo.while" not in re.sub(r"func\.func private @threefry2x32.*?\n  }", "", program, flags=re.S)
