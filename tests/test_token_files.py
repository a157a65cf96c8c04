"""Tokens as NumPy writes them are read as NumPy reads them, or refused with the cause."""

import gzip
import io
import itertools

import numpy as np
import pytest

RANDOM = np.random.default_rng(0)
GPT2, LARGE, LETTERS = (RANDOM.integers(vocabulary, size=6000) for vocabulary in (50257, 300_000, 65))
PADDED = np.concatenate([np.zeros(20_000, int), GPT2])


@pytest.fixture
def read(run, tmp_path):
    """Takes cases of bytes, a type and a vocabulary, and returns each one's tokens or error."""

    def read_each(cases):
        arguments = []
        for index, (content, dtype, vocabulary) in enumerate(cases):
            (tmp_path / str(index)).write_bytes(content)
            arguments.append(f"{index},{dtype},{vocabulary}")
        reports = run("tests/tokens", *arguments, cwd=tmp_path).stdout.split("\n=====\n")[:-1]
        return [report if report.startswith("lockstep") else list(map(int, report.split())) for report in reports]

    return read_each


def npy(array, version=None):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version)
    return buffer.getvalue()


def bare(tokens, dtype):
    return tokens.astype(dtype).tobytes()


def test_npy_files_of_every_version_type_and_order(read):
    types = [np.dtype("".join(parts)) for parts in itertools.product("<>", "iu", "1248")]
    arrays = [RANDOM.integers(min(np.iinfo(dtype).max, 2**40), size=24).astype(dtype) for dtype in types]
    cube = GPT2[:24].reshape(2, 3, 4)
    arrays += [cube, cube.T, np.asfortranarray(cube), cube[0].T, cube.reshape(1, 24), cube[:, ::2]]
    cases = list(itertools.product(arrays, [(1, 0), (2, 0), (3, 0)]))
    assert read((npy(*case), "none", 0) for case in cases) == [array.flatten().tolist() for array, _ in cases]


def test_bare_files_of_the_given_type(read):
    cjk = np.array([ord(letter) for letter in "中文字符测试数据" * 100])
    cases = [(GPT2, "uint16"), (GPT2, "int64"), (LARGE, "uint32"), (PADDED, "uint32"), (cjk, "uint16")]
    cases += [(LETTERS % size, dtype) for size in (2, 4, 65) for dtype in ("uint8", "uint16", "uint32")]
    assert read((bare(*case), case[1], 0) for case in cases) == [tokens.tolist() for tokens, _ in cases]


def test_a_file_that_would_be_misread_is_refused(read):
    cases = [
        *(
            ((bare(tokens, dtype), "none", 50257), "give the type that they were written in")
            for tokens, dtype in [(LARGE, "uint32"), (PADDED, "uint32"), (LETTERS, "uint8"), (GPT2, "float16")]
        ),
        ((bare(GPT2, "int64"), "uint32", 50257), "have 64 bits, not 32"),
        ((bare(LARGE, "int64"), "uint16", 0), "have 64 bits, not 16"),
        ((bare(LARGE, "uint32"), "uint16", 0), "have 32 bits, not 16"),
        ((bare(PADDED, "uint32"), "uint16", 50257), "have 32 bits, not 16"),
        ((bare(LETTERS % 2, "int64"), "uint8", 2), "have 64 bits, not 8"),
        ((bare(LETTERS, "uint16"), "uint8", 65), "have 16 bits, not 8"),
        ((bare(PADDED, "uint16"), "uint32", 0), "may have 16 bits"),
        ((bare(LARGE, "uint32"), "int64", 300_000), "may have 32 bits"),
        ((bare(LETTERS, "uint8"), "uint16", 65), "may have 8 bits"),
        ((bare(GPT2, "float32"), "uint32", 0), "or be no integers"),
        ((bare(GPT2, "float16"), "float16", 0), "tokens are integers, not Half"),
        ((gzip.compress(bare(GPT2, "uint16")), "uint8", 0), "archive"),
        ((npy(GPT2), "uint16", 0), "its header says that tokens have 64 bits, not 16"),
        ((npy(GPT2)[:-8], "none", 0), "its header promises 6000 tokens"),
        ((npy(GPT2) * 2, "none", 0), "its header promises 6000 tokens"),
        ((npy(np.array([5, -100, 7], ">i2")), "none", 0), "token 1 is negative"),
        *(((npy(np.zeros(9, dtype)), "none", 0), "as integers") for dtype in ("f2", "?", "O", "U1", [("a", "i4")])),
    ]
    for report, (_, words) in zip(read(case for case, _ in cases), cases, strict=True):
        assert words in report


def test_a_damaged_npy_header_is_refused_or_harmless(read):
    array = GPT2[:24].reshape(4, 6).astype("u2")
    good = npy(array)
    cases = [good[:n] for n in range(130)] + [good[:n] + b"9" + good[n + 1 :] for n in range(128)]
    for report in read((content, "none", 0) for content in cases):
        assert isinstance(report, str) or report == array.flatten().tolist()
