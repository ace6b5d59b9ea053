"""Random histories of a run. Nothing is ever lost, and the command line, the page and the report tell one story."""

import random
import re
from pathlib import Path

import pytest

import dreamtune
from dreamtune import DreamtuneError, Stopped
from dreamtune.web.library import Library
from tests.helpers import at_step, contents, killed_at, sha256

QUIET = dreamtune.Reporter()
ACTIONS = ["repeat", "extend", "change", "go back", "stop", "kill", "kill", "keep best", "arrive", "arrive"]
# By kind of command: its result, and other names at which a user's own file may turn up.
PLACES = {
    "lora": ["lora.safetensors", "checkpoints/mine.ckpt", "samples/0001.png", "logs/a.txt", "report.html"],
    "full": ["model/unet/diffusion_pytorch_model.safetensors", "model/README.md", "checkpoints/step-000002/a.txt"],
    "kohya": ["rex.safetensors", "rex-000002.safetensors", "rex-000004.safetensors", "other.safetensors"],
    "diffusers": ["unet/diffusion_pytorch_model.safetensors", "checkpoint-2/unet/config.json", "README.md"],
}


class History:
    def __init__(self, kind, seed, command, listener, monkeypatch):
        self.kind = kind
        self.rng = random.Random(f"{kind} {seed}")
        self.command = command
        self.listener = listener
        self.monkeypatch = monkeypatch
        self.steps = 2
        self.lr = 1e-3
        self.precious = set()  # digests
        self.strangers = {}  # the user's files, by where they lie
        self.status = None

    def train(self, from_checkpoint=None):
        self.command(self.steps, self.lr, from_checkpoint)

    def act(self, action):
        """Returns the states that the run may then be in."""
        if action in ("extend", "stop", "kill", "go back"):
            self.steps += self.rng.choice([2, 3])
        if action == "change" or (action in ("go back", "kill") and self.rng.random() < 0.4):
            self.lr *= 0.5
        if action in ("repeat", "extend", "change"):
            self.train()
        elif action == "go back":
            self.train(self.rng.choice(self.status["checkpoints"] or [None]))
        elif action == "stop":
            at_step(self.listener, self.steps - 2, Path("runs/out/STOP").touch)
            with pytest.raises(Stopped):
                self.train()
            return {"stopped"}
        elif action == "kill":
            with killed_at(self.rng.randrange(1, 14 if self.kind in ("lora", "kohya") else 45), self.monkeypatch):
                self.train()
            return {"killed", "finished"}
        else:
            self.keep_best() if action == "keep best" else self.arrive()
            return {self.status["state"]}
        return {"finished"}

    def keep_best(self):
        step = self.rng.choice(self.status["checkpoints"] or [1])
        options = {"prompt": "a", "steps": 1, "count": 1, "dino_model": "none", "clip_model": "none"}
        try:
            dreamtune.evaluate("runs/out", keep="best", checkpoint=step, reporter=self.listener, **options)
        except DreamtuneError as error:
            assert re.search("--keep|no checkpoint", str(error))
        else:
            assert dreamtune.status("runs/out", reporter=QUIET)["result"]["step"] == step

    def arrive(self):
        path = Path("runs/out", self.rng.choice(PLACES[self.kind]))
        if path.exists():  # what the user overwrites is the user's to lose
            self.precious.discard(sha256(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.rng.randbytes(20))
        self.strangers[path] = sha256(path)
        self.precious.add(sha256(path))

    def check(self, states, action):
        self.status = status = dreamtune.status("runs/out", reporter=self.listener)
        assert status["state"] in states
        if status["state"] == "finished" and action in ("repeat", "extend", "change", "go back"):
            assert status["step"] == status["steps"] == self.steps
            assert str(Path("runs/out", PLACES[self.kind][0]).absolute()) in status["result"]["files"]

        handed_over = status["result"]["files"] if status["result"] else {}
        assert all(sha256(Path(file)) == digest for file, digest in handed_over.items())
        assert not {*handed_over.values()} & {*self.strangers.values()}
        self.precious |= set(handed_over.values())
        assert self.precious <= set(contents(Path("runs")).values())
        for path, digest in list(self.strangers.items()):
            if not path.exists() or sha256(path) != digest:
                assert action == "kill" or "Moved to" in self.listener.said
                assert path.suffix in (".safetensors", ".json", ".html")  # only what was in the way
                del self.strangers[path]

        (run,) = Library(Path("runs").absolute()).runs()
        page = run.status()
        assert (page.state, page.step) == (status["state"], status["step"])
        assert (page.result and page.result.step) == (status["result"] and status["result"]["step"])
        report = run.folder.path / "report.html"
        if status["steps"] and report.relative_to(Path.cwd()) not in self.strangers:
            facts = dict(re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", report.read_text(encoding="utf-8")))
            assert (facts["State"], facts["Steps"].split()[0]) == (status["state"], str(status["step"]))
            assert facts.get("Result") == (page.result and page.result.describe())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", PLACES)
@pytest.mark.slow
def test_a_random_history_loses_nothing(kind, seed, train, kohya, dreambooth, listener, monkeypatch):
    def command(steps, lr, step):
        old = f"--output_dir=runs/out --max_train_steps={steps} --learning_rate={lr}"
        if kind == "kohya":
            back = f"--resume=rex-{step:06d}-state" if step else ""
            kohya(f"{old} --save_every_n_epochs=1 --save_last_n_epochs=2 --save_state {back}")
        elif kind == "diffusers":
            back = f"--resume_from_checkpoint=checkpoint-{step}" if step else ""
            dreambooth("train_dreambooth.py", f"{old} --checkpointing_steps=2 --checkpoints_total_limit=1 {back}")
        else:
            options = {"checkpoint_every": 2, "keep_checkpoints": 2, "from_checkpoint": step}
            train(output="runs/out", method=kind, steps=steps, lr=lr, **options)

    history = History(kind, seed, command, listener, monkeypatch)
    for action in ["repeat", *history.rng.sample(ACTIONS, len(ACTIONS)), "repeat"]:
        print(action)
        listener.said = ""
        history.check(history.act(action), action)
