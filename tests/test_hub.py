"""Models and datasets by Hub id, from a small stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import datasets
import pytest
from safetensors.torch import load_file

from dreamtune.families.source import SHORT_NAMES
from tests.helpers import PROMPT, identical, result

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.asked.append(path)
        api = path.startswith("/api/")
        owner, name, *rest = re.sub(r"^/(api/)?(models/|datasets/)?", "", path).split("/") + ["-"] * (
            path.count("/") < 3
        )
        root = self.server.root / owner / name
        files = {file.relative_to(root).as_posix(): file for file in root.rglob("*") if file.is_file()}
        body = None
        if api and rest[:1] == ["tree"]:
            inside = sorted(root.joinpath(*rest[2:]).glob("**/*" if "recursive=true" in self.path.lower() else "*"))
            body = [
                {"type": "file" if item.is_file() else "directory", "size": item.stat().st_size, "oid": COMMIT}
                | {"path": item.relative_to(root).as_posix()}
                for item in inside
            ]
        elif api and files:
            body = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        content = json.dumps(body).encode() if body else b""
        if not api and (file := files.get("/".join(rest[2:]))):
            content = file.read_bytes()
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header(*("ETag", hashlib.sha1(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound"))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def train_online(hub, *words):
    environment = os.environ | {
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.root.with_name("home")),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    usual = ["--steps", "3", "--lr", "1e-3", "--precision", "fp32", "--device", "cpu", "--prompt", PROMPT]
    done = subprocess.run(
        [sys.executable, "-m", "dreamtune", "train", *usual, *words], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_a_hub_model_downloads_what_is_needed_and_only_once(hub, train, tmp_path):
    repo = shutil.copytree(SHORT_NAMES["miniature"], hub.root / "maker/model")
    (repo / "vae/diffusion_pytorch_model.safetensors").rename(repo / "vae/diffusion_pytorch_model.fp16.safetensors")
    for spare in ("model.ckpt", "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.non_ema.safetensors"):
        (repo / spare).write_text("never needed")
    train_online(hub, "photos", "--model", "maker/model", "--output", "first")
    assert not [path for path in hub.asked if path.endswith((".ckpt", ".bin", "non_ema.safetensors"))]
    assert identical(load_file("first/lora.safetensors"), result(train()))
    hub.asked.clear()
    train_online(hub, "photos", "--model", "maker/model", "--output", "second")
    assert hub.asked == []


def test_a_hub_dataset_trains_as_its_folder_does(hub, train, photos):
    (hub.root / "maker/dogs/data").mkdir(parents=True)
    images = [{"bytes": file.read_bytes(), "path": None} for file in sorted(photos.iterdir())]
    dataset = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    dataset.to_parquet(hub.root / "maker/dogs/data/train-00000-of-00001.parquet")
    train_online(hub, "maker/dogs", "--model", "miniature")
    assert identical(load_file("runs/dogs/lora.safetensors"), result(train()))
