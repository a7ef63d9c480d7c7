import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Field, ItemDataset, Origin, RowDataset
from oracle import assert_equal, assert_samples, numbers, run_python, write_h5


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_of_many_shapes_come_as_a_list(tmp_path, native, save):
    clips = {f"clip_{i}": numbers((i % 4, 3), seed=i) for i in range(12)}
    clips["clip_12"] = np.asfortranarray(numbers((2, 3, 4)))
    clips["clip_13"] = numbers(())
    save(tmp_path / "clips.npz", **clips)
    ds = ItemDataset(tmp_path / "clips.npz", keys="*", native=native)
    assert_samples(ds, list(clips.values()), collate=list)
    assert ds.keys == list(clips)
    assert ds.locate(10) == (str(tmp_path / "clips.npz"), "clip_10", None)
    assert ds.offsets.tolist() == list(range(15))
    assert_equal(ds[[1, 5]], [clips["clip_1"], clips["clip_5"]])  # though these two agree


def test_a_transform_may_give_varying_items_one_shape(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a": [1, 2, 3], "b": [4, 5]})
    ds = ItemDataset(path, keys="*", transform=lambda x: (x[:2], x))
    expected = [np.array([[1, 2], [4, 5]]), [np.array([1, 2, 3]), np.array([4, 5])]]
    assert_equal(ds[:], expected)
    assert_equal(next(iter(h5feed.Loader(ds, 2))), expected)


def test_groups_are_items_and_a_glob_passes_over_the_wrong_kind(tmp_path, native):
    arrays = {f"s{i}/{k}": numbers((2, 2), seed=i) + (k == "y") for i in range(3) for k in "xy"}
    path = write_h5(tmp_path / "a.h5", {**arrays, "summary": [1.0]})
    with h5py.File(path, "a") as file:
        file["s_dangling"] = h5py.SoftLink("/nowhere")
    expected = [{"x": arrays[f"s{i}/x"], "y": arrays[f"s{i}/y"]} for i in range(3)]
    assert_samples(ItemDataset(path, {"x": "x", "y": "y"}, keys="s*", native=native), expected)
    assert_samples(ItemDataset(path, "*", keys="s?", native=native), expected)
    assert ItemDataset(path, ".", keys="s*").keys == ["summary"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("*", ["top", "x[1]"]),
        ("*/x", ["g2/x", "g10/x"]),
        ("/g?/*", ["g2/x"]),
        ("**/x", ["g2/deep/x", "g2/x", "g10/x"]),
        ("g**x", ["g2/deep/x", "g2/x", "g10/x"]),
        ("g2/**", ["g2/deep/x", "g2/x"]),
        ("x[1]", ["x[1]"]),
        (".h*/x", [".hidden/x"]),
        (["top", "g2//x", "top"], ["top", "g2//x", "top"]),
        (np.array([b"top"]), ["top"]),
    ],
)
def test_keys_resolve_by_the_rules_for_files(tmp_path, keys, expected):
    names = ["top", "x[1]", "g10/x", "g2/x", "g2/deep/x", ".hidden/x"]
    path = write_h5(tmp_path / "a.h5", {name: names.index(name) for name in names})
    with h5py.File(path, "a") as file:
        file["g2/deep/loop"] = h5py.SoftLink("/")
    ds = ItemDataset(path, (".", Origin("key")), keys=keys)
    assert ds.keys == expected
    assert_samples(ds, [(np.int64(names.index(k.replace("//", "/"))), k) for k in expected])


def test_absent_keys_are_all_reported_at_construction(tmp_path):
    ids = [f"ID_{i}//Ep_-1//AN_7//ABC" for i in range(40)]
    path = write_h5(tmp_path / "traces.h5", {key: [i] for i, key in enumerate(ids)})
    ds = ItemDataset(path, (".", list(range(40))), keys=ids)
    assert_samples(ds, [(np.array([i]), np.int64(i)) for i in range(40)])
    with pytest.raises(KeyError) as caught:
        ItemDataset(path, keys=[*ids, "ID_7//Ep_2//AN_7//ABC", "ID_99"])
    assert caught.value.args[0] == (
        f'{path}: no "ID_7//Ep_2//AN_7//ABC": "ID_7" has no "Ep_2" (it has Ep_-1). '
        "2 of 42 keys are missing: ID_7//Ep_2//AN_7//ABC, ID_99."
    )


def test_a_glob_that_matches_nothing_says_what_is_there(train):
    with pytest.raises(KeyError, match=r'train\.h5: no group matches "demo_\*" .the file has x, y'):
        RowDataset(train.path, "x", groups="demo_*")
    with pytest.raises(KeyError, match='the file has no "data"'):
        RowDataset(train.path, "x", groups="data/demo_*")


def test_labels_of_the_wrong_length_name_the_file(train):
    with pytest.raises(ValueError, match=r"train\.h5: .* 3 entries, but there are 2 items"):
        ItemDataset(train.path, (".", [0, 1, 2]), keys=["x", "x"])


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "run [1] é"
    (root / "sub").mkdir(parents=True)
    for name in ("ep_10.h5", "ep_2.H5", "nameless", "sub/ep_1.h5", "odd[0].h5"):
        write_h5(root / name, {"x": [1]})
    (root / "._ep_2.h5").write_bytes(b"resource fork")
    (root / "README.md").write_text("notes")
    (root / "sub" / "up").symlink_to(root)
    return root


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["ep_2.H5", "ep_10.h5", "nameless", "odd[0].h5"]),
        ("*.h5", ["ep_10.h5", "odd[0].h5"]),
        ("**/ep_*", ["ep_2.H5", "ep_10.h5", "sub/ep_1.h5"]),
        ("**1.h5", ["sub/ep_1.h5"]),
        ("odd[0].h5", ["odd[0].h5"]),
    ],
)
def test_files_resolve_in_natural_order(folder, pattern, expected):
    ds = ItemDataset(folder / pattern, Origin("file"))
    assert list(ds) == ds.files == [str(folder / name) for name in expected]


def test_a_list_keeps_its_order_and_repeats(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = ["nameless", "ep_10.h5", "nameless"]
    assert ItemDataset(iter(names)).files == [str(folder / name) for name in names]
    with pytest.raises(FileNotFoundError, match=r"\*\.h5"):
        ItemDataset(["*.h5"])


def test_files_that_cannot_be_used_are_named(folder, tmp_path):
    for files in (folder / "*.npz", folder / "absent.h5", tmp_path):
        with pytest.raises(FileNotFoundError, match=str(tmp_path)):
            ItemDataset(files)
    with pytest.raises(ValueError, match="`files` is empty"):
        ItemDataset([])
    with h5py.File(folder / "nameless") as file, pytest.raises(TypeError, match="not a File"):
        ItemDataset(file)
    (folder / "broken.h5").write_text("not data")
    with pytest.raises(h5feed.FormatError, match=r"broken\.h5 is not an HDF5"):
        ItemDataset(folder)


def test_an_empty_file_among_full_ones_is_named(folder):
    h5py.File(folder / "empty.h5", "w").close()
    with pytest.raises(KeyError, match=r"empty\.h5: no \"x\".* 1 of 5 keys is missing"):
        ItemDataset(folder, "x")


def test_items_need_one_dtype(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a": [1], "b": [2.5, 3]})
    with pytest.raises(ValueError, match='"b" has dtype float64'):
        ItemDataset(path, keys="*")
    expected = [np.array([1], "f4"), np.array([2.5, 3], "f4")]
    assert_samples(ItemDataset(path, Field(".", dtype="f4"), keys="*"), expected, collate=list)


def test_ten_thousand_files_need_few_descriptors(tmp_path):
    template = write_h5(tmp_path / "0.h5", {"x": np.array([-7], "i8")}).read_bytes()
    for i in range(10_000):
        marked = template.replace(np.int64(-7).tobytes(), np.int64(i).tobytes())
        (tmp_path / f"{i}.h5").write_bytes(marked)
    script = """
        import resource, sys, torch, h5feed
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        ds = h5feed.ItemDataset(sys.argv[1], "x")
        slow = h5feed.ItemDataset(ds.files[:500], "x", native=False)
        for data, workers in ((ds, 0), (ds, 2), (slow, 0)):
            seen = torch.cat(list(h5feed.Loader(data, 256, shuffle=True, num_workers=workers)))
            print(sorted(seen[:, 0].tolist()) == list(range(len(data))))
    """
    assert run_python(script, tmp_path).split() == ["True"] * 3


@pytest.mark.parametrize(
    ("fields", "keys"), [("x", "ep_*"), (None, "*/x"), (".", "**/x"), ("*", None), ("x", "soft*")]
)
@pytest.mark.parametrize("content", [None, b""])
def test_a_shard_behind_a_broken_link_is_missed(tmp_path, fields, keys, content):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for i in range(2):
            file[f"ep_{i}"] = h5py.ExternalLink(f"shard{i}.h5", "/")
            file[f"soft_{i}"] = h5py.SoftLink(f"ep_{i}")
    write_h5(tmp_path / "shard0.h5", {"x": [0]})
    if content is not None:
        (tmp_path / "shard1.h5").write_bytes(content)
    with pytest.raises(KeyError, match=r"shard1\.h5, which is missing or cannot be opened"):
        ItemDataset(tmp_path / "all.h5", fields, keys=keys)


def test_a_recursive_glob_gives_each_array_once(tmp_path):
    path = write_h5(tmp_path / "a.h5", {"a/deep/x": [0], "b/x": [1]})
    assert ItemDataset(path, keys="**").keys == ["a/deep/x", "b/x"]


def test_a_member_with_damaged_magic_is_not_passed_over(tmp_path):
    np.savez(path := tmp_path / "a.npz", a=[0], b=[1])
    path.write_bytes(path.read_bytes().replace(b"NUMPY", b"NUMPy", 1))
    with pytest.raises(h5feed.FormatError, match='"a" is damaged: its CRC'):
        ItemDataset(path, keys="*")


def test_all_arrays_means_the_same_ones_everywhere(tmp_path):
    np.savez(tmp_path / "a.npz", **{"/g/x": [0], "/h/x": [1], "/h/y": [2]})
    with pytest.raises(ValueError, match='"h" holds y, which the first'):
        ItemDataset(tmp_path, "*", keys="*")


@pytest.mark.parametrize("dtype", ["?", "u2", "c16"])
def test_the_last_element_of_items_that_differ(tmp_path, dtype):
    items = {"a": numbers(1, dtype), "b": numbers(2, dtype)}
    ds = ItemDataset(write_h5(tmp_path / "a.h5", items), Field(".", select=-1), keys="*")
    assert_samples(ds, [item[-1] for item in items.values()])
