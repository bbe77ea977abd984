"""Folders, lists and shards of images, beside Pillow."""

import gzip
import io
import json
import struct
import tarfile
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

from .case import gives, put, refused


def picture(random, height=24, width=40):
    """Smooth, so that JPEG decoders differ little on it."""
    corners = Image.fromarray(random.integers(0, 256, (2, 3, 3), np.uint8))
    return corners.resize((width, height), Image.BILINEAR)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def planes(image, mode="RGB"):
    if isinstance(image, bytes):
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(image)))
    return np.atleast_3d(np.array(image.convert(mode))).transpose(2, 0, 1)


def folder(path, **keys):
    return {"plugin": "image-folder", "path": path, **keys}


def encodings(random):
    image = picture(random)
    grey = image.convert("L")
    lossless = {
        "grey.png": encoded(grey),
        "grey with alpha.png": encoded(image.convert("LA")),
        "one bit.png": encoded(image.convert("1")),
        "palette.png": encoded(image.quantize(16), transparency=3),
        "alpha.PNG": encoded(Image.merge("RGBA", [*image.split(), grey])),
        "really png.jpg": encoded(image),
        "no extension": encoded(image),
        "plain.Bmp": encoded(image, "BMP"),
        "palette.bmp": encoded(image.quantize(16), "BMP"),
        "lossless.webp": encoded(image, "WEBP", lossless=True),
    }
    lossy = {
        "plain.JPG": encoded(image, "JPEG"),
        "grey.jpeg": encoded(grey, "JPEG"),
        "progressive.jpg": encoded(image, "JPEG", progressive=True),
        "cmyk.jpg": encoded(image.convert("CMYK"), "JPEG"),
        "trailer.jpg": encoded(image, "JPEG") + b"a phone's own data",
        "lossy.webp": encoded(image, "WEBP"),
    }
    for orientation in range(2, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        lossy[f"turned {orientation}.jpg"] = encoded(image, "JPEG", exif=exif)
        lossless[f"turned {orientation}.png"] = encoded(image, exif=exif)
    for name, files, tolerance in [("lossless", lossless, 0), ("lossy", lossy, 4)]:
        for file, contents in files.items():
            put(f"{name}/a/{file}", contents)
        for channels, mode in [(3, "RGB"), (1, "L")]:
            expected = [planes(files[file], mode) for file in sorted(files)]
            yield gives(
                f"{name} as {mode}",
                folder(name, channels=channels),
                input=expected,
                tolerance=tolerance,
            )

    put("deep/a/16.png", encoded(Image.fromarray(np.array(grey).astype(np.uint16) * 257)))
    yield gives("16 bits", folder("deep"), input=[planes(grey)], tolerance=1e-4)

    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + encoded(image)[24:29]
    bomb = (
        encoded(image)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded(image)[33:]
    )
    noisy = encoded(Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)), "JPEG")
    for name, contents, cause in [
        ("vast.png", bomb, "limits.image_pixels"),
        ("page.jpg", b"<html>", "not a JPEG"),
        ("empty.jpg", b"", "not a JPEG"),
        ("cut.jpg", noisy[: len(noisy) * 2 // 3], "truncated"),
        ("cut.png", encoded(image)[:-200], ""),
    ]:
        put(f"bad {name}/a/{name}", contents)
        yield refused(name, folder(f"bad {name}"), f"a/{name}", cause)


def folders(random):
    images = [picture(random, 4, 5 + nth) for nth in range(4)]
    expected = {"input": [planes(image) for image in images], "target": [0, 1, 1, 2]}
    names = ["café/1.png", "dog/a/猫.png", "dog/b.png", "犬/1.png"]
    for root in ["clean", "mac", "linked"]:
        for name, image in zip(names, images, strict=True):
            name = unicodedata.normalize("NFD", name) if root == "mac" else name
            put(f"{root}/{name}", encoded(image))
    for litter in [
        ".DS_Store",
        "dog/._b.png",
        "__MACOSX/dog/._b.png",
        ".ipynb_checkpoints/b.png",
        "dog/Thumbs.db",
    ]:
        put(f"mac/{litter}", "litter")
    put("mac/dog/notes.txt", "good dogs")
    classes = ["café", "dog", "犬"]
    yield gives(
        "from a Mac", folder("mac"), folder("clean"), classes=classes, log=["notes.txt"], **expected
    )

    Path("linked/dog").rename("linked/.store")
    Path("linked/dog").symlink_to(".store")
    yield gives("a link inside", folder("linked"), classes=classes, **expected)
    put("outward/café/1.png", encoded(images[0]))
    Path("outward/dog").symlink_to("../clean/dog")
    yield refused("a link outside", folder("outward"), "outward/dog", "list it under `read`")
    yield gives("a granted link", folder("outward", read=["outward/dog"]), target=[0, 1, 1])
    put("circle/a/1.png", encoded(images[0]))
    Path("circle/a/again").symlink_to(".")
    yield refused("links in a circle", folder("circle"), "symlink loop")

    put("fewer/犬/1.png", encoded(images[0]))
    yield gives("fewer classes", folder("fewer"), folder("clean"), target=[2])
    yield refused(
        "a new class", folder("clean"), "clean/café", "no class `café`", train=folder("fewer")
    )
    yield gives("no classes", folder("fewer/犬"), input=[planes(images[0])])


def lists(random):
    images = [picture(random, 4, 5) for _ in range(2)]
    put("list/in/a b.png", encoded(images[0]))
    put("list/in/é.png", encoded(images[1]))
    inputs = [planes(image) for image in images]

    def table(contents, **keys):
        name = f"{zlib.crc32(contents.encode() if isinstance(contents, str) else contents)}.txt"
        put(f"list/{name}", contents)
        return {"plugin": "image-list", "path": "list", "list": name, **keys}

    clean = "in/a b.png\tdog\nin/é.png\tcat\n"
    for name, contents in {
        "tabs": clean,
        "spaces": clean.replace("\t", " "),
        "a sheet": ("file;label\n" + clean.replace("\t", ";") + ";\n")
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        "quotes": '"in/a b.png","dog"\n\n"in/é.png", "cat"',
        "UTF-16 from Windows": clean.replace("/", "\\").encode("utf-16"),
        "loose commas": "in/a b.png , dog,\nin/é.png , cat,",
        "accents from macOS": clean.replace("é", "e\u0301"),
    }.items():
        yield gives(
            f"a list with {name}",
            table(contents),
            input=inputs,
            target=[1, 0],
            classes=["cat", "dog"],
        )
    western = table(clean.encode("cp1252"))
    yield refused("a list in an unnamed encoding", western, ".txt:2", "`encoding`")
    yield gives("a list in a named encoding", {**western, "encoding": "cp1252"}, input=inputs)
    yield gives("quantities", table("in/é.png 0.5\nin/é.png 2"), target=[[0.5], [2]])
    yield refused("a missing image", table(clean + "in/c.png\tdog"), ".txt:3", "in/c.png")
    yield refused("the label first", table("label,file\ncat,in/é.png"), ".txt:2", "in that order")
    yield refused("a missing label", table(clean + "in/é.png"), ".txt:3", "some have none")
    yield refused(
        "a third cell", table("in/é.png,cat,train"), ".txt:1", "more than a path and a label"
    )
    yield refused("a long line", table("x" * (17 << 20)), ".txt:1", "longer than")

    put("list/characters.txt", "\ufeff日\r\n \r\né\r\n1\r\n\r\n")
    text = table("in/a b.png\t日 e\u0301\nin/é.png\t\nin/é.png\t011", dictionary="characters.txt")
    yield refused("an unknown character", text, ".txt:3", "'0' (U+0030)")
    text = table("in/a b.png\t日 e\u0301\nin/é.png\t\nin/é.png\t11", dictionary="characters.txt")
    yield gives("text", text, target=[[0, 1, 2], [], [3, 3]], classes=["日", " ", "é", "1"])
    put("list/twice.txt", "a\nb\na\n")
    yield refused(
        "a repeated character", {**text, "dictionary": "twice.txt"}, "twice.txt:3", "line 1"
    )


def tar(members, form=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name, contents in members:
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return file.getvalue()


def shards(random):
    images = [picture(random, 4, 5 + nth) for nth in range(3)]
    a, b, c = map(encoded, images)
    expected = {"input": [planes(image) for image in images], "target": [2, 0, 1]}
    long = "v1.0/" + "ü" * 80
    first = [
        ("./a.PNG", a),
        ("./._a.cls", b"litter"),
        (f"{long}.png", b),
        ("./a.cls", b"2\n"),
        (f"{long}.cls", b"0"),
    ]
    put("shards/0.tar", tar(first))
    put(
        "shards/1.tar.gz",
        gzip.compress(tar([("c.cls", b"1"), ("c.txt", b""), ("c.png", c)], tarfile.GNU_FORMAT)),
    )
    put("shards/notes.md", "")

    def table(path, **keys):
        return {"plugin": "webdataset", "path": path, **keys}

    yield gives("shards", table("shards"), **expected)
    dotted = tar([*first, ("v2.1.png", c), ("v2.1.cls", b"1")])
    yield refused("a full stop in a key", table(put("dotted.tar", dotted)), "v2.1.png", "`v2`")
    yield gives("a range of shards", table("shards/{0..1}.tar*"), **expected)
    hidden = [("../a.png", a), ("../a.cls", b"1"), ("u/.cache/b.png", b), ("u/.cache/b.cls", b"0")]
    litter = [("__MACOSX/c.png", c), (".ipynb_checkpoints/c.png", c)]
    yield gives("dot folders", table(put("dots.tar", tar(hidden + litter))), target=[1, 0])
    parted = [("train/a.png", a), ("train/a.cls", b"1"), ("val/b.png", b), ("val/b.cls", b"0")]
    yield refused("splits in a shard", table(put("parted.tar", tar(parted))), "several splits")
    listed = put("listed.tar", tar([("a.png", a), ("a.cls", b"[1, 2]")]))
    yield refused("a list as a label", table(listed), "a.cls", "a list")
    put("json.tar", tar([("a.png", a), ("a.mask.png", b), ("a.json", b'{"kind": "cat"}')]))
    yield gives(
        "a label in JSON",
        table("json.tar", label_key="kind"),
        input=[planes(a)],
        classes=["cat"],
    )
    yield refused(
        "a cut shard",
        table(put("cut.tar", tar([("a.png", a * 50)])[:2000])),
        "cut.tar",
        "truncated",
    )
    yield refused(
        "a shard cut between",
        table(put("between.tar", tar([("a.png", a), ("b.png", b)])[:1024])),
        "truncated",
    )
    yield refused(
        "a cut gzip", table(put("cut.tgz", Path("shards/1.tar.gz").read_bytes()[:-4])), "cut.tgz"
    )
    yield refused("no label", table(put("lacks.tar", tar(first[:-1]))), "lacks.tar", "has no label")
    yield refused("not a shard", table(put("text.tar", "text " * 200)), "text.tar", "tar archive")

    with Path("vast.tar").open("wb") as file:
        filler = tarfile.TarInfo("a.bin")
        filler.size = 5 << 30
        file.write(filler.tobuf())
        file.seek(filler.size, 1)
        file.write(tar([("a.png", a), ("a.cls", b"3")]))
    yield gives("a shard past 4 GiB", table("vast.tar"), input=[planes(a)], target=[3])


def coco(random):
    put("coco/images/a.png", encoded(picture(random)))
    images = [{"id": number, "file_name": "a.png", "width": 40, "height": 24} for number in [9, 4]]
    categories = [{"id": 90, "name": "cat"}, {"id": 3, "name": "dog"}]
    boxes = [
        {"image_id": 9, "category_id": 90, "bbox": [2, 4, 10, 8], "segmentation": [[1, 2, 3]]},
        {"image_id": "9", "category_id": 3.0, "bbox": [30, 0, 10, 24], "iscrowd": True, "area": 7},
    ]
    clean = {"annotations": boxes, "images": images, "categories": categories}

    def table(name, document, encoding="utf-8", **keys):
        put(f"coco/{name}.json", json.dumps(document, indent=1).encode(encoding))
        return {
            "plugin": "coco",
            "path": "coco",
            "annotations": f"{name}.json",
            "images": "images",
            **keys,
        }

    none, truths = (
        np.zeros((0, 4)),
        [np.zeros((0, 7)), [[2, 4, 12, 12, 1, 0, 80], [30, 0, 40, 24, 0, 1, 7]]],
    )
    for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
        yield gives(
            f"boxes in {encoding}",
            table(encoding, clean, encoding),
            image_id=[4, 9],
            boxes=[none, [[2, 4, 12, 12], [30, 0, 40, 24]]],
            labels=[[], [1, 0]],
            crowds=[[], [0, 1]],
            truths=truths,
        )
    moves = [
        {"plugin": "flip", "probability": 1},
        {"plugin": "crop", "size": [20, 20], "center": True},
        {"plugin": "resize", "size": [10, 40]},
    ]
    yield gives(
        "moved boxes",
        table("moved", clean, transforms=moves),
        boxes=[none, [[36, 1, 40, 5]]],
        labels=[[], [1]],
        truths=truths,
    )
    corners = torch.tensor([[2.0, 4, 12, 12], [30, 0, 40, 24]])
    corners = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(24, 40))
    turned = v2.functional.affine(corners, 20, [0, 0], 1.1, [8, 0])
    turn = {"plugin": "affine", "degrees": [20, 20], "scale": [1.1, 1.1], "shear": [8, 8]}
    turning = table("affine", clean, transforms=[turn])
    yield gives("turned boxes", turning, boxes=[none, turned.numpy()], tolerance=1e-3)
    named = {
        **clean,
        "images": [{**it, "id": f"clip_{it['id']}"} for it in images],
        "annotations": [{**it, "image_id": "clip_9"} for it in boxes],
    }
    yield gives("ids that are names", table("named", named), labels=[[], [1, 0]], image_id=[1, 0])
    for name, bbox, keys, asked in [
        ("corners", [20, 6, 30, 18], {"box_format": "xyxy"}, 'box_format = "xyxy"'),
        ("yolo", [0.625, 0.5, 0.25, 0.5], {"box_format": "cxcywh", "relative": True}, "relative"),
    ]:
        other = table(name, {**clean, "annotations": [{**boxes[0], "bbox": bbox}]})
        yield refused(f"boxes as {name}", other, f"{name}.json", asked)
        yield gives(f"boxes that are {name}", {**other, **keys}, boxes=[none, [[20, 6, 30, 18]]])
    swapped = {**clean, "categories": [{"id": 3, "name": "cat"}, {"id": 90, "name": "dog"}]}
    yield gives("other ids", table("swapped", swapped), table("clean", clean), labels=[[], [0, 1]])
    for name, change, *error in [
        (
            "negative",
            {"annotations": [{**boxes[0], "bbox": [5, 5, -1, 2]}]},
            "annotations[0]",
            "not a box",
        ),
        ("orphan", {"images": images[1:]}, "annotations[0]", "no image 9"),
        (
            "turned",
            {"images": [{**it, "width": 24, "height": 40} for it in images]},
            "a.png is 40\u00d724",
        ),
        ("bare", {"annotations": []}, "no annotations"),
        ("short", {"annotations": [{**boxes[0], "bbox": [1]}]}, "short.json", "line 8"),
    ]:
        yield refused(name, table(name, {**clean, **change}), *error)


def mislaid(random):
    def table(path, **keys):
        return {"plugin": "image-folder", "path": path, **keys}

    image = picture(random)
    for name in ["parted/train/cat", "parted/val/cat", "vehicles/train", "vehicles/test_tube"]:
        put(f"{name}/0.png", encoded(image))
    yield refused("splits as classes", table("parted"), "train/cat/0.png", "all_splits")
    yield gives(
        "a class named train", table("vehicles"), classes=["test_tube", "train"], target=[0, 1]
    )
    Path("gifs/cat").mkdir(parents=True)
    Image.open(io.BytesIO(encoded(image))).save("gifs/cat/0.jpg", "GIF")
    yield gives(
        "a GIF named .jpg", table("gifs"), input=[planes(Path("gifs/cat/0.jpg").read_bytes())]
    )
    for extension, kind in {"tif": "TIFF", "ppm": "PPM"}.items():
        put(f"{extension}/cat/0.{extension}", encoded(image, kind))
        yield gives(f"a .{extension} file", table(extension), input=[planes(image)])


def depths(random):
    """A scanner's 12 bits in 16, of which a byte would keep nothing."""
    values = random.integers(1000, 1100, (8, 8), np.uint16)
    scan, levels = Image.fromarray(values), (values / 257).astype("f4")
    put("scans/lung/0.png", encoded(scan))
    put("stacks/lung/0.tif", encoded(scan, "TIFF"))
    put("scans.tar", tar([("0.png", encoded(scan)), ("0.cls", b"0")]))
    put("scans.txt", "scans/lung/0.png lung\n")
    for table in [
        folder("scans"),
        folder("stacks"),
        {"plugin": "webdataset", "path": "scans.tar"},
        {"plugin": "image-list", "path": "scans.txt", "read": ["scans"]},
    ]:
        yield gives(f"12 bits in {table['path']}", table, input=[[levels] * 3], tolerance=1e-5)

    steps = [
        {"plugin": "resize", "size": [4, 4]},
        {"plugin": "color-jitter", "brightness": [2, 2]},
        {"plugin": "grayscale"},
    ]
    changed = 2 * np.array(Image.fromarray(levels).resize((4, 4), Image.BILINEAR))
    table = folder("scans", channels=1, transforms=steps)
    yield gives("12 bits, transformed", table, input=[[changed]], tolerance=1e-4)
    late = folder("scans", transforms=[{"plugin": "normalize"}, steps[1]])
    yield refused("12 bits, normalized first", late, "before `normalize`")
    for stored in [{"mean": 1050, "std": 30}, {"std": 4095}]:
        table = folder("scans", transforms=[{"plugin": "normalize", **stored}])
        yield refused(f"normalized by {stored}", table, "16-bit values", "scale = 257.0")
    table = folder("scans", transforms=[{"plugin": "normalize", "scale": 257, "mean": 1050}])
    yield gives("12 bits, as stored", table, input=[[values - 1050.0] * 3], tolerance=1e-3)
    put("bytes/lung/0.png", encoded(picture(random)))
    yield refused("12 bits beside 8", folder("scans"), "0.png", "16-bit", train=folder("bytes"))


def cases(random):
    for family in [encodings, folders, mislaid, depths, lists, shards, coco]:
        yield from family(random)
