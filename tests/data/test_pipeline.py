import multiprocessing
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from demo_truth import is_true_of
from PIL import Image

from osic_jax import OsicError
from osic_jax.config import DataOptions
from osic_jax.data.augment import load_augmented
from osic_jax.data.pipeline import EncodedCaptions, Inputs, Pixels, TrainingBatches, stream
from osic_jax.data.records import ImageFile, Record
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.sources.shapes import Scene, scenes
from osic_jax.text.tokens import END, SPECIAL_WORDS
from osic_jax.text.words import Vocabulary

COUNT = 19


@pytest.fixture
def batches(tmp_path):
    """Image i is grey level 10 * i, and has i % 3 + 1 captions of the one word 4 + i."""
    for i in range(COUNT):
        Image.new("RGB", (9, 9), (10 * i,) * 3).save(tmp_path / f"{i}.png")
    pixels = Pixels([ImageFile(str(tmp_path / f"{i}.png")) for i in range(COUNT)], 4)
    words = Vocabulary([*SPECIAL_WORDS, *(f"w{i}" for i in range(COUNT))])
    records = [Record(i, image, (f"w{i}",) * (i % 3 + 1)) for i, image in enumerate(pixels.images)]
    captions = EncodedCaptions(records, words, 5)
    captions.buckets = [4, 8]
    return TrainingBatches(Inputs([pixels]), COUNT, 8, seed=1, captions=captions)


def test_images_keep_their_captions_and_each_epoch_is_a_new_shuffle(batches):
    epochs = [np.concatenate([batches(step).images.ravel() for step in steps]) for steps in ((0, 1), (2, 3))]
    assert [len(set(epoch)) for epoch in epochs] == [16, 16]
    assert epochs[0].tolist() != epochs[1].tolist()
    batch = batches(3)
    for i, pixels, targets in zip(batch.images[0], batch.inputs.pixels[0], batch.captions.targets[0], strict=True):
        assert pixels.mean() == 10 * i
        assert targets[targets > 0].tolist() == [4 + i, END] * (i % 3 + 1)


def test_hosts_and_micro_batches_divide_the_same_batch(batches):
    whole = replace(batches, inputs=Inputs([replace(batches.inputs.views[0], augment=True)]))
    shares = [replace(whole, micro_batches=2, host=host, hosts=2)(5) for host in range(2)]
    for part in (lambda b: b.images, lambda b: b.inputs.pixels, lambda b: b.captions.targets):
        joined = np.concatenate([part(share) for share in shares], axis=1)
        np.testing.assert_array_equal(joined.ravel(), part(whole(5)).ravel())


def test_an_image_that_breaks_during_training_is_named_once_and_another_takes_its_place(batches, tmp_path, capsys):
    before = [batches(step).images.ravel() for step in range(8)]
    broken = before[0][3]
    (tmp_path / f"{broken}.png").write_text("gone")
    with stream(batches, 0, 8, may_skip=1) as loaded:
        whole = list(loaded)
    assert capsys.readouterr().err.count(f"/{broken}.png") == 1
    for batch, planned in zip(whole, before, strict=True):
        assert ((batch.images[0] == planned) == (planned != broken)).all()
        assert batch.inputs.pixels[0].mean((1, 2, 3)).tolist() == (10 * batch.images[0]).tolist()
        assert batch.captions.targets[0, :, 0].tolist() == (4 + batch.images[0]).tolist()
    with stream(batches, 3, 8) as resumed:
        assert [batch.images.tolist() for batch in resumed] == [batch.images.tolist() for batch in whole[3:]]
    with (
        pytest.raises(OsicError, match=rf"(?s){broken}\.png.*max_bad_share"),
        stream(batches, 0, 2, may_skip=0) as loaded,
    ):
        list(loaded)


def test_workers_give_the_same_batches_and_hold_no_shared_memory(batches):
    with stream(batches, 0, 6, workers=1) as loaded:
        for step, batch in enumerate(loaded):
            np.testing.assert_array_equal(batch.inputs.pixels, batches(step).inputs.pixels)
        workers = multiprocessing.active_children()
        for maps in (Path(f"/proc/{worker.pid}/maps") for worker in workers):
            assert not maps.exists() or "/dev/shm" not in maps.read_text()
    assert (step, len(workers), multiprocessing.active_children()) == (5, 1, [])


def test_a_worker_that_dies_is_an_error_and_no_hang():
    with pytest.raises(OsicError, match=r"data\.workers"), stream(os._exit, 1, 5, workers=1) as loaded:
        list(loaded)


def test_augmentation_varies_but_keeps_sides_and_colours(tmp_path):
    picture = np.zeros((60, 60, 3), np.uint8)
    picture[:, :30, 0] = picture[:, 30:, 2] = 200
    Image.fromarray(picture).save(tmp_path / "a.png")
    views = [
        load_augmented(ImageFile(str(tmp_path / "a.png")), 32, np.random.default_rng(s), "bicubic") for s in range(20)
    ]
    assert len({view.tobytes() for view in views}) > 15
    for view in views:
        assert view[:, :10, 0].min() > 170 and view[:, -10:, 2].min() > 170
        assert view[:, :10, 1:].max() == view[:, -10:, :2].max() == 0


@pytest.mark.parametrize(
    ("caption", "true"),
    [
        ("a red circle to the left of a blue square", True),
        ("a blue square to the right of a red circle", True),
        ("a picture of a blue square and a red circle", True),
        ("a red circle to the right of a blue square", False),
        ("a red circle above a blue square", False),
        ("a red square next to a blue circle", False),
        ("a red circle", False),
        ("a red circle next to a", False),
    ],
)
def test_the_demos_judge(caption, true):
    assert is_true_of(Scene("row", ("red circle", "blue square")), caption) == true


def test_the_demos_references_are_true_of_their_scenes(tiny):
    described = [scene for _, scene in scenes({"all": 60})]
    for record in open_dataset(DataOptions(tiny["data.path"])).splits["train"]:
        scene = described[int(record.id.removesuffix(".png"))]
        assert len(set(record.captions)) == 4 and all(is_true_of(scene, text) for text in record.captions)


def test_pixels_are_resized_with_the_given_filter_when_augmented_too(tmp_path):
    Image.fromarray(np.uint8([[0, 200], [200, 0]])).save(tmp_path / "a.png")
    pixels = Pixels([ImageFile(str(tmp_path / "a.png"))], 32, "nearest", augment=True)
    assert len(np.unique(pixels.load(0))) == len(np.unique(pixels.load(0, [1]))) == 2


def test_an_images_views_take_turns_in_training_and_validation_sees_the_whole_picture(tmp_path):
    ramp = np.tile(np.arange(0, 240, 4, dtype=np.uint8), (60, 1))
    Image.fromarray(ramp).save(tmp_path / "a.png")
    inputs = Inputs([Pixels([ImageFile(str(tmp_path / "a.png"))], 60, view=view) for view in range(3)])
    whole, mirrored, corner = (inputs.load([0], 0, epoch).pixels[0, 0, :, 0] for epoch in range(3))
    np.testing.assert_array_equal(whole, ramp[0])
    np.testing.assert_allclose(mirrored[[0, -1]], [216, 20], atol=2)
    np.testing.assert_allclose(corner[[0, -1]], [0, 196], atol=2)
    np.testing.assert_array_equal(inputs.load([0], epoch=1).pixels[0, 0, :, 0], whole)
