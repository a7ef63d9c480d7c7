"""Damages valid input at random. The result must be right, or be an error that names the file.

Some inputs are left whole. They must be read, so that refusing everything does not pass.

For a long run: pytest tests/formats/test_fuzz.py --hypothesis-profile long --timeout 0
"""

import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import h5feed
from builders import FILTERS, npy, ragged, write_chunked, write_zip
from h5feed import _core
from oracle import assert_same, numbers, patch, write_h5

X = numbers((6, 40), "i4") // 30
PIECES = st.binary(max_size=4) | st.sampled_from(
    [b"\xff" * 4, bytes(4), b"\xe0\xff\xff", b"9" * 20, b"(", b"-"]
)


@st.composite
def mutated(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.sampled_from([0, 1, 1, 1, 2, 2, 3, 3]))):
        at, piece = draw(st.integers(0, len(content))), draw(PIECES)
        content[at : at + draw(st.sampled_from([len(piece), len(piece), 0, 1, 9999]))] = piece
    return bytes(content)


@given(st.data(), st.lists(st.sampled_from(list(FILTERS)), min_size=1, max_size=3, unique=True))
def test_the_chunk_decoders(data, names):
    with tempfile.TemporaryDirectory() as folder:
        path = write_chunked(Path(folder, "a.h5"), X, X.shape, *map(FILTERS.get, names))
        with h5py.File(path, "a") as file:
            mask, stored = whole = file["x"].id.read_direct_chunk((0, 0))
            mask = data.draw(st.sampled_from([mask, mask, 1, 2]))
            stored = data.draw(mutated(stored)) or b"\0"
            file["x"].id.write_direct_chunk((0, 0), stored, mask)
        try:
            values = h5feed.open(path)["x"][...]
        except h5feed.FormatError as error:
            assert "a.h5" in str(error)
            assert (mask, stored) != whole
        else:  # only now, because HDF5 itself can crash on a damaged chunk
            with h5py.File(path) as file:
                assert_same(values, file["x"][...])


@given(st.data(), st.booleans(), st.booleans())
def test_the_heap_parser(data, text, in_elements):
    rows = [X[i, : 3 * i] + 1 for i in range(6)]
    values = (
        np.array([str(row) for row in rows], h5py.string_dtype()) if text else ragged(rows, "i4")
    )
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5(Path(folder, "a.h5"), {"x": values})
        with h5py.File(path) as file:
            offset, expected = file["x"].id.get_offset(), file["x"][...]
        content = path.read_bytes()
        start, size = (offset, 16 * len(rows)) if in_elements else (content.index(b"GCOL"), 400)
        whole = content[start : start + size]
        damaged = data.draw(mutated(whole))[:size]
        patch(path, start, damaged)
        try:
            array = h5feed.open(path)["x"]
            got = np.fromiter(array, object) if data.draw(st.booleans()) else array[...]
        except h5feed.FormatError as error:
            assert "a.h5" in str(error)
            assert damaged != whole
            return
        # The heap has no checksum, and HDF5 can crash on a damaged one, so there is no oracle.
        for value in got:
            assert (value if text else value.tobytes()) in path.read_bytes()
        if whole.startswith(damaged):
            assert_same(got, expected)


@pytest.mark.filterwarnings("ignore")
@given(
    st.data(),
    st.sampled_from(
        [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    ),
    st.booleans(),
    st.booleans(),
)
def test_the_npy_and_zip_parsers(data, method, inside, native):
    with tempfile.TemporaryDirectory() as folder:
        path, content = Path(folder, "a.npz"), npy(X[:2, :8])
        if inside or method is None:
            content = data.draw(mutated(content))
        damaged = content != npy(X[:2, :8])
        if method is None:
            path.write_bytes(content)
        elif write_zip(path, [("arr_0.npy", content)], method) and not inside:
            whole = path.read_bytes()
            path.write_bytes(data.draw(mutated(whole)))
            damaged = path.read_bytes() != whole
        try:
            values = h5feed.open(path, native=native)["arr_0"][...]
        except (h5feed.FormatError, KeyError) as error:
            assert "a.npz" in str(error)
            assert damaged
            return
        if method is not None and not inside:
            if method != zipfile.ZIP_STORED:  # whose CRC a read does not check
                assert_same(values, X[:2, :8])
            return
        (source := Path(folder, "member.npy")).write_bytes(content)
        assert_same(values, np.load(source))


@given(st.data(), st.sampled_from(["earliest", "latest"]), st.sampled_from([2, 12]))
def test_the_header_parser(data, libver, attributes):
    """It is called directly, because HDF5 itself can crash on a damaged header."""
    with tempfile.TemporaryDirectory() as folder:
        path = write_h5(Path(folder, "a.h5"), {"x": X, "y": X}, libver)
        with h5py.File(path, "a", libver=libver) as file:
            file["x"].attrs.update({f"a{i}": i for i in range(attributes)})
            address, offset = h5py.h5o.get_info(file["x"].id).addr, file["x"].id.get_offset()
        content = path.read_bytes()
        start = data.draw(
            st.sampled_from([address, content.index(b"a1\0") - 16, max(content.find(b"BTHD"), 0)])
        )
        whole = content[start : start + 200]
        damaged = data.draw(mutated(whole))[:200]
        patch(path, start, damaged)
        with open(path, "rb") as file:
            header = _core.plain_header(file.fileno(), 0, address, np.zeros(0, np.int64))
        if damaged == whole or (header and libver == "latest"):  # only that one has checksums
            assert header[1:] == (X.shape, offset, X.nbytes)
