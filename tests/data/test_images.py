"""Images of odd shapes and formats, and those for a detector."""

import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from support import script, sqnr
from torch import Tensor, nn

import jitquant
from jitquant import CalibrationError, ImageFormat, JitquantWarning, cli, read_samples
from jitquant.data.images import decode_image, read_image


def picture(height, width):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def pixels(batch):
    return (255 * batch[0].permute(1, 2, 0)).round().numpy()


@pytest.mark.parametrize(
    ("sides", "tolerance"), [((75, 101), 0), ((333, 50), 0), ((3, 400), 1), ((701, 9), 1)]
)
def test_a_crop_has_the_pixels_of_the_whole_resized_image(sides, tolerance, tmp_path):
    (stored := picture(*sides)).save(tmp_path / "a.png")
    height, width = (side * 32 // min(sides) for side in sides)
    top, left = round((height - 28) / 2), round((width - 24) / 2)
    whole = np.array(stored.resize((width, height), Image.Resampling.BILINEAR))
    actual = pixels(read_image(tmp_path / "a.png", ImageFormat(resize=32, crop=(28, 24))))
    assert np.abs(actual - whole[top : top + 28, left : left + 24]).max() <= tolerance


@pytest.mark.parametrize("size", [(20000, 1), (1, 20000)])
def test_only_the_used_part_of_a_thin_image_is_resized(size, tmp_path, monkeypatch):
    def bounded(image, size, *options):
        assert size[0] * size[1] <= 224 * 224
        return resize(image, size, *options)

    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", bounded)
    Image.new("RGB", size, (51, 102, 153)).save(tmp_path / "a.png")
    assert (pixels(read_image(tmp_path / "a.png", ImageFormat(resize=256, crop=224))) == [51, 102, 153]).all()
    with pytest.raises(CalibrationError, match=r"a\.png is .*so thin"):
        read_image(tmp_path / "a.png", ImageFormat(resize=256))


@pytest.mark.parametrize(("width", "kept"), [(200, slice(None)), (20000, slice(9900, 10100))])
def test_a_processor_gets_the_middle_of_a_very_thin_image(width, kept, tmp_path):
    (stored := picture(2, width)).save(tmp_path / "a.png")
    assert np.array_equal(decode_image(tmp_path / "a.png"), np.array(stored)[:, kept])


@pytest.fixture
def phone_photos(tmp_path, monkeypatch):
    """One JPEG and two files that need a plugin, in a Pillow that has none."""
    Image.init()
    known = {suffix: kind for suffix, kind in Image.EXTENSION.items() if suffix != ".heic"}
    monkeypatch.setattr(Image, "EXTENSION", known)
    for name in ("pi_heif", "pillow_heif"):
        monkeypatch.setitem(sys.modules, name, None)
    for name, kind in (("a.jpg", "JPEG"), ("b.HEIC", "PNG"), ("c.heic", "PNG")):
        picture(4, 4).save(tmp_path / name, kind)
    return lambda name="": list(read_samples(tmp_path / name, script(nn.ReLU()), images=ImageFormat()))


def test_files_that_need_a_missing_plugin_are_named(phone_photos, tmp_path):
    with pytest.warns(
        JitquantWarning, match=r"2 file.*\(2 \.heic\), such as b\.HEIC.*pip install pillow-heif"
    ):
        assert len(phone_photos()) == 1
    (tmp_path / "a.jpg").unlink()
    for name in ("", "b.HEIC"):
        with pytest.raises(CalibrationError, match="pip install pillow-heif"):
            phone_photos(name)


def test_an_installed_plugin_is_loaded(phone_photos, monkeypatch):
    def register():
        Image.register_extension(PngImagePlugin.PngImageFile.format, ".heic")

    monkeypatch.setitem(sys.modules, "pillow_heif", types.SimpleNamespace(register_heif_opener=register))
    assert len(phone_photos()) == 3


def test_other_files_that_may_be_samples_are_counted(tmp_path):
    picture(4, 4).save(tmp_path / "a.tga")
    for name in ("b.CR2", "c.cr2", "4f2a", "labels.csv", "LICENSE"):
        (tmp_path / name).touch()
    with pytest.warns(JitquantWarning, match=r"3 file.*\(2 \.cr2, 1 with no suffix\)"):
        assert len(read_samples(tmp_path, script(nn.ReLU()), images=ImageFormat())) == 1


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 8, 3)

    def forward(self, images: list[Tensor], targets: list[Tensor] | None = None):
        assert all([image.dim() == 3 for image in images])
        return [{"scores": self.backbone(image[None] - 0.5).flatten()} for image in images]


def test_a_detector_gets_lists_of_unbatched_images(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index, photo in enumerate(photos := [picture(12, 16), picture(16, 10)]):
        photo.save(folder / f"{index}.png")
    (model := script(Detector())).save(tmp_path / "m.pt")
    expected = [[torch.tensor(np.array(photo)).permute(2, 0, 1) / 255] for photo in photos]
    torch.testing.assert_close(list(read_samples(folder, model)), expected)
    assert read_samples(folder, model, images=ImageFormat(resize=5))[1][0].shape == (3, 8, 5)

    command = ["quantize", tmp_path / "m.pt", "--calibration", folder, "-o", tmp_path / "q.pt"]
    assert cli.main([*map(str, command), "--no-cost-model"]) == 0
    (found,) = jitquant.load(tmp_path / "q.pt")(expected[0])
    assert 30 < sqnr(model(expected[0])[0]["scores"], found["scores"]) < 90
