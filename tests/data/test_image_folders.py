import shutil

import numpy as np
import pytest
from PIL import Image

from ffn_lab.data.images import files as image_files
from ffn_lab.errors import InputError
from tests.support import everything, image_folder, load


@pytest.mark.parametrize("stream", [False, True])
def test_files_give_their_pixels_and_their_folders_the_classes(tmp_path, stream):
    images, labels = image_folder(tmp_path)
    (tmp_path / "a" / "notes.txt").write_text("")
    (tmp_path / "a" / "._0001.png").write_text("")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    last = max((tmp_path / "c").iterdir())
    last.rename(last.with_suffix(".PNG"))
    data = load(tmp_path, stream=stream)
    assert data.spec.classes == ("a", "b", "c") and "notes.txt" in data.cautions[0]
    assert len(data.train) + len(data.validation) + len(data.test) == 60
    assert (everything(data.train) == images[data.train.index]).all()
    assert (data.train.labels == labels[data.train.index]).all()


def test_split_folders_are_kept_and_their_classes_matched_by_name(tmp_path):
    image_folder(tmp_path / "Train")
    image_folder(tmp_path / "valid", 9, seed=1)
    images, labels = image_folder(tmp_path / "test", 20, seed=2)
    shutil.rmtree(tmp_path / "test" / "a")
    (tmp_path / "test" / "b").rename(tmp_path / "test" / "B")
    data = load(tmp_path)
    assert (len(data.train), len(data.validation)) == (60, 9)
    assert (everything(data.test) == images[labels > 0]).all()
    assert (data.test.labels == labels[labels > 0]).all()
    (tmp_path / "test" / "B").rename(tmp_path / "test" / "dog")
    with pytest.raises(InputError, match="dog has no images in the training folder"):
        load(tmp_path)


def test_mixed_sizes_and_modes_become_one_shape(tmp_path):
    image_folder(tmp_path)
    Image.new("CMYK", (300, 200)).save(tmp_path / "a" / "photo.JPG")
    assert load(tmp_path).spec.input_shape == (64, 64, 3)
    assert load(tmp_path, image_size=(4, 6)).spec.input_shape == (4, 6, 3)


def test_images_come_out_upright_on_white_and_in_eight_bits(tmp_path):
    upright = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    exif = Image.Exif()
    exif[274] = 6  # To be turned a quarter clockwise.
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    ink = np.zeros((4, 6, 4), np.uint8)
    ink[..., 3] = 255 - upright
    Image.fromarray(ink).save(tmp_path / "alpha.png")
    for name in ("turned", "deep", "alpha"):
        assert image_files.header(tmp_path / f"{name}.png")[:2] == (4, 6)
        assert (image_files.read(tmp_path / f"{name}.png", (4, 6, 1))[..., 0] == upright).all()


@pytest.mark.parametrize("stream", [False, True])
def test_a_corrupt_image_is_named(tmp_path, stream):
    image_folder(tmp_path)
    path = max((tmp_path / "b").iterdir())
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=f"b/{path.name} cannot be read"):
        load(tmp_path, stream=stream)


def test_threads_decode_the_same_images_in_the_same_order(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "_SECONDS_WORTH_A_THREAD", 0)
    images, _ = image_folder(tmp_path)
    paths = image_files.under(tmp_path)[0]
    np.testing.assert_array_equal(image_files.read_all(paths, (6, 8, 1)), images)
    paths[30].write_bytes(b"oops")
    with pytest.raises(InputError, match=paths[30].name):
        image_files.read_all(paths, (6, 8, 1))


def test_bad_folders_are_refused_by_their_cause(tmp_path):
    with pytest.raises(InputError, match="no images in folders of classes"):
        load(tmp_path)
    image_folder(tmp_path)
    (tmp_path / "d").mkdir()
    with pytest.raises(InputError, match="d has no images"):
        load(tmp_path)
    Image.new("1", (10_000, 8001)).save(tmp_path / "d" / "huge.png")
    with pytest.raises(InputError, match=r"huge\.png has over 80,000,000 pixels"):
        load(tmp_path)
    for name in "bcd":
        shutil.rmtree(tmp_path / name)
    with pytest.raises(InputError, match="one class only, a"):
        load(tmp_path)
