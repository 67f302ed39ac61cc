"""The hub's real client against a server of our own, which answers as the hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants
from tiny import TINY, dinov2_tensors, write_dinov2

from osic_jax import OsicError
from osic_jax.config import load_config, resolve
from osic_jax.pretrained.backbones import convert_pretrained, load_pretrained
from osic_jax.pretrained.hub import HubError, fetch
from osic_jax.pretrained.locate import locate_pretrained
from osic_jax.runs.export import write_export
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import open_model
from osic_jax.text.words import Vocabulary

OLD = "b" * 40  # The commit that has the tag v1.


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        if self.server.fault == "hang up":
            return
        commit = OLD if self.path.split("/")[-2] in ("v1", OLD) else "a" * 40
        body = (self.server.old_files if commit == OLD else self.server.files).get(name)
        status, code = self.server.fault or ((404, self.server.absent) if body is None else (200, ""))
        body = body if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for header, value in (headers | {"X-Error-Code": code}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in Path(write_dinov2(tmp_path / "served")).iterdir()}
        server.asked, server.fault = [], None
        server.absent = "EntryNotFound"
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


@pytest.mark.parametrize("preprocessor", [{"image_mean": 0.25}, None])
def test_what_has_loaded_once_needs_no_network(hub, preprocessor):
    if preprocessor:
        hub.files["preprocessor_config.json"] = json.dumps(preprocessor).encode()
    config = load_pretrained("lab/net")[0]
    assert config.mean[0] == (0.25 if preprocessor else 0.485)
    hub.asked.clear()
    assert load_pretrained("lab/net")[0] == convert_pretrained("lab/net", locate_pretrained("lab/net"))[0] == config
    assert not hub.asked


def test_a_mirror_that_sends_no_error_codes_gives_the_statistics(hub, capsys):
    hub.absent = ""
    hub.files["preprocessor_config.json"] = b'{"image_mean": 0.25}'
    assert load_pretrained("lab/net")[0].mean[0] == 0.25
    hub.fault = "hang up"
    assert load_pretrained("lab/net")[0].mean[0] == 0.25
    assert "pixel statistics" not in capsys.readouterr().err


def in_shards(tensors):
    places = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    files = {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}
    for file in set(places.values()):
        files[file] = safetensors.numpy.save({name: x for name, x in tensors.items() if places[name] == file})
    return files


def test_a_revision_in_shards_loads_and_an_export_names_it(hub, tmp_path, random_params):
    tensors = dinov2_tensors(seed=1)
    processor = json.dumps({"image_processor": {"image_mean": 0.25}}).encode()
    hub.old_files = {"config.json": hub.files["config.json"], "processor_config.json": processor, **in_shards(tensors)}
    backbone, weights = load_pretrained("lab/net@v1")
    assert backbone.mean[0] == 0.25 and load_pretrained("lab/net")[0].mean[0] == 0.485
    np.testing.assert_equal(weights, load_pretrained(write_dinov2(tmp_path / "whole", tensors))[1])

    hub.asked.clear()
    config = resolve(load_config("cpu_xe"), TINY | {"model.backbone.name": "lab/net@v1"})
    recipe = Recipe(config, backbone, Vocabulary(), {split: {"images": 1} for split in ("train", "val")})
    params = random_params(recipe.blueprint()) | {f"backbone.{name}": x for name, x in weights.items()}
    write_export(tmp_path / "out", recipe, params, 1, "float32")
    assert json.loads((tmp_path / "out/export.json").read_text())["backbone"]["revision"] == OLD
    np.testing.assert_equal(open_model(tmp_path / "out").params, params)
    assert not hub.asked

    locate_pretrained("lab/net@v1").weights[-1].write_bytes(b"damaged")
    with pytest.raises(OsicError, match="does not hold the weights that this model was trained on"):
        open_model(tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model-1.safetensors": None}, "has no model-1.safetensors"),
        ({"model-1.safetensors": b"cut"}, "model-1.safetensors is damaged"),
        ({"model-1.safetensors": safetensors.numpy.save(dinov2_tensors())}, "so does another shard"),
        ({"model.safetensors.index.json": b'{"weight_map": {"a": "../a.safetensors"}}'}, "files beside it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_shard_is_named(tmp_path, change, cause):
    Path(write_dinov2(tmp_path), "model.safetensors").unlink()
    for name, data in (in_shards(dinov2_tensors()) | change).items():
        if data:
            (tmp_path / name).write_bytes(data)
    with pytest.raises(OsicError, match=cause):
        load_pretrained(str(tmp_path))


def test_statistics_out_of_reach_get_a_warning(hub, capsys):
    locate_pretrained("lab/net")
    hub.fault = "hang up"
    assert load_pretrained("lab/net")[0].mean[0] == 0.485
    assert "pixel statistics" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ((401, "GatedRepo"), "is gated. Accept its terms at https://huggingface.co/lab/net"),
        ((404, "RepoNotFound"), "no repository lab/net. Check the spelling"),
        ((404, "EntryNotFound"), "has no config.json"),
        ((403, ""), "HTTP 403.*token"),
        ((503, ""), "HTTP 503.*Try again later"),
        ("hang up", "can't be reached.*Check the network"),
    ],
)
def test_each_failure_gets_its_own_advice(hub, fault, advice):
    hub.fault = fault
    with pytest.raises(HubError, match=advice):
        fetch("lab/net", ["config.json"])
    with pytest.raises(OsicError, match=rf"(?s){advice}.*--config\.model\.backbone\.name=FOLDER"):
        load_pretrained("lab/net")


def test_failures_on_this_side_are_not_blamed_on_the_network(hub, monkeypatch, tmp_path):
    with pytest.raises(HubError, match="Check the spelling"):
        fetch("lab/n--et", ["config.json"])
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "served/config.json"))
    with pytest.raises(HubError, match=r"Could not store.*HF_HOME"):
        fetch("lab/net", ["config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="HF_HUB_OFFLINE"):
        fetch("lab/net", ["config.json"])


def test_a_repository_of_pickles_says_how_to_convert_them(hub):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    with pytest.raises(OsicError, match=r"no model\.safetensors.*save them as one safetensors file"):
        load_pretrained("lab/net")
    assert "pytorch_model.bin" not in hub.asked


TIMM_SWIN = "swin_tiny_patch4_window7_224"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "swinv2"}, "of type 'swinv2'"),
        ({"architecture": "swinv2_tiny_window8_256"}, "of type 'swinv2_tiny"),
        ({"architecture": "swin_s3_tiny_224"}, "of type 'swin_s3"),
        ({"model_type": "dinov2_with_registers"}, "of type 'dinov2_with_registers'"),
        ({"model_type": "bert"}, "of type 'bert'"),
        ({}, "names no type"),
        ({"model_type": "dinov2", "use_swiglu_ffn": True}, "use_swiglu_ffn=True"),
        ({"model_type": "dinov2", "hidden_act": "quick_gelu"}, "hidden_act='quick_gelu'"),
        ({"model_type": "swin", "use_absolute_embeddings": True}, "use_absolute_embeddings=True"),
        ({"model_type": "swin", "hidden_act": "relu"}, "hidden_act='relu'"),
        ({"model_type": "swin", "layer_norm_eps": 1e-6}, "layer_norm_eps"),
        ({"model_type": "swin", "depths": [2, 2, 2]}, "depths"),
        ({"model_type": "swin", "image_size": [224, 448]}, "a square"),
        ({"model_type": "swin", "image_size": 256}, "don't tile"),
        ({"architecture": TIMM_SWIN, "model_args": {"mlp_ratio": 2}}, "mlp_ratio=2"),
        ({"architecture": TIMM_SWIN, "model_args": {"in_chans": 1}}, "in_chans=1"),
        ({"architecture": TIMM_SWIN, "pretrained_cfg": {"std": [0, 0, 0]}}, "std"),
        ({"model_type": "vit", "qkv_bias": False}, "qkv_bias=False"),
        ({"model_type": "vit", "hidden_size": "768"}, "hidden_size='768'"),
        ({"model_type": "vit", "num_attention_heads": 7}, "don't divide"),
        ({"model_type": "vit", "image_size": 60000}, "1 to 64 patches"),
        ({"model_type": "vit", "quantization_config": {"bits": 8}}, "quantization_config"),
        ({"model_type": "siglip", "vision_config": {"hidden_act": "silu"}}, "hidden_act='silu'"),
        ({"model_type": "clip", "vision_config": [1]}, "vision_config"),
    ],
)
def test_what_cannot_load_is_refused_before_its_weights_download(hub, settings, cause):
    hub.files["config.json"] = json.dumps(settings).encode()
    with pytest.raises(OsicError, match=f"(?s)lab/net can't be loaded.*{cause}.*These load"):
        load_pretrained("lab/net")
    assert "model.safetensors" not in hub.asked


def test_a_size_that_cannot_work_is_refused_before_the_weights_download(hub):
    with pytest.raises(OsicError, match="such as 32 or 34"):
        load_pretrained("lab/net", 33)
    assert "model.safetensors" not in hub.asked
