import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from networks import cnn, mlp, sentences, tagger
from PIL import Image
from support import noise, script
from torch import nn

import jitquant
from jitquant import CalibrationError, ConfigError, ImageFormat, read_samples
from jitquant.runtime.calls import calls

X = torch.linspace(-2, 2, 5 * 3 * 6 * 6).view(5, 3, 6, 6)
Y = torch.arange(5)


@pytest.fixture(scope="module")
def model():
    return cnn()


def arguments(path, model, **options):
    found = {options.get("method", "forward"): read_samples(path, model, **options)}
    return [call.positional(model).args for call in calls(model, found)]


def write(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    with path.open("wb") as file:
        suffix = path.suffix.lower()
        if suffix == ".npy":
            np.save(file, content)
        elif suffix == ".npz" and isinstance(content, dict):
            np.savez_compressed(file, **content)
        elif suffix == ".npz":
            np.savez(file, *content)
        elif suffix == ".safetensors":
            file.write(safetensors.torch.save(content))
        else:
            torch.save(content, file)
    return path


FORMS = {
    "stacked.npy": X.numpy(),
    "UPPER.NPY": X.numpy(),
    "batched.npy": X[:, None].numpy(),
    "double.npy": X.double().numpy(),
    "big-endian.npy": X.numpy().astype(">f4"),
    "fortran.npy": np.asfortranarray(X.numpy()),
    "unnamed.npz": (X.numpy(),),
    "labelled.npz": (X.numpy(), Y.numpy()),
    "named.npz": {"labels": Y.numpy(), "image": X.numpy()},
    "renamed.npz": {"x": X.numpy(), "y": Y.numpy()},
    "fortran.npz": {"x": np.asfortranarray(X.numpy())},
    "text-labels.npz": {"image": X.numpy(), "files": np.array(list("abcde"))},
    "stacked.pt": X,
    "needs-grad.pth": X.clone().requires_grad_(),
    "listed.pt": list(X),
    "listed-batches.pt": list(X.split(1)),
    "pairs.pt": [(x, int(y)) for x, y in zip(X, Y, strict=True)],
    "loader.pt": [[x, y] for x, y in zip(X.split(1), Y.split(1), strict=True)],
    "dataset.pt": (X, Y),
    "dataset-list.pt": [X, Y],
    "dicts.pt": [{"image": x.double(), "label": 1} for x in X],
    "named.safetensors": {"image": X, "label": Y},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_samples(name, model, tmp_path):
    found = arguments(write(tmp_path / name, FORMS[name]), model)
    torch.testing.assert_close(found, [(x,) for x in X.split(1)], rtol=0, atol=0)


def test_a_folder_with_stray_files(model, tmp_path):
    write(tmp_path / "a.npy", X[:2].numpy())
    write(tmp_path / "b.PT", X[2])
    write(tmp_path / "c" / "d.npz", (X[3:].numpy(),))
    for stray in ("README.txt", ".DS_Store", "._a.npy", "Thumbs.db"):
        (tmp_path / stray).write_bytes(b"\0junk")
    (tmp_path / "c" / "loop").symlink_to(tmp_path)
    torch.testing.assert_close(arguments(tmp_path, model), [(x,) for x in X.split(1)])


def test_a_limit_spreads_over_the_file(model, tmp_path):
    found = arguments(write(tmp_path / "x.npz", {"x": X.numpy()}), model, limit=2)
    torch.testing.assert_close(found, [(X[0:1],), (X[2:3],)])


def test_several_inputs_by_name_or_place(tmp_path):
    expected, model = sentences(), tagger()
    tokens, mask = (torch.cat(column) for column in zip(*expected, strict=True))
    for name, content in {
        "named.npz": {"mask": mask.numpy(), "tokens": tokens.int().numpy()},
        "placed.npz": (tokens.numpy(), mask.numpy()),
        "listed.pt": expected,
        "columns.pt": [tokens, mask],
    }.items():
        torch.testing.assert_close(arguments(write(tmp_path / name, content), model), expected)
    found = arguments(write(tmp_path / "tokens.npy", tokens.numpy()), model, method="encode")
    torch.testing.assert_close(found, [sample[:1] for sample in expected])
    with pytest.raises(CalibrationError, match=r"holds ids, mask, but the model takes \(tokens, mask\)"):
        read_samples(write(tmp_path / "misnamed.pt", {"ids": tokens, "mask": mask}), model)
    with pytest.raises(CalibrationError, match="different numbers of samples"):
        read_samples(write(tmp_path / "uneven.pt", (tokens, mask[:3])), model)


def test_a_double_model_keeps_its_dtype(tmp_path):
    model = script(nn.Linear(4, 2).double())
    ((x,),) = arguments(write(tmp_path / "x.npy", np.ones(4)), model)
    assert (x.dtype, x.shape) == (torch.float64, (1, 4))


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4)

    def forward(self, x):
        return self.lstm(x)[0]


def test_a_first_axis_that_is_no_batch_axis_needs_a_layout(tmp_path):
    x, model = noise(7, 2, 4), script(TimeFirst())
    path = write(tmp_path / "x.npy", x.numpy())
    with pytest.raises(CalibrationError, match="does not treat its first axis as a batch axis"):
        read_samples(path, model)
    torch.testing.assert_close(arguments(path, model, layout="one-batch"), [(x,)])


def test_an_ambiguous_axis_of_one_needs_a_layout(tmp_path):
    x, model = noise(3, 1, 4), script(nn.Softmax(1))
    path = write(tmp_path / "x.npy", x.numpy())
    with pytest.raises(CalibrationError, match="may or may not be the batch axis"):
        read_samples(path, model)
    torch.testing.assert_close(arguments(path, model, layout="batches"), [(row,) for row in x])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def test_a_model_with_state_is_neither_changed_nor_misjudged(tmp_path):
    model = script(Counting())
    assert len(read_samples(write(tmp_path / "x.npy", X.numpy()), model)) == 5
    assert model.calls == 0


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["x.pt", "x.npy", "x.npz", "plain-pickle.pt"])
def test_pickled_code_is_not_run(name, model, tmp_path):
    trap = Trap(tmp_path / "ran")
    path = write(tmp_path / name, [trap] if name.endswith("pt") else [np.array([trap])])
    if name.startswith("plain"):
        path.write_bytes(pickle.dumps(trap, protocol=2))
    with pytest.raises(CalibrationError, match=name):
        read_samples(path, model)
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", X[:0].numpy(), "holds no samples"),
        ("x.pt", [], "holds no samples"),
        ("x.npy", X.permute(0, 2, 3, 1).numpy(), r"float32\[1, 6, 6, 3\].*channels"),
        ("x.npy", X.byte().numpy(), r"uint8\[1, 3, 6, 6\]"),
        ("x.npy", np.array([["a"]]), "takes numbers"),
        ("x.pt", [(X, X, X)], r"3 value\(s\), but the model takes \(image\)"),
        ("x.npz", {"a": X.numpy(), "b": X.numpy()}, "under its parameter's name"),
        ("x.csv", X, "not a kind of file"),
    ],
)
def test_a_sample_that_does_not_fit_names_its_cause(name, content, message, model, tmp_path):
    with pytest.raises(CalibrationError, match=message):
        read_samples(write(tmp_path / name, content), model)


@pytest.mark.parametrize("name", ["stacked.npy", "named.npz", "stacked.pt", "named.safetensors"])
def test_a_cut_file_is_refused(name, model, tmp_path):
    path = write(tmp_path / name, FORMS[name])
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(CalibrationError, match=f"{name}.*cut short"):
        read_samples(path, model)


@pytest.mark.parametrize(("name", "content"), [("x.npz", [X.numpy()]), ("x.pt", X)])
def test_values_that_fail_their_checksum_are_refused(name, content, model, tmp_path):
    path, last = write(tmp_path / name, content), X[-1].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(last, bytes(len(last))))
    with pytest.raises(CalibrationError, match=f"{name} is cut short or damaged.*CRC"):
        read_samples(tmp_path, model)


def test_what_a_zip_tool_adds_to_an_npz_is_passed_over(model, tmp_path):
    with zipfile.ZipFile(write(tmp_path / "x.npz", [X.numpy()]), "a") as archive:
        for name in ("__MACOSX/", "__MACOSX/._arr_0.npy", ".DS_Store"):
            archive.writestr(name, "")
    assert torch.equal(torch.cat([x for (x,) in arguments(tmp_path / "x.npz", model)]), X)


def test_a_path_is_not_mistaken_for_samples(model):
    with pytest.raises(CalibrationError, match="read_samples"):
        jitquant.quantize(model, "samples.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_large_files_are_streamed(name, tmp_path):
    data, model = np.ones((200, 2000, 16), np.float32), mlp()
    path = write(tmp_path / name, data if name == "x.npy" else {"x": data})
    tracemalloc.start()
    total = sum(sample["input"].numel() for sample in read_samples(path, model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == data.size
    assert peak < data.nbytes / 5


def test_images_are_resized_cropped_and_normalized(model, tmp_path):
    pixels = np.zeros((20, 60, 3), np.uint8)
    pixels[:, 15:45] = (255, 102, 0)
    (tmp_path / "cats").mkdir()
    picture = Image.fromarray(pixels)
    picture.save(tmp_path / "cats" / "a.PNG")
    picture.convert("RGBA").save(tmp_path / "b.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "c.png", exif=turned)
    (tmp_path / "labels.txt").write_text("cat")
    form = ImageFormat(resize=10, crop=(8, 6), mean=(0.5, 0.4, 0.0), std=(0.25,))
    expected = torch.tensor([2.0, 0.0, 0.0]).view(1, 3, 1, 1).expand(1, 3, 8, 6)
    torch.testing.assert_close(list(read_samples(tmp_path, model, images=form)), [expected] * 3)
    whole = read_samples(tmp_path, model, images=ImageFormat(channels="bgr"))
    assert [image.shape for image in whole] == [(1, 3, 20, 60)] * 3
    assert whole[0][0, :, 0, 30].tolist() == pytest.approx([0.0, 0.4, 1.0])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_deep_gray_images_are_scaled(name, model, tmp_path):
    Image.fromarray(np.full((4, 4), 0x6666, np.uint16)).save(tmp_path / name)
    (image,) = read_samples(tmp_path, model, images=ImageFormat(channels="gray"))
    torch.testing.assert_close(image, torch.full((1, 1, 4, 4), 0.4))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_set_upright(name, orientation, model, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4)
    Image.fromarray(stored).save(tmp_path / name, exif=exif, lossless=True)
    rows = stored.T if orientation > 4 else stored
    upright = [rows, rows[:, ::-1], rows[::-1, ::-1], rows[::-1]][(orientation - 1) % 4]
    (image,) = read_samples(tmp_path, model, images=ImageFormat(channels="gray"))
    assert (255 * image[0, 0]).round().tolist() == upright.tolist()


TURNED = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0)
RESOLUTION_AS_TEXT = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")


@pytest.mark.parametrize(
    ("exif", "sides"),
    [(b"II*\0\x08\0\0\0\x02\0" + TURNED + RESOLUTION_AS_TEXT + bytes(4), (8, 4)), (b"junk", (4, 8))],
)
def test_odd_exif_does_not_stop_a_photograph(exif, sides, model, tmp_path):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=b"Exif\0\0" + exif)
    (image,) = read_samples(tmp_path, model, images=ImageFormat())
    assert image.shape == (1, 3, *sides)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp", "a.ppm", "a.bmp", "a.gif"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_cut_image_is_refused(name, model, tmp_path):
    Image.effect_noise((40, 40), 60).convert("RGB").save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    with pytest.raises(CalibrationError, match=f"{name} cannot be read as an image"):
        list(read_samples(tmp_path, model, images=ImageFormat()))


def test_image_faults(model, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(CalibrationError, match="say how the model expects them"):
        read_samples(tmp_path, model)
    with pytest.raises(CalibrationError, match="too small to crop"):
        list(read_samples(tmp_path, model, images=ImageFormat(crop=8)))
    (tmp_path / "b.jpg").write_text("not a picture")
    with pytest.raises(CalibrationError, match=r"b\.jpg cannot be read as an image"):
        list(read_samples(tmp_path, model, images=ImageFormat()))
    write(tmp_path / "c.npy", X.numpy())
    with pytest.raises(CalibrationError, match="both images"):
        read_samples(tmp_path, model, images=ImageFormat())
    with pytest.raises(ConfigError, match="one for each rgb channel"):
        ImageFormat(mean=(1, 2))
