"""Imports from URLs, with real servers."""

import functools
import http.server
import json
import shutil
import tempfile
import threading

import fsspec
import pytest
import safetensors.torch
import torch

from ckptd import DamageError, NotFoundError, StoreError
from ckptd_client.importing import import_checkpoint
from support.states import assert_same

WEIGHTS = {"a.weight": torch.arange(3.0), "b.weight": torch.arange(4.0)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "served" / "model").mkdir(parents=True)
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(WEIGHTS, 1)}
    for name, file in files.items():
        safetensors.torch.save_file({name: WEIGHTS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    torch.save(WEIGHTS, folder / "other.pt")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    yield folder
    assert not list((tmp_path / "tmp").glob("ckptd-import-*"))


@pytest.fixture
def served(folder):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            return self.send_error(403) if "wrong" in self.path else super().send_head()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/model", asked
        server.shutdown()


def test_files_indexes_and_folders_come_from_any_url(folder, served, s3_url, runs):
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(folder), f"{s3_url}/model", recursive=True)
    archive, (web, asked) = shutil.make_archive(folder.parent / "packed", "zip", folder.parent, "model"), served
    urls = [f"{web}/", f"{web}/model.safetensors.index.json?sig=secret", f"{s3_url}/model", f"{s3_url}/model/other.pt"]
    for number, url in enumerate([*urls, f"zip://model::file://{archive}", folder.as_uri()]):
        notes = import_checkpoint(url, f"run-{number}", store=runs.store).notes
        assert_same(dict(runs.load(f"run-{number}")["model"]), WEIGHTS, url)
        assert "ckptd-import-" not in str(notes)
    assert "/model/model-00002-of-00002.safetensors?sig=secret" in asked and "/model/other.pt" not in asked


def test_errors_name_the_url_and_not_its_secrets(folder, served, s3_url, store):
    web = served[0]
    (folder / "other.pt").write_bytes((folder / "other.pt").read_bytes()[:-9])
    (folder / "model-00002-of-00002.safetensors").unlink()
    for url, kind, cause in [
        (f"{web}/other.pt?sig=secret", DamageError, f"{web}/other.pt is cut short"),
        (f"{web}/model.safetensors.index.json", DamageError, "00002-of-00002.safetensors', which is missing"),
        (f"{web}/absent.pt?sig=secret", NotFoundError, f"{web}/absent.pt"),
        (f"{web}/other.pt?sig=wrong-secret", StoreError, "403"),
        (f"{s3_url}/absent", NotFoundError, f"{s3_url}/absent"),
        ("nonsense://model.pt", StoreError, "nonsense"),
    ]:
        with pytest.raises(kind, match=cause) as caught:
            import_checkpoint(url, "run", store=store)
        assert "secret" not in str(caught.value) and not caught.value.__cause__
