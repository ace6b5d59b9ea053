"""Reading weights, by mapping the file and, as on Windows, without."""

import json
import shutil
import weakref
import zipfile
from pathlib import Path

import pytest
import safetensors
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from safetensors.torch import load_file, save_file

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.models.sources.loading import load_network
from dreamtune.models.sources.locate import SHORT_NAMES, locate
from dreamtune.run.folder import RunFolder
from dreamtune.tensors import weight_files
from dreamtune.tensors.unmapped import Extent
from dreamtune.tensors.weight_files import DamagedError, WeightFile
from dreamtune.training.state_file import read_numerics, read_state
from tests.helpers import identical, result

pytestmark = pytest.mark.windows


def forbid_mapping(monkeypatch):
    """Windows' way of reading. Mapping a file fails the test, except for the small entries of the cache."""

    def refuse(*_, **__):
        pytest.fail("A file was mapped.")

    monkeypatch.setattr(weight_files, "MAY_MAP", False)
    monkeypatch.setattr(weight_files, "safe_open", refuse)
    monkeypatch.setattr(safetensors, "safe_open", refuse)
    real = torch.load
    monkeypatch.setattr(torch, "load", lambda *args, **kw: refuse() if kw.get("mmap") else real(*args, **kw))


@pytest.fixture
def most_held(monkeypatch):
    """Returns the most bytes of stored tensors that were in memory at once since it was last called."""
    forbid_mapping(monkeypatch)
    held = []
    peaks = []
    real = Extent.read

    def read(extent, path):
        tensor = real(extent, path)
        held.append(weakref.ref(tensor))
        peaks.append(sum(other().nbytes for other in held if other() is not None))
        return tensor

    def peak():
        most = max(peaks, default=0)
        peaks.clear()
        return most

    monkeypatch.setattr(Extent, "read", read)
    return peak


def assorted():
    numbers = 50 * torch.rand(3, 5, generator=torch.Generator().manual_seed(0))
    kinds = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    kinds += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
    return {str(kind): numbers.to(kind) for kind in kinds} | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0)}


def same(found, expected):
    def described(tensors):
        return {name: (tensor.dtype, tensor.shape, tensor.double().tolist()) for name, tensor in tensors.items()}

    return described(found) == described(expected)


def test_safetensors_read_without_mapping_are_what_the_library_wrote(monkeypatch):
    tensors = assorted()
    save_file(tensors, "all.safetensors", {"note": "é"})
    forbid_mapping(monkeypatch)
    file = WeightFile(Path("all.safetensors"))
    assert same(file.tensors(), tensors)
    assert file.dtypes == {name: tensor.dtype for name, tensor in tensors.items()}
    assert file.metadata == {"note": "é"}
    assert list(file.tensors(("sc", "em"))) == ["empty", "scalar"]


@pytest.mark.parametrize("form", ["zip", "old", "zipped again", "compressed"])
def test_pickles_read_without_mapping_are_what_torch_wrote(most_held, form):
    whole = torch.arange(60.0).view(6, 10)
    tensors = {name: tensor for name, tensor in assorted().items() if "float8" not in name}
    tensors |= {"turned": whole.T, "slice": whole[2:5, 3::2], "parameter": torch.nn.Parameter(whole + 1)}
    content = {"state_dict": tensors, "metadata": {"note": "x"}}
    torch.save(content, "all.ckpt", _use_new_zipfile_serialization=form != "old")
    if form in ("zipped again", "compressed"):
        method = zipfile.ZIP_DEFLATED if form == "compressed" else zipfile.ZIP_STORED
        with zipfile.ZipFile(Path("all.ckpt").rename("first")) as first, zipfile.ZipFile("all.ckpt", "w", method) as to:
            for name in first.namelist():
                to.writestr(name, first.read(name))
    file = WeightFile(Path("all.ckpt"))
    assert (file.shapes["turned"], file.metadata, most_held()) == ((10, 6), {"note": "x"}, 0)
    assert same(file.tensors(), tensors)
    assert form != "zip" or most_held() > 0  # in place, and not whole


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: b"",
        lambda content: b"<html>Log in to download</html>",
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content.replace(b"[2,3]", b"[3,3]"),
        lambda content: content.replace(b"F32", b"F31"),
        lambda content: content.replace(b'"shape"', b'"shapy"'),
    ],
)
def test_a_header_that_does_not_fit_its_file_is_damage(spoil):
    path = Path("one.safetensors")
    path.write_bytes(spoil(safetensors.torch.save({"weight": torch.ones(2, 3)})))
    with pytest.raises(DamagedError, match="damaged or only partly downloaded"):
        WeightFile(path).tensors()


@pytest.mark.parametrize("form", ["folder", "shards", "pickles", "one.safetensors", "one.ckpt"])
def test_a_network_is_cast_a_tensor_at_a_time(request, form):
    folder = Path(shutil.copytree(SHORT_NAMES["miniature"], "model"))
    stock = UNet2DConditionModel.from_pretrained(SHORT_NAMES["miniature"], subfolder="unet")
    if form in ("shards", "pickles"):
        shutil.rmtree(folder / "unet")
        size = "2MB" if form == "shards" else "1GB"
        stock.save_pretrained(folder / "unet", safe_serialization=form == "shards", max_shard_size=size)
    model = dreamtune.convert(folder, form, reporter=dreamtune.Reporter()) if "." in form else folder
    expected = {name: weight.bfloat16() for name, weight in stock.state_dict().items()}
    most_held = request.getfixturevalue("most_held")
    network = load_network(locate(str(model)), "unet", torch.bfloat16)
    assert identical(network.state_dict(), expected)
    assert not any(weight.requires_grad for weight in network.parameters())
    assert 0 < most_held() <= 4 * max(weight.numel() for weight in expected.values())


def test_a_vae_with_diffusers_old_names_loads_as_in_diffusers():
    folder = Path(shutil.copytree(SHORT_NAMES["miniature"], "model"))
    config = json.loads((folder / "vae/config.json").read_text())
    AutoencoderKL.from_config(config | {"mid_block_add_attention": True}).save_pretrained("new")
    shutil.copy("new/config.json", folder / "vae")
    tensors = load_file("new/diffusion_pytorch_model.safetensors")
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    assert "encoder.mid_block.attentions.0.query.weight" in tensors
    save_file(tensors, folder / "vae/diffusion_pytorch_model.safetensors")
    stock = AutoencoderKL.from_pretrained(folder / "vae")
    assert identical(load_network(locate("model"), "vae", torch.float32).state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("change", "message"), [(None, "lacks 1 tensors"), (torch.ones(3), r"shape \[3\], not \[64\]")]
)
def test_a_missing_or_misshapen_tensor_is_named(change, message):
    folder = Path(shutil.copytree(SHORT_NAMES["miniature"], "model"))
    name = "unet/diffusion_pytorch_model.safetensors"
    tensors = load_file(Path(SHORT_NAMES["miniature"], name)) | {"conv_in.bias": change}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / name)
    with pytest.raises(DreamtuneError, match=message):
        load_network(locate("model"), "unet", torch.float32)


@pytest.mark.slow
def test_a_full_fine_tune_resumes_without_mapping_or_holding_its_state(train, request):
    options = {"method": "full", "schedule": "constant", "checkpoint_every": 1}
    unbroken = result(train(output="unbroken", steps=2, **options))
    most_held = request.getfixturevalue("most_held")
    run = RunFolder(train(steps=1, **options))
    most_held()
    assert (read_numerics(run.checkpoint(1)), most_held()) == ((False, False, "none", {}), 0)
    read_state(run.checkpoint(1), verify=True)
    assert 0 < most_held() <= 2 * max(tensor.nbytes for tensor in unbroken.values())
    assert identical(result(train(steps=2, **options)), unbroken)
