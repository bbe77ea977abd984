"""Arrays and tokens, as NumPy saves them."""

import zipfile
from pathlib import Path

import numpy as np

from .case import gives, put, refused


def saved(name, array):
    Path(name).parent.mkdir(exist_ok=True)
    np.save(name, array)
    return name


def npy(path, **keys):
    return {"plugin": "npy", "path": path, **keys}


def archive(name, save=np.savez, **arrays):
    save(f"{name}.npz", **arrays)
    return npy(f"{name}.npz")


def arrays(random):
    x, y = random.integers(0, 100, (5, 2, 3, 4)), np.array([2, 0, 1, 1, 0])
    for dtype in ["<f4", ">f4", "<f8", ">f8", "<f2", "u1", "i1", ">i2", "<u4", "<i8"]:
        for order in "CF":
            for save in [np.savez, np.savez_compressed]:
                table = archive(
                    f"{dtype}{order}{save.__name__}",
                    save,
                    x=x.astype(dtype, order),
                    y=y.astype(dtype),
                )
                yield gives(table["path"], table, input=x, target=y)

    saved("pair/X.npy", np.asfortranarray(x > 50))
    saved("pair/Y.npy", y[:, None])
    yield gives("a folder", npy("pair"), input=(x > 50) * 1, target=y)
    yield gives("two files", npy("pair/X.npy", label="Y.npy", read=["pair"]), target=y)
    table = archive(
        "named", pictures=x, words=np.array(["dog", "猫", "cat", "cat", "dog"]), other=y
    )
    yield refused("unusual names", table, "`pictures`, `words`, `other`")
    table = {**table, "input": "pictures", "label": "words", "channels_last": True}
    yield gives(
        "words",
        table,
        input=x.transpose(0, 3, 1, 2),
        target=[1, 2, 0, 0, 1],
        classes=["cat", "dog", "猫"],
    )
    yield refused(
        "another layout", {**table, "channels_last": False}, "`channels_last`", train=table
    )
    yield gives("quantities", archive("quantities", x=x, y=y / 4), target=y[:, None] / 4)
    yield gives(
        "one-hot", archive("hot", x=x, y=np.eye(3, dtype=int)[y]), target=np.eye(3)[y], classes=[]
    )
    yield gives(
        "masks",
        archive("masks", x=x, y=(x[:, 0] % 3).astype("u1")),
        target=x[:, 0] % 3,
        classes=["0", "1", "2"],
    )

    yield refused(
        "a new class",
        archive("new", x=x, y=y + 1),
        "new.npz[y]#0",
        "no class `3`",
        train=archive("old", x=x, y=y),
    )
    yield refused("fewer labels", archive("fewer", x=x, y=y[1:]), "4 rows")
    yield refused(
        "objects", archive("objects", x=np.array([{}, {}]), y=y[:2]), "objects.npz[x]", "pickled"
    )
    yield refused("records", npy(saved("records.npy", np.zeros(2, "f4,i4"))), "structured")
    yield refused("NaN", archive("nan", x=x * np.nan, y=y), "nan.npz[x]#0", "NaN")
    yield refused(
        "cut short",
        npy(put("cut.npy", Path("pair/X.npy").read_bytes()[:-1])),
        "cut.npy",
        "truncated",
    )
    with (
        zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED) as file,
        file.open("x.npy", "w") as member,
    ):
        np.save(member, np.zeros((64, 1 << 20), "u1"))
    yield refused(
        "inflated size", npy("bomb.npz"), "limits.index_size", limits={"index_size": "1MiB"}
    )


def tokens(random):
    ids = random.integers(0, 300, 23)
    windows = np.lib.stride_tricks.sliding_window_view(ids, 6)[::5]
    expected = {"input": windows[:, :-1], "target": windows[:, 1:]}

    def table(path, **keys):
        return {"plugin": "tokens", "path": path, "context": 5, **keys}

    yield gives("ids in an array", table(saved("ids.npy", ids.astype(">i4"))), **expected)
    yield gives(
        "bare ids", table(put("ids.bin", ids.astype("<u2").tobytes()), dtype="uint16"), **expected
    )
    yield gives(
        "written ids", table(put("ids.json", str(ids.tolist()).encode("utf-16"))), **expected
    )
    np.savetxt("ids.txt", ids)
    yield gives("ids as floats", table("ids.txt"), **expected)
    yield refused("written ids with a width", table("ids.txt", dtype="uint16"), "leave `dtype` out")
    yield refused(
        "pandas' index", table(put("ids.csv", ",0\n0,7\n1,8")), "ids.csv:1", "index=False"
    )
    yield refused("ids of no width", table("ids.bin"), "ids.bin", "set `dtype`")
    yield refused(
        "a small vocabulary", table("ids.npy", vocabulary=2), "ids.npy@0", "vocabulary of 2"
    )
    yield refused("too few ids", table("ids.npy", context=23), "23 tokens")

    with Path("vast.bin").open("wb") as file:
        file.seek((1 << 33) - 8)
        file.write(b"the end.")
    end = {"path": "vast.bin", "context": 7, "part": [1 - 2**-30, 1]}
    last = {"input": [list(b"the end")], "target": [list(b"he end.")]}
    yield gives(
        "ids past 4 GiB", {"plugin": "tokens", "dtype": "uint8", "vocabulary": 256, **end}, **last
    )
    yield gives("text past 4 GiB", {"plugin": "text", "raw": True, **end}, **last)
    text = {"plugin": "text", "path": put("notepad.txt", "né\r\nà".encode("utf-16")), "context": 5}
    yield refused(
        "UTF-32",
        {**text, "path": put("wide.txt", "some text".encode("utf-32"))},
        "wide.txt:1",
        "`encoding`",
    )
    yield refused(
        "cut text",
        {**text, "path": put("cut.txt", "né\nvoilà".encode()[:-1])},
        "cut.txt:2",
        "not text in UTF-8",
    )
    yield gives("text from Notepad", text, target=[list("é\nà".encode())])


def cases(random):
    yield from arrays(random)
    yield from tokens(random)
