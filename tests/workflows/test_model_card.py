"""An export's README.md."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from osic_jax import evaluate, train
from osic_jax.cli import main
from osic_jax.runs.origins import public_name, with_recovered_record
from osic_jax.runs.trained import SHIPPED, open_model
from osic_jax.workflows.model_card import model_card

pytestmark = pytest.mark.usefixtures("without_java")

MARKUP = "<img src=x> `[a](b)` {{ 7 }}\n# www.example.org"


def exported(model, out, *options):
    assert main(["export", "--model", str(model), "--out", str(out), *options]) == 0
    return ModelCard.load(out / "README.md")


def test_the_card_has_the_scores_of_these_weights_and_no_path(xe_run, tmp_path, tmp_path_factory):
    run = shutil.copytree(xe_run, tmp_path / "run")
    scores = evaluate(run)
    cut = evaluate(run, overrides={"data.max_words": 2})
    assert cut["ROUGE-L"] < scores["ROUGE-L"] - 1
    card = exported(run, tmp_path / "out")
    best = open_model(run)
    assert card.data.to_dict() == {
        "library_name": "osic-jax",
        "pipeline_tag": "image-to-text",
        "tags": ["image-captioning", "jax"],
    }
    assert "On 5 test pictures of `data`" in card.text and "every stage: `data`." in card.text
    assert f"{best.step} steps of cross-entropy training on 48 pictures." in card.text
    assert f"| {scores['BLEU-4']:.1f} | n/a | {scores['ROUGE-L']:.1f} | {scores['CIDEr']:.1f} |" in card.text
    assert f"on 7 validation pictures was {best.run.checkpoints.info(best.step)['cider']:.1f}" in card.text
    assert tmp_path_factory.getbasetemp().name not in card.content and "research only" not in card.text
    assert "test pictures" not in exported(run, tmp_path / "wider", "--beam-size", "5").text
    evaluate(run, overrides={"decode.beam_size": 5})
    assert "test pictures" in exported(run, tmp_path / "scored", "--beam-size", "5").text
    again = exported(tmp_path / "out", tmp_path / "again").text
    assert "No scores were recorded" in again and "every stage: `data`." in again
    assert "python caption.py" in model_card(best, tmp_path, "onnx", "float32").text


def test_terms_pass_down_a_chain_of_runs_and_names_stay_text(xe_run, tiny, tmp_path, monkeypatch):
    exported(xe_run, tmp_path / "shipped")
    monkeypatch.setitem(SHIPPED, "osic-siglip", tmp_path / "shipped")
    short = tiny | {"train.max_steps": 1}
    first = train("cpu_xe", tmp_path / "first", short | {"train.init_from": "osic-siglip"})
    data = shutil.copytree(tiny["data.path"], tmp_path / MARKUP)
    second = train("cpu_xe", tmp_path / "second", short | {"train.init_from": first, "data.path": data})
    shutil.rmtree(first)
    card = exported(second, tmp_path / "out", "--checkpoint", "last")
    assert card.data.license == "other" and "research only.** They come from training on `Flickr8k`," in card.text
    assert "Trained from: `first`, `osic-siglip`." in card.text and "COCO's terms" in card.text
    assert ", `Flickr8k`, `a part of COCO`, `data`.\n" in card.text
    assert "Against the model that this run started from: " in card.text
    assert not any(str(tmp_path) in file.read_text() for file in (tmp_path / "out").glob("*.[jm][sd]*"))
    page = MarkdownIt().render(card.text)
    assert "<code>&lt;img src=x&gt; `[a](b)` {{ 7 }}\\n# www.example.org</code>" in page and "<img" not in page


def test_hub_models_are_its_base_models(xe_run, tmp_path):
    model = open_model(xe_run)
    siglip = "google/siglip-base-patch16-224"
    config = model.recipe.config.updated({"model.backbone.name": f"{siglip}@v2", "train.init_from": "lab/captioner"})
    model = replace(model, recipe=replace(model.recipe, config=config), trained_with=config)
    card = model_card(with_recovered_record(model), tmp_path, "osic", "float16")
    assert (card.data.base_model, card.data.base_model_relation) == ([siglip, "lab/captioner"], "finetune")
    assert f"(https://huggingface.co/{siglip}), whose Apache-2.0 licence applies." in card.text
    assert "(https://huggingface.co/lab/captioner), whose terms apply." in card.text


def test_data_is_named_by_one_part_of_its_path():
    names = {
        "/srv/anna/goats": "goats",
        "/srv/anna/goats/captions.csv": "goats",
        "/srv/anna/captions": "captions",
        "/srv/anna/dataset_coco.json": "dataset_coco.json",
        str(Path.home() / "captions.csv"): "captions.csv",
        "captions.csv": "captions.csv",
        "tfds:coco_captions/2014": "tfds:coco_captions/2014",
    }
    assert {path: public_name(path) for path in names} == names
