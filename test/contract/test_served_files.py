"""Files over HTTP, for launches that no test server has: from the Hub, on nodes, read-only."""

from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from huggingface_hub import constants

from sgl_eagle3.findings import Refusal

COMMIT = "c" * 40


def test_configs_and_weights_are_found_in_their_two_caches(tmp_path, monkeypatch):
    import torch
    from safetensors.torch import load, save

    from sgl_eagle3_srt.live import files

    embedding = {"model.embed_tokens.weight": torch.ones(2, 2)}
    weights = save(embedding | {"model.layers.0.mlp.up_proj.weight": torch.ones(2)})
    configs = dict.fromkeys(("config.json", "tokenizer.json", "notes.txt"), b"{}")
    for cache, contents in (("default", configs), ("downloads", {"model.safetensors": weights})):
        repository = tmp_path / cache / "models--owner--name"
        (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
        for name, data in contents.items():
            (snapshot / name).write_bytes(data)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)
    (template := tmp_path / "own.jinja").write_text("{{ messages }}")
    launch = SimpleNamespace(
        revision=None,
        download_dir=str(tmp_path / "downloads"),
        chat_template=str(template),
        **dict.fromkeys(("speculative_draft_model_path", "tokenizer_path"), "owner/name"),
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    for getter in ("get_model", "get_spec", "get_serving"):
        monkeypatch.setattr(files, getter, lambda: launch)

    def read(contents):
        return {name: b"".join(chunks()) for name, chunks in contents.items()}

    head = read(files._of_head({"delivered": None, "path": str(snapshot)}))
    assert head == {"config.json": b"{}", "model.safetensors": weights}
    target = read(files._of_target({"path": "owner/name", "is_on_disk": True}))
    assert load(target.pop("model.safetensors")).keys() == embedding.keys()
    assert target.pop("chat_template.jinja") == template.read_bytes()
    assert target == {"config.json": b"{}", "tokenizer.json": b"{}"}
    with pytest.raises(Refusal, match="no longer hold"):
        files._of_target({"path": "owner/name", "is_on_disk": False})


@pytest.mark.parametrize(("nodes", "cause"), [(2, "several nodes"), (1, "TMPDIR")])
def test_a_server_that_cannot_keep_a_delivery_says_why(tmp_path, monkeypatch, nodes, cause):
    from sgl_eagle3_srt.live import swap

    monkeypatch.setattr(swap, "get_parallel", lambda: SimpleNamespace(nnodes=nodes))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    app = FastAPI()
    app.post("/deliver")(swap.SwapRoutes(SimpleNamespace(ask=None)).deliver)
    with pytest.raises(Refusal, match=cause):
        TestClient(app).post("/deliver", files={"config.json": b"{}"})
