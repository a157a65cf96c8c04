"""The Fashion-MNIST example, on small generated files and on the real ones."""

import gzip
import re
import struct
import sys
from pathlib import Path

import pytest

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
COUNT = 203  # divides by neither the ranks nor the batch
QUICK = ("--batch=8", "--epochs=3")


def idx(shape, payload):
    return struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape) + payload


def stripes(labels):
    """Each class is a white stripe at its own height."""
    rows = (b"\xff" if row // 2 == label else b"\0" for label in labels for row in range(28))
    return idx((len(labels), 28, 28), b"".join(row * 28 for row in rows))


@pytest.fixture
def data(tmp_path):
    """The last of the 37 test images has the wrong label, so a perfect model scores 36 / 37."""
    train, test = (bytes(index % 10 for index in range(count)) for count in (COUNT, 37))
    (tmp_path / IMAGES).write_bytes(stripes(train))
    (tmp_path / LABELS).write_bytes(idx((COUNT,), train))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(stripes(test))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx((37,), test[:-1] + b"\0"))
    return tmp_path


def scores(run, *flags, ranks=2, **options):
    output = run("examples/fashion_mnist", *flags, ranks=ranks, **options).stdout
    return {name: float(value) for name, value in re.findall(r"test (\w+): (\S+)", output)}


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_test_image_counts_once(run, data, ranks):
    found = scores(run, "--data", data, "--batch=8", "--epochs=6", ranks=ranks)
    assert found["accuracy"] == pytest.approx(36 / 37, abs=1e-4)


def test_gzipped_files_give_the_same_result(run, data):
    plain = scores(run, "--data", data, *QUICK)
    for path in list(data.iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert scores(run, "--data", data, *QUICK) == plain
    assert plain["accuracy"] > 0.9


def test_the_comparison_has_a_row_for_each_policy(run, build, data):
    script = Path(__file__).parent.parent / "examples/fashion_mnist/compare.py"
    output = run(sys.executable, script, "--build", build, "--data", data, *QUICK, ranks=2).stdout
    rows = {name: float(sent) for name, sent in re.findall(r"\| `(.*)` \| \S+ \| (\S+) \|", output)}
    assert len(rows) == 8
    assert rows["SAM"] == pytest.approx(rows["SyncEvery"], rel=0.05)
    assert rows["GlobalSAM"] == pytest.approx(2 * rows["SyncEvery"], rel=0.05)
    assert rows["LocalSGD<8>"] < rows["SyncEvery"] / 4
    warm_up = rows["SyncEvery"] * 10 / 39  # The first 10 of the 39 steps are exact.
    assert 0 < rows["PowerSGD{.rank = 4}"] - warm_up < rows["SyncEvery"] / 20


def wrong_checksum(good):
    packed = gzip.compress(good)
    return packed[:-8] + bytes([packed[-8] ^ 1]) + packed[-7:]


DAMAGE = {
    "missing": (IMAGES, None, "found neither"),
    "empty": (IMAGES, lambda good: b"", "ends inside its header"),
    "a web page": (IMAGES, lambda good: b"<html>Not Found</html>", "is not an IDX file of images"),
    "labels for images": (IMAGES, lambda good: idx((COUNT,), bytes(COUNT)), "is not an IDX file of images"),
    "cut short": (IMAGES, lambda good: good[:-1], "ends before the 203 images"),
    "too long": (IMAGES, lambda good: good + b"\0", "goes on after the 203 images"),
    "a huge count": (IMAGES, lambda good: idx((2**32 - 1, 28, 28), b""), "ends before the 4294967295 images"),
    "no images": (IMAGES, lambda good: idx((0, 28, 28), b""), "holds no images"),
    "another size": (IMAGES, lambda good: idx((1, 32, 32), bytes(1024)), "size [32, 32], not [28, 28]"),
    "gzip cut short": (IMAGES, lambda good: gzip.compress(good)[:-4], "damaged gzip file: cut short"),
    "gzip altered": (IMAGES, wrong_checksum, "damaged gzip file: corrupt data"),
    "fewer labels": (LABELS, lambda good: idx((5,), bytes(5)), "holds 5 labels"),
    "an unknown class": (LABELS, lambda good: good[:-1] + b"\x0a", "holds the label 10"),
}


@pytest.mark.parametrize(("name", "spoil", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_one_clear_error(run, data, name, spoil, message):
    path = data / name
    if spoil:
        path.write_bytes(spoil(path.read_bytes()))
    else:
        path.unlink()
    result = run("examples/fashion_mnist", "--data", data, ranks=2, check=False)
    assert result.returncode == 1
    assert result.stderr.count(message) == 1
    assert name in result.stderr


@pytest.mark.ci
def test_accuracy_on_the_real_data(run):
    every = scores(run, timeout=600)["accuracy"]
    local = scores(run, "--sync=local", "--period=8", timeout=600)["accuracy"]
    assert every >= 0.90
    assert local == pytest.approx(every, abs=0.01)
