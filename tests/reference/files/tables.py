"""CSV, JSON Lines, and Parquet as pyarrow writes it."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from .case import gives, put, refused
from .images import encoded, picture, planes

ROWS = [{"a": 1.5, "b": 2, "kind": "thé"}, {"a": -3.25, "b": 0, "kind": "café"}]
EXPECTED = {"input": [[1.5, 2], [-3.25, 0]], "target": [1, 0], "classes": ["café", "thé"]}


def csv():
    def table(name, contents, **keys):
        return {"plugin": "csv", "path": put(f"{name}.csv", contents), "label": "kind", **keys}

    clean = "a,b,kind\n1.5,2,thé\n-3.25,0,café\n"
    sheet = 'Drinks;;\r\n\r\n A ;b;Kind\r\n"1,5";2;thé\r\n;;\r\n-3,25;0;"café"\r\n'
    for encoding in ["utf-8-sig", "utf-16"]:
        yield gives(f"a sheet in {encoding}", table(encoding, sheet.encode(encoding)), **EXPECTED)
    western = table("western", sheet.encode("cp1252"))
    yield refused("an unnamed encoding", western, "western.csv:4", "`encoding`")
    yield gives("a named encoding", {**western, "encoding": "cp1252"}, **EXPECTED)
    japanese = table("japanese", "a,kind\n1,表\n2,ソ\n".encode("shift_jis"), encoding="shift_jis")
    yield gives("Shift-JIS", japanese, classes=["ソ", "表"], target=[1, 0])
    table("shards/part-0", clean[: clean.index("-")])
    table("shards/part-1", "kind;b;a\ncafé;0;-3,25\n")
    yield gives("shards", {**table("clean", clean), "path": "shards/part-*.csv"}, **EXPECTED)
    train = table("clean", clean)
    yield gives(
        "another order",
        table("order", "kind\tb\ta\nthé\t2\t1.5\ncafé\t0\t-3.25"),
        train,
        **EXPECTED,
    )
    with_id = table("id", clean.replace("b,", "Row ID,"))
    yield refused("an id", with_id, 'ignore = ["Row ID"]', 'keep = ["Row ID"]')
    yield gives("an id that is kept", {**with_id, "keep": ["Row ID"]}, **EXPECTED)
    yield refused("text", table("text", clean.replace(",0,", ",x,")), "text.csv:3", "`ignore`")
    yield refused("a gap", table("gap", clean.replace(",0,", ",,")), "gap.csv:3", "empty")
    yield refused(
        "a new class", table("new", clean + "1,1,milk"), "new.csv:4", "`milk`", train=train
    )


def json_lines():
    def table(name, rows, encoding="utf-8", **keys):
        text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
        return {
            "plugin": "jsonl",
            "path": put(f"{name}.jsonl", text.encode(encoding)),
            "label": "kind",
            **({"encoding": encoding} if encoding == "cp1252" else {}),
            **keys,
        }

    for encoding in ["utf-8", "utf-8-sig", "utf-16", "cp1252"]:
        yield gives(f"lines in {encoding}", table(encoding, ROWS, encoding), **EXPECTED)
    train = table("clean", ROWS)
    others = [{"Kind": row["kind"], "note": "", "B": row["b"], "a": row["a"]} for row in ROWS]
    yield gives("other keys", table("others", others), train, **EXPECTED)
    yield refused("a text key", table("note", others), "note.jsonl:1", "`note`")
    yield gives(
        "an ignored key", table("ignored", others, ignore=["note"]), input=[[2, 1.5], [0, -3.25]]
    )
    yield refused("a misspelt key", {**train, "ignore": ["c"]}, "unknown column `c`")
    yield refused("an id in JSON", table("id", [{"user_id": 7, **ROWS[0]}]), "`user_id`")
    hashed = [{"a": 1, "kind": 2**60 + nth} for nth in range(2)]
    yield gives("vast labels", table("hashed", hashed), target=[0, 1])
    ragged = [{"ids": [4, 5, 6], "kind": [0, -100, 2]}, {"ids": [7], "kind": [1]}]
    yield gives(
        "lists",
        table("ragged", ragged, dtype="int64", task="classification"),
        input=[[4, 5, 6], [7]],
        target=[[0, -100, 2], [1]],
        classes=["0", "1", "2"],
    )
    yield gives(
        "text",
        table("words", ROWS, input="kind", label="b"),
        input=[list("thé".encode()), list("café".encode())],
    )
    for name, row, cause in [
        ("null", {**ROWS[0], "b": None}, "`b`: the value is missing"),
        ("absent", {"a": 1, "kind": "thé"}, "`b`: the value is missing"),
        ("extra", {**ROWS[0], "c": 1}, "`c` is not in the first row"),
        ("nan", {**ROWS[0], "b": float("nan")}, "NaN"),
        ("list", ROWS, "one whole JSON object"),
    ]:
        yield refused(name, table(name, [*ROWS, row]), f"{name}.jsonl:3", cause)
    yield refused(
        "uneven",
        table("uneven", [{"x": [[1, 2], [3]], "kind": 0}]),
        "uneven.jsonl:1",
        "differ in length",
    )
    yield refused(
        "deep", {**train, "path": put("deep.jsonl", '{"a":' + "[" * 100_000)}, "deep.jsonl:1"
    )


def columns(random):
    def table(name, data, options=None, **keys):
        Path(name).parent.mkdir(exist_ok=True)
        parquet.write_table(data, f"{name}.parquet", **(options or {}))
        return {"plugin": "parquet", "path": f"{name}.parquet", "label": "kind", **keys}

    clean = pa.Table.from_pylist(ROWS)
    lists = random.integers(0, 9, (150, 2, 3))
    nested = pa.table({"x": lists.tolist(), "kind": lists[:, 0, 0]})
    for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]:
        for version in ["1.0", "2.0"]:
            options = {
                "compression": codec,
                "data_page_version": version,
                "row_group_size": 100,
                "data_page_size": 64,
                "write_batch_size": 16,
            }
            yield gives(
                f"{codec} {version}",
                table(codec + version, nested, options),
                input=lists,
                target=lists[:, 0, 0],
            )
    typed = {
        "a": pa.array([decimal.Decimal("1.50"), decimal.Decimal("-3.25")]),
        "b": pa.array([2, 0], pa.uint8()),
        "kind": clean["kind"].dictionary_encode(),
        "__index_level_0__": [5, 6],
    }
    yield gives("other types", table("typed", pa.table(typed)), **EXPECTED)
    table("parts/0", clean[:1])
    table("parts/1", clean[1:].select([2, 1, 0]))
    put("parts/_SUCCESS", "")
    table("parts/_temporary/0", clean)
    yield gives("a folder", {**table("clean", clean), "path": "parts"}, **EXPECTED)
    image = picture(random)
    hub = pa.table({"image": [{"bytes": encoded(image), "path": None}], "kind": [3]})
    yield gives("an image", table("hub", hub), input=[planes(image)], target=[3])

    yield refused(
        "a null",
        table("null", clean.set_column(1, "b", pa.array([1, None]))),
        "null.parquet, row 2",
        "`b`",
    )
    dated = clean.append_column("day", pa.array([datetime.date(2020, 1, 1)] * 2))
    yield refused("a date", table("date", dated), "date.parquet, row 1", "`day`", "a date")
    timed = clean.append_column("at", pa.array([1, 2], pa.timestamp("ns")))
    yield refused("nanoseconds", table("timed", timed), "`at`", "a date")
    cut = put("cut.parquet", Path("clean.parquet").read_bytes()[:-9])
    yield refused(
        "cut short",
        {**table("clean", clean), "path": cut},
        "cut.parquet is not a whole Parquet file",
    )

    wide = random.random((40_000, 100), np.float32)
    large = pa.table(
        {"x": pa.FixedSizeListArray.from_arrays(wide.ravel(), 100), "kind": np.arange(40_000) % 2}
    )
    small, limits = table("small", large[:2]), {"plugin_memory": "12MiB"}
    train = table("large", large, {"use_dictionary": False})
    yield gives(
        "larger than a plugin's memory", small, train, limits, input=wide[:2], tolerance=1e-7
    )


def hub_folder():
    """As Hugging Face's `datasets` lays it out and describes it."""
    names = ["entailment", "neutral", "contradiction"]

    def write(name, labels, names=names, **notes):
        features = {"kind": {"names": names, "_type": "ClassLabel"}}
        notes["huggingface"] = {"info": {"features": features}}
        rows = pa.table({"a": [0.5 + it for it in labels], "key": labels, "kind": labels})
        Path(name).parent.mkdir(exist_ok=True)
        notes = {key: json.dumps(value) for key, value in notes.items()}
        parquet.write_table(rows.replace_schema_metadata(notes), f"{name}.parquet")
        return table(f"{name}.parquet")

    def table(path, **keys):
        return {"plugin": "parquet", "path": path, "label": "kind", **keys}

    write("data/train-00000-of-00002", [2, -1])
    write("data/train-00001-of-00002", [0])
    write("data/validation-00000-of-00001", [1])
    train, none = {"target": [2, -100, 0], "classes": names}, write("test", [-1, -1])
    for path in ["data", "data/*.parquet"]:
        yield refused(f"splits in {path}", table(path), "validation-00000", '"data/train*"')
    for path in ["data/train*", "data/train-{00000..00001}-of-00002.parquet"]:
        yield gives(f"the split {path}", table(path), **train)
    for both in [table("data", all_splits=True), table("data/{train,validation}-*")]:
        yield gives("two splits that are asked for", both, target=[2, -100, 0, 1])
    yield refused("a missing shard", table("data/train-{00000..00002}-*"), "train-00002-*")
    yield refused("a vast range", table("data/{0..99999999999}"), "matches more than")
    yield refused("one file", {"plugin": "npy", "path": "data/train*"}, "matches 2 paths")
    yield refused("no labels", none, "no row has a class")
    turned = write("turned", [0, 1], names[::-1])
    yield gives("classes in another order", turned, table("data/train*"), target=[2, 1])
    indexed = write("indexed", [1], pandas={"index_columns": ["key"]})
    yield gives("a named index", indexed, input=[[1.5]])
    yield gives("an index that is kept", {**indexed, "keep": ["key"]}, input=[[1.5, 1]])


def parts():
    """Tables in several files."""
    rows = pa.table({"a": [1.5, -3.25], "b": [2, 0], "kind": ["thé", "café"]})
    parquet.write_to_dataset(rows, "by", partition_cols=["kind", "b"])
    table = {"plugin": "parquet", "path": "by", "label": "kind"}
    in_order = {"input": EXPECTED["input"][::-1], "target": [0, 1]}
    yield gives("partitions", table, classes=EXPECTED["classes"], **in_order)

    put("wider/0.csv", "a,kind\n1,x\n")
    put("wider/1.csv", "a,b,kind\n2,3,y\n")
    table = {"plugin": "csv", "path": "wider", "label": "kind"}
    yield refused("a later file with more columns", table, "1.csv", "`b`", "`ignore`")
    yield gives("a later column that is ignored", {**table, "ignore": ["b"]}, input=[[1], [2]])


def cases(random):
    yield from parts()
    yield from hub_folder()
    yield from csv()
    yield from json_lines()
    yield from columns(random)
