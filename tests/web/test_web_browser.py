"""The page in a real Chromium."""

import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

import dreamtune
from dreamtune.files.records import write_record
from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.settings.train import TABLES
from dreamtune.web.library import Library
from tests.helpers import metrics, photo, stock_pipeline
from tests.web.test_web import PATIENCE, mark_killed, wait_for
from tests.web.test_web_server import serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)> {{ 1 + 1 }} `${1}`"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


@pytest.fixture
def page(tmp_path):
    """Fails the test if the page asks another origin for anything, raises an error, or runs a user's text."""
    foreign, errors = [], []

    def note(url):
        if urlsplit(url).scheme not in ("data", "blob") and urlsplit(url).netloc != urlsplit(page.url).netloc:
            foreign.append(url)

    expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[*QUIET, "--disable-gpu"])
        page = browser.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: request.is_navigation_request() or note(request.url))
        page.on("websocket", lambda connection: note(connection.url))
        page.on("console", lambda message: "Content Security Policy" in message.text and foreign.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog.message) or dialog.dismiss())
        yield page
        browser.close()
    for run in Library(tmp_path / "runs").runs():
        for job in (run.training, run.sampling, run.scoring, run.converting):
            job.kill()
    assert not foreign and not errors


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose_base(page, title):
    page.locator(".q-select.bases").click()
    page.get_by_role("option", name=re.compile(f"^{title}")).click()
    expect(page.get_by_role("listbox")).to_have_count(0)


def expect_state(page, state):
    expect(page.locator(".badge").first).to_have_text(state)


def expect_images(page, selector, count):
    expect(page.locator(selector)).to_have_count(count)
    for image in page.locator(selector).all():
        image.scroll_into_view_if_needed()
        expect(image).not_to_have_js_property("naturalWidth", 0)


def download(page):
    with page.expect_download() as started:
        page.get_by_role("link", name="Download").first.click()
    started.value.save_as(path := Path(started.value.suggested_filename).absolute())
    return path


@pytest.mark.slow
def test_from_photos_to_a_file_that_diffusers_loads(page, photos, tmp_path):
    run = tmp_path / "runs" / "dog"
    (photos / "broken.jpg").write_text("no image")
    with serving(tmp_path) as link:
        page.goto(link)
        page.get_by_text("Train your first model").click()
        expect(page.get_by_label("Name", exact=True)).to_have_attribute("placeholder", "my-model")
        page.locator("input[type=file]").set_input_files(sorted(photos.iterdir()))
        expect(page.get_by_text("broken.jpg: not an image")).to_be_visible()
        expect_images(page, ".tile img", 5)
        page.get_by_label("Caption of 0.png").fill(MARKUP)
        expect(page.get_by_text("Saved", exact=True)).to_be_visible()
        expect(page.get_by_text(f"Trained as: sks, {MARKUP}", exact=True)).to_be_visible()
        page.get_by_label("What it is").fill("dog")
        choose_base(page, "Miniature")
        expect(page.get_by_label("Steps", exact=True)).to_have_value("")
        page.get_by_label("Steps", exact=True).fill("100000")
        page.get_by_label("Preview prompts").fill(MARKUP)
        page.get_by_text("The same as a command").click()
        expect(page.locator(".command")).to_contain_text(
            re.compile("a photo of sks dog.*--preset=object.*--steps=100000.*onerror")
        )
        press(page, "Start training")
        expect(page.get_by_text(re.compile(r"Step \d+ of 100,000 · about .* left"))).to_be_visible()
        page.goto("about:blank")
    reached = (run / "metrics.jsonl").stat().st_size
    wait_for(lambda: (run / "metrics.jsonl").stat().st_size > reached)

    with serving(tmp_path) as link:
        page.goto(link)
        expect_state(page, "Training")
        page.get_by_text("dog", exact=True).click()
        expect(page.locator(".chart svg")).to_be_visible()
        expect(page.get_by_text(MARKUP, exact=True)).to_be_visible()
        press(page, "Stop")
        expect_state(page, "Stopped")
        before, settings = metrics(run), run / "settings.toml"
        # So long a run could not end before it was stopped. Now it may.
        settings.write_text(settings.read_text().replace("steps = 100000", f"steps = {len(before) + 3}"))
        press(page, "Resume")
        expect_state(page, "Finished")
        assert metrics(run)[:-3] == before

        page.get_by_role("tab", name="Try prompts").click()
        page.get_by_label("What to generate").fill("sks dog on grey\nsks dog on red")
        press(page, "Generate")
        expect_images(page, ".figures img", 2)
        expect(page.locator(".figures")).to_contain_text("sks dog on red")
        file = download(page)

    assert [path.read_text() for path in (tmp_path / "runs").rglob("0.txt")] == [MARKUP]
    assert file.name == "dog.safetensors" and file.read_bytes() == (run / "lora.safetensors").read_bytes()
    pipeline = stock_pipeline(SHORT_NAMES["miniature"])
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    assert any(weight.any() for name, weight in pipeline.unet.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_the_form_shows_each_mistake_at_its_cause(page, photos, tmp_path):
    for number in range(5, 25):
        photo(seed=number).save(photos / f"more-{number:02d}.png")
    (photos / "metadata.csv").write_text("file_name,text\n0.png,from the table\n")
    (photos / "more-99.png").write_text("no image")
    with serving(tmp_path) as link:
        page.goto(link + "new")
        expect(page.get_by_label("Name", exact=True)).to_have_attribute("placeholder", "my-model")
        offered = {declared.name for declared, _ in dreamtune.Settings.declarations()} - {"data", "output", "resume"}
        expect(page.locator(".field:has(> .problem)")).to_have_count(len(offered - {*TABLES}))
        press(page, "Start training")
        expect(page.get_by_text("Add some photos first.")).to_be_visible()

        press(page, "Use a folder")
        expect(page.get_by_label("Folder", exact=True)).not_to_have_value("")
        page.get_by_label("Folder", exact=True).fill(f'"{photos}"')
        press(page, "Use this folder")
        expect(page.locator(".tile")).to_have_count(20)
        expect(page.get_by_label("Caption of 0.png")).to_have_value("from the table")
        expect(page.get_by_label("Caption of 0.png")).not_to_be_editable()
        press(page, "2")
        page.get_by_label("Caption of more-99.png").scroll_into_view_if_needed()
        expect(page.locator(".tile", has_text="more-99.png")).to_contain_text("not an image")

        page.get_by_label("Steps", exact=True).fill("many")
        expect(page.locator(".field", has_text="“Steps” must be a whole number")).to_be_visible()
        page.get_by_label("Steps", exact=True).fill("")
        choose_base(page, "Another")
        page.get_by_label("Model", exact=True).fill("./nowhere")
        press(page, "Start training")
        expect(page.locator(".card", has_text="1. Photos")).to_contain_text("1 file must be mended or removed")
        (photos / "more-99.png").unlink()
        press(page, "Start training")
        expect(page.locator(".card", has_text="3. Base model")).to_contain_text("There is no model ./nowhere")
        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value("./nowhere")
        expect(page.get_by_text("25 photos")).to_be_visible()
    assert not any((tmp_path / "runs").iterdir())


@pytest.mark.slow
def test_a_full_run_from_the_command_line_is_scored_and_becomes_a_single_file(page, train, tmp_path, monkeypatch):
    from diffusers import UNet2DConditionModel

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))  # scores as without DINO and CLIP, on any machine
    name = "dog #1 100% & co"
    run = train(output=tmp_path / "runs" / name, method="full", steps=1)
    with serving(tmp_path) as link:
        page.goto(link)
        expect_state(page, "Finished")
        page.get_by_text(name).click()
        page.get_by_role("tab", name="Compare").click()
        page.get_by_role("button", name="Make a single file").last.click()
        file = download(page)
        press(page, "Score checkpoints")
        expect(page.locator(".head")).to_contain_text("Recommended")
        expect(page.locator(".note")).to_contain_text("No Likeness")
        expect_images(page, ".table img", 4)
        with page.expect_popup() as opened:
            page.get_by_role("link", name="Report").click()
        expect(opened.value.locator("body")).to_contain_text("ComfyUI")
        opened.value.close()
        page.get_by_text("Start another like it").click()
        expect(page.get_by_label("Steps", exact=True)).to_have_value("1")
        expect(page.locator(".q-select.bases")).to_contain_text("Miniature")
    loaded = UNet2DConditionModel.from_single_file(str(file), config=str(run / "model"), subfolder="unet")
    trained = UNet2DConditionModel.from_pretrained(run / "model/unet").state_dict()
    torch.testing.assert_close(loaded.state_dict(), trained, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_an_open_page_follows_a_run_until_it_is_gone(page, train, listener, tmp_path, monkeypatch):
    def interrupt(task, done, total, detail=""):
        if task == "Training" and done == 4:
            expect_state(page, "Training")
            expect(page.locator(".result")).to_contain_text(f"Result: step {best}, the best of 2")
            assert download(page).read_bytes() == kept
            (run / "STOP").touch()

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    options = {"output": tmp_path / "runs" / "dog", "name": "rex", "checkpoint_every": 1}
    run = train(**options, steps=2)
    best = dreamtune.evaluate(run, keep="best", device="cpu", steps=1, count=1, reporter=listener)["recommended"]
    kept = (run / "lora.safetensors").read_bytes()
    write_record(tmp_path / "runs/later/run.json", {"format": 99})
    with serving(tmp_path) as link:
        page.goto(link)
        expect(page.locator(".run", has_text="later")).to_contain_text("Unreadable")
        page.get_by_text(f"Result: step {best}, the best of 2").click()
        page.get_by_role("tab", name="Compare").click()
        expect(page.get_by_text("Recommended", exact=True)).to_be_visible()

        monkeypatch.setattr(listener, "progress", interrupt)
        with pytest.raises(dreamtune.Stopped):
            train(**options, steps=50)
        expect_state(page, "Stopped")
        expect(page.locator(".note")).to_contain_text("Score it again")
        expect(page.get_by_text("Recommended", exact=True)).to_have_count(0)
        mark_killed(run)
        expect_state(page, "Killed")
        assert download(page).read_bytes() == kept

        shutil.rmtree(run)
        expect(page.get_by_text("This run is gone.")).to_be_visible()
        expect(page.get_by_role("button")).to_have_count(0)
    assert not run.exists()


@pytest.mark.slow
def test_an_edit_from_the_terminal_goes_on_and_the_form_follows_the_family(page, train, tiny_flow, photos, tmp_path):
    before = shutil.copytree(photos, tmp_path / "before").rename(photos / "before")
    options = {"model": str(tiny_flow("klein")), "references": [before], "resolution": 64, "preset": "object"}
    run = train(output=tmp_path / "runs/sketch", steps=2, **options)
    with serving(tmp_path) as link:
        page.goto(link + "runs/sketch")
        press(page, "Train longer")
        press(page, "Go on")
        expect(page.locator(".result")).to_contain_text("step 3")
        expect_state(page, "Finished")
        wait_for(lambda: not Library(run.parent).find("sketch").training.state().running)
        page.get_by_role("tab", name="Try prompts").click()
        page.get_by_label("Images to edit").fill(str(before / "3.png"))
        press(page, "Generate")
        expect_images(page, ".figures img", 1)
        assert page.locator(".figures img").evaluate("image => image.naturalWidth > image.naturalHeight")
        assert download(page).read_bytes() == (run / "lora.safetensors").read_bytes()

        page.get_by_text("Start another like it").click()
        expect_images(page, ".tile img", 5)  # and not the references among them
        choose_base(page, "SD 1.5")
        expect(page.locator(".field .problem:visible")).to_contain_text("has no effect on SD 1.x")
        choose_base(page, "FLUX.2 klein 9B")
        expect(page.locator(".q-select.bases")).to_contain_text("about 35 GB · Licence: FLUX, non-commercial")
        expect(page.locator(".problem:visible")).to_have_count(0)
        expect(page.get_by_label("Loss weighting")).to_be_visible()
        expect(page.get_by_label("Min snr")).to_be_hidden()
        page.get_by_text("The same as a command").click()
        expect(page.locator(".command")).to_contain_text(re.compile("--references=.*--model=klein-9b"))
