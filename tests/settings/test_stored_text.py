"""Text and names are stored so that they read back the same, or are refused at once."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import dreamtune
from dreamtune import DreamtuneError, Settings
from dreamtune.files import read_json, read_toml, read_yaml
from dreamtune.settings.file import read_settings, write_settings
from dreamtune.settings.overrides import gather_settings

LATIN = "caf\udce9"
PIECES = ["C:", ".", "..", "\\", "\\u00", "0", "t", "n", "dog", '"', "'", " ", *"\t\n\r\b\f\0\x1b\x7f"]
texts = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)


@settings(max_examples=200)
@given(text=texts)
@example(text="sks\tdog")
@example(text="C:\temp\new")
def test_any_text_reads_back_the_same(text):
    assume(text.strip())
    stored = Settings(data="photos", prompt=text, sample_prompt=(text,))
    write_settings(Path("settings.toml"), stored)
    assert read_settings(Path("settings.toml"))["prompt"] == text
    assert gather_settings("settings.toml", {}) == stored


def test_a_run_with_a_tab_in_its_prompt_goes_on(train, listener):
    run = train(prompt="sks\tdog", steps=1)
    dreamtune.train(config=run / "settings.toml", steps=2, reporter=listener)
    assert "Continuing from step 1" in listener.said


@pytest.mark.windows
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_toml, 'format = 3\nprompt = "a\tb"\noutput = "C:\\temp\\new"'),
        (read_json, '{"output": ["C:\\temp\\new"]}'),
        (read_yaml, 'output: "C:\\apps"'),
    ],
)
def test_a_windows_path_written_by_hand_is_still_noticed(read, text):
    Path("config").write_text(text)
    with pytest.raises(DreamtuneError, match="read as escapes in 'C:"):
        read(Path("config"))


@pytest.mark.parametrize(
    ("command", "options"),
    [
        *(("train", {"data": "photos", name: LATIN}) for name in ("data", "output", "model", "name", "prompt")),
        ("train", {"concepts": [{"data": LATIN}]}),
        ("sample", {"source": LATIN, "prompt": "a dog"}),
        ("sample", {"source": "miniature", "prompt": "a dog", "output": LATIN}),
        ("convert", {"source": "miniature", "target": LATIN}),
        ("evaluate", {"run": LATIN}),
        ("check", {"data": LATIN}),
        ("caption", {"data": LATIN}),
        ("demo", {"output": LATIN}),
    ],
)
def test_a_name_that_is_not_utf8_is_refused_before_anything_is_written(command, options):
    with pytest.raises(DreamtuneError, match=r"not valid UTF-8: .*caf\\xe9"):
        getattr(dreamtune, command)(**options)
    assert not os.listdir()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such names")
def test_such_a_name_does_for_an_image_but_not_for_the_cache(train, photos, listener, monkeypatch):
    (photos / "0.png").rename(photos / f"{LATIN}.png")
    assert (train(steps=1) / "report.html").exists()
    monkeypatch.setenv("DREAMTUNE_CACHE", LATIN)
    with pytest.raises(DreamtuneError, match=r"DREAMTUNE_CACHE.*not valid UTF-8"):
        train()
