"""`--from-checkpoint`, and the replaced tools' ways of saying it."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import dreamtune
from dreamtune import DreamtuneError, Stopped
from dreamtune.run.folder import RunFolder
from tests.helpers import (
    at_step,
    contents,
    distance,
    identical,
    killed_at,
    losses,
    metrics,
    relative_error,
    result,
    sha256,
)


def test_a_lower_rate_from_a_checkpoint_is_the_run_that_had_planned_it(train, listener):
    """The optimizer's moments go along, or the weights would be far apart."""
    planned = train(output="planned", steps=5, schedule="piecewise", schedule_points="0:1,1:1,2:0.25")
    run = train(steps=4, checkpoint_every=1, previews=[{"prompt": "a", "steps": 1}])
    before = contents(run)
    train(steps=5, lr=2.5e-4, from_checkpoint=2)
    assert "goes on from step 2 with lr 0.00025 (was 0.001)" in listener.said
    assert [row["lr"] for row in metrics(run)] == [1e-3] * 2 + [2.5e-4] * 3
    assert relative_error(result(run).values(), result(planned).values()) < 1e-6
    assert RunFolder(run).checkpoint_steps() == [1, 2, 5]
    assert list(RunFolder(run).previews()) == [1, 2]

    later = run / "previous-1"
    kept = contents(run) | contents(later)
    changed = {name for name in before if kept[name] != before[name]}
    assert changed == {"report.html", "dreamtune-files.json", "dreamtune-state.json"}
    assert "<dd>finished</dd>" in (later / "report.html").read_text(encoding="utf-8")
    status = dreamtune.status(later, reporter=listener)
    assert (status["state"], status["step"], status["checkpoints"]) == ("finished", 4, [3, 4])
    assert torch.equal(losses(train(output=later, steps=5))[:4], losses(train(output="straight", steps=4)))


def test_the_same_command_goes_on_where_it_stopped(train, listener):
    again = {"steps": 6, "lr": 5e-4, "from_checkpoint": 1}
    for output in ("unbroken", "run"):
        train(output=output, checkpoint_every=1)
    unbroken = train(output="unbroken", **again)
    at_step(listener, 3, Path("run/STOP").touch)
    with pytest.raises(Stopped):
        train(**again)
    run = train(**again)
    assert "Continuing from step 4" in listener.said
    assert identical(result(run), result(unbroken))
    dreamtune.train(config=run / "settings.toml", steps=7, reporter=listener)
    assert "Continuing from step 6" in listener.said
    assert [path.name for path in run.glob("previous-*")] == ["previous-1"]


def test_the_text_encoders_rate_follows_the_new_one(train, listener):
    train(preset=None, lr=None, rank=1, steps=2, checkpoint_every=1)
    for _ in range(2):
        run = train(preset=None, lr=1e-4, rank=1, steps=2, from_checkpoint=1)
    assert RunFolder(run).settings().text_encoder_lr == 2e-5
    assert listener.said.count("The run goes on") == 1


@pytest.mark.parametrize("change", [{"optimizer": "lion"}, {"ema": True}, {"batch_size": 2, "flip": True}], ids=str)
def test_other_settings_start_from_the_checkpoints_weights(train, change):
    run = train(steps=2, checkpoint_every=1, lr=1e-2)
    start = result(run / "checkpoints/step-000002")
    train(steps=3, from_checkpoint=2, lr=1e-7, **change)
    assert 0 < relative_error(result(run).values(), start.values()) < 1e-4
    # The checkpoint before that was also saved under the first settings.
    train(steps=2, from_checkpoint=1, lr=1e-2)
    assert identical(result(run), start)


def test_what_cannot_go_on_is_refused_and_changes_nothing(train):
    with pytest.raises(DreamtuneError, match="needs a run to go on from"):
        train(from_checkpoint=1)
    run = train(checkpoint_every=1)
    (run / "checkpoints/step-000001/state.safetensors").write_text("damaged")
    before = contents(run / "checkpoints")
    for options, message in (
        ({"from_checkpoint": 7, "steps": 9}, "no checkpoint of step 7. Its checkpoints are of these steps: 1, 2, 3"),
        ({"from_checkpoint": 2, "rank": 2}, "differs from its run in rank"),
        ({"from_checkpoint": 3, "lr": 1e-4}, "nothing to train after step 3"),
        ({"from_checkpoint": 1}, "damaged"),
    ):
        with pytest.raises(DreamtuneError, match=message):
            train(**options)
    assert contents(run / "checkpoints") == before
    assert not list(run.glob("previous-*"))


def test_a_restart_says_how_to_go_on_instead_and_that_works(train, listener):
    run = train()
    train(lr=1e-4, steps=4)
    assert f"give {run / 'previous-1'} as its output and add --from-checkpoint 3" in listener.said
    assert [row["lr"] for row in metrics(train(output=run / "previous-1", lr=1e-4, steps=4, from_checkpoint=3))] == [
        *[1e-3] * 3,
        1e-4,
    ]
    listener.said = ""
    train(rank=2)
    assert "--from-checkpoint" not in listener.said


@pytest.mark.windows
def test_diffusers_resumes_from_an_earlier_checkpoint(dreambooth, listener):
    flags = "--max_train_steps=4 --checkpointing_steps=1"
    out = dreambooth("train_dreambooth_lora.py", flags)
    before = contents(out)
    dreambooth("train_dreambooth_lora.py", f"{flags} --resume_from_checkpoint=checkpoint-1 --learning_rate=1e-4")
    assert [row["lr"] for row in metrics(Path("out.dreamtune"))] == [5e-4] + [1e-4] * 3
    names = [f"{folder}pytorch_lora_weights.safetensors" for folder in ("checkpoint-2/", "checkpoint-4/", "")]
    kept = contents(Path("out.dreamtune/previous-1"))
    assert all(kept[name] == before[name] != contents(out)[name] for name in names)
    assert contents(out / "checkpoint-1").items() == {(names[2], before[f"checkpoint-1/{names[2]}"])}


@pytest.mark.parametrize("flag", ["--resume=Lora/rex-000001-state", "--from-checkpoint=1"])
def test_kohya_resumes_from_an_earlier_state(kohya, listener, flag):
    flags = "--max_train_epochs=4 --save_every_n_epochs=1 --save_state"
    first = load_file(kohya(flags) / "rex.safetensors")
    lora = kohya(f"{flags} {flag}")
    assert "Continuing from step 1" in listener.said
    for folder in (lora, lora / "previous-1"):
        assert identical(load_file(folder / "rex.safetensors"), first)
    with pytest.raises(DreamtuneError, match="no checkpoint of step 9"):
        kohya(f"{flags} --resume=Lora/rex-step00000009-state")


def test_going_back_to_an_epoch_of_another_length_overwrites_nothing(kohya, photos, listener):
    flags = "--max_train_epochs=3 --save_every_n_epochs=1 --save_state"
    before = {sha256(file) for file in kohya(flags).glob("*.safetensors")}
    shutil.copy(photos / "1.png", "img/1_sks dog")
    for _ in range(2):
        lora = kohya(f"{flags} --resume=Lora/rex-000002-state")
    assert before <= set(contents(lora).values())
    assert "This run has finished" in listener.said
    assert not (lora / "previous-2").exists()
    with pytest.raises(DreamtuneError, match="belongs to another run"):
        kohya(f"{flags} --resume=Lora/rex-000002-state --output_name=other")


def test_every_checkpoint_that_diffusers_keeps_can_be_resumed(dreambooth):
    dreambooth("train_dreambooth_lora.py", "--max_train_steps=7 --checkpointing_steps=2 --checkpoints_total_limit=2")
    assert RunFolder(Path("out.dreamtune")).checkpoint_steps() == [4, 6, 7]


@pytest.mark.slow
def test_pinkney_goes_back_to_an_epochs_file_once_even_if_it_is_killed(photos, listener, monkeypatch):
    for image in photos.glob("*.png"):
        image.with_suffix(".txt").write_text("a caption")
    words = ["main.py", "-t", "-b", Path(__file__).parents[1] / "finetune.yaml", "--finetune_from", "miniature"]
    words += ["-l", "runs", "--max_steps", "4", "data.params.train.params.name=photos", "data.params.validation=null"]
    words += ["data.params.batch_size=5", "lightning.modelcheckpoint.params.every_n_train_steps=1"]
    out = dreamtune.run_script([*words, "lightning.modelcheckpoint.params.save_top_k=3"], reporter=listener)
    expected = torch.load(out / "checkpoints/last.ckpt")["state_dict"]
    back = ["main.py", "-t", "-r", out / "checkpoints/epoch=000001.ckpt", "--max_steps", "6"]
    with killed_at(0, monkeypatch, once=lambda: "Continuing from step 2" in listener.said):
        dreamtune.run_script(back, reporter=listener)
    for _ in range(2):
        dreamtune.run_script(back, reporter=listener)
    assert "This run has finished" in listener.said
    assert not back[3].exists()
    assert [path.name for path in out.glob("previous-*")] == ["previous-1"]
    assert identical(torch.load(out / "previous-1/checkpoints/last.ckpt")["state_dict"], expected)
    options = {"prompt": "a star", "steps": 2, "reporter": listener}
    from_file, from_state = (Image.open(*dreamtune.sample(out, checkpoint=step, **options)) for step in (None, 6))
    assert distance(from_file, from_state) < 0.01
