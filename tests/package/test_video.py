"""Action detection in video: its plugins one at a time, and then its example."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import tomllib
from itertools import groupby
from pathlib import Path
from unittest import mock

import numpy as np
import tomli_w
import torch
from PIL import Image

from configs import SGD, ConfigCase
from support import PATIENCE, events, wait_for
from test_guides import ROOT, GuideCase
from trainer._binary import program
from video_references import mean_average_precisions, set_loss

CLASSES = ["dive", "ski", "surf"]
VIDEO = "ski/v_1"
NUMBERS = range(1, 7)
HEIGHT, WIDTH = 24, 32
FRAMES = {"plugin": "frames", "path": "set", "list": "list.txt", "frames": 3, "stride": 2}
# Each standard one that takes a sample, with keys that make it act.
TRANSFORMS = {
    "resize": {"size": [30, 40]},
    "random-resized-crop": {"size": [26, 36], "scale": [0.7, 0.9]},
    "crop": {"size": [22, 30], "padding": 1},
    "flip": {"probability": 1},
    "affine": {"degrees": 10, "translate": [0.1, 0.1]},
    "rotate": {"degrees": 10},
    "color-jitter": {"brightness": 0.3, "contrast": 0.5, "hue": 0.2},
    "rand-augment": {"num_ops": 6},
    "trivial-augment": {"operations": ["contrast", "shear-x"]},
    "blur": {"kernel": 3, "sigma": [1, 2]},
    "grayscale": {},
    "normalize": {"mean": [1, 2, 3]},
    "erase": {"probability": 1, "noise": True},
}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())


def rows_of(run):
    return list(csv.DictReader(Path(run, "kept/active/labelled.csv").read_text().splitlines()))


class Plugins(ConfigCase):
    def setUp(self):
        super().setUp()
        for name in ["dive", VIDEO, "surf"]:
            Path("set/rgb-images", name).mkdir(parents=True)
        self.random = np.random.default_rng(0)
        self.frames = self.random.integers(256, size=(7, 3, HEIGHT, WIDTH), dtype=np.uint8)
        for number in NUMBERS:
            image = Image.fromarray(self.frames[number].transpose(1, 2, 0))
            image.save(f"set/rgb-images/{VIDEO}/{number:05}.png")
        write(f"set/labels/{VIDEO}/00002.txt", "2 3 4 20 21\n")
        write(f"set/labels/{VIDEO}/00006.txt", "2 0 0 1.5 2\n2 13.5 9 18 14\n")
        write("set/list.txt", f"labels/{VIDEO}/00006.txt\nlabels/{VIDEO}/00002.txt\n")

    def call(self, plugin, *words, data=FRAMES, status=0, **tables):
        config = {
            "model": {"plugin": "action-detector"},
            "data": {"train": data},
            "loss": {"plugin": "hungarian"},
            "optimizer": SGD,
            "train": {"epochs": 1, "batch": 2},
        }
        write("trainer.toml", tomli_w.dumps(config | tables))
        words = ["--config=trainer.toml", "--out=made.npz", "--overwrite", *words]
        done = self.ask("plugin", "call", plugin, *words, status=status)
        return done if status else dict(np.load("made.npz"))

    def test_a_clip_ends_on_its_key_frame_in_any_form_of_list(self):
        clean = self.call("frames", "--samples=0,1")
        np.testing.assert_equal(
            clean["dataset/input"].swapaxes(1, 2), self.frames[[[2, 4, 6], [1, 1, 2]]]
        )
        np.testing.assert_equal(clean["dataset/boxes"][:, 0], [[0, 0, 1.5, 2], [3, 4, 20, 21]])
        np.testing.assert_equal(clean["dataset/labels"], [[1, 1], [1, -100]])

        write(
            "set/list.txt",
            "D:\\ucf24\\ski\\v_1\\00006.png \r\n\r\nski/v_1/00002.txt".encode("utf-16"),
        )
        write(f"set/labels/{VIDEO}/00002.txt", "\ufeff# class x1\r\n2.0e+00\t3  4 20 21\r\n\r\n")
        np.testing.assert_equal(self.call("frames", "--samples=0,1"), clean)

        write("set/list.txt", VIDEO)
        whole = self.call("frames", "--samples=5,1,2")
        np.testing.assert_equal({name: whole[name][:2] for name in clean}, clean)
        np.testing.assert_equal(whole["dataset/labels.lengths"], [[2], [1], [0]])

    def test_a_file_that_could_be_misread_is_refused_with_its_place(self):
        labels = f"set/labels/{VIDEO}/00002.txt"
        for path, text, *parts in [
            (labels, "2 1 1 9 9\n0 3 4 20 21", "00002.txt:2", "counts from 1"),
            (labels, "3 3 4 20 21", "its folder, `ski`, is number 2 of 3", "classes = ["),
            (labels, "2 0.5 0.5 0.7 0.8", "fractions of the frame"),
            (labels, "2 20 21 5 6", "left, top, right and bottom"),
            (labels, "2 3,5 4 20 21", "is not five numbers"),
            ("set/list.txt", f"labels/{VIDEO}/00003.txt", "list.txt:1", "no file for frame 3"),
            ("set/list.txt", f"{VIDEO}\n{VIDEO}/00002.png", "list.txt:2", "listed twice"),
            ("set/list.txt", "ski/v_1.avi 2", "there is no folder rgb-images/ski/v_1.avi 2"),
            (f"set/rgb-images/{VIDEO}/00008.png", "", "00006.png is followed by frame 8"),
        ]:
            with self.subTest(text or path):
                before = Path(path).read_bytes() if text else b""
                write(path, text)
                done = self.call("frames", status=3)
                write(path, before)
                self.assert_says(done, *parts)

    def test_a_video_with_no_folder_of_labels_is_skipped_or_background_as_told(self):
        shutil.copytree(f"set/rgb-images/{VIDEO}", "set/rgb-images/surf/v_2")
        write("set/list.txt", f"surf/v_2/00002.png\nsurf/v_2/00003.png\n{VIDEO}/00006.png")
        config = {
            "model": {"plugin": "action-detector"},
            "data": {"train": FRAMES},
            "loss": {"plugin": "hungarian"},
            "train": {"epochs": 1, "batch": 2},
        }
        said = self.train(config, status=2)
        self.assert_says(said, "data.train.unlabelled", "the first being surf/v_2")
        lines = re.findall(r'unlabelled = ".*?"', said.stderr)
        for line, actors in zip(lines, [[2], [0, 0, 2]], strict=True):
            made = self.call("frames", data=FRAMES | tomllib.loads(line))
            self.assertEqual(made["dataset/labels.lengths"].ravel().tolist(), actors)

        write("set/list.txt", "labels/surf/v_2/00002.txt")
        said = self.call("frames", data=FRAMES | {"unlabelled": "background"}, status=3)
        self.assert_says(said, "labels/surf/v_2")

    def test_many_classes_open_within_the_default_deadline(self):
        write(f"set/labels/{VIDEO}/00002.txt", "200000 3 4 20 21\n")
        classes = [f"a{nth:06}" for nth in range(200_000)]
        made = self.call("frames", "--samples=1", data=FRAMES | {"classes": classes})
        self.assertEqual(made["dataset/labels"][0, 0], 199_999)

    def test_a_set_that_is_rescanned_cannot_be_labelled_by_object(self):
        resize = {"plugin": "resize", "size": [32, 32]}
        config = {
            "model": {"plugin": "action-detector"},
            "data": {"train": FRAMES | {"rescan": True, "transforms": [resize]}},
            "sampler": {"plugin": "active", "by": "object", "initial": 1, "add": 1},
            "loss": {"plugin": "hungarian"},
            "train": {"epochs": 1, "batch": 2},
        }
        said = self.train(config, status=2)
        self.assert_says(said, "sampler.by", "leave out `rescan`")
        self.assertNotIn("fresh instance", said.stderr)

    def test_each_transform_does_to_every_frame_what_it_does_to_an_image(self):
        transforms = [{"plugin": name} | keys for name, keys in TRANSFORMS.items()]
        data = FRAMES | {"frames": 2, "transforms": transforms}
        clip = self.call("erase", "--samples=0", data=data)
        for nth, number in enumerate([4, 6]):
            document = {
                "images": [{"id": 1, "file_name": f"rgb-images/{VIDEO}/{number:05}.png"}],
                "annotations": [
                    {"image_id": 1, "category_id": 1, "bbox": it}
                    for it in ([0, 0, 1.5, 2], [13.5, 9, 4.5, 5])
                ],
                "categories": [{"id": 1, "name": "ski"}],
            }
            write("set/coco.json", json.dumps(document))
            data = {"plugin": "coco", "path": "set", "annotations": "coco.json"}
            image = self.call("erase", "--samples=0", data=data | {"transforms": transforms})
            before = image["dataset/input"]
            for place, name in enumerate(TRANSFORMS):
                with self.subTest(name):
                    stage = f"transforms.{place}/"
                    self.assertFalse(np.array_equal(image[stage + "input"], before))
                    before = image[stage + "input"]
                    np.testing.assert_equal(clip[stage + "input"][:, :, nth], before)
                    boxes = image[stage + "boxes"][:, : image[stage + "labels.lengths"].item()]
                    np.testing.assert_equal(clip[stage + "boxes"], boxes)
        # The box in the corner is cropped away, and the other keeps its id.
        np.testing.assert_equal(clip[stage + "object_ids"], [[1]])
        for name in ["mixup", "cutmix"]:
            done = self.call(name, data=FRAMES | {"transforms": [{"plugin": name}]}, status=3)
            self.assert_says(done, "clips with `boxes` cannot be mixed")

    def draw_boxes(self, *shape):
        corners = self.random.uniform(0, 16, (*shape, 2))
        return np.concatenate(
            [corners, corners + self.random.uniform(4, 14, (*shape, 2))], -1
        ).astype(np.float32)

    def test_the_set_loss_has_scipys_assignments_and_pytorchs_gradients(self):
        # From an empty image to one with as many objects as predictions.
        counts = np.arange(52) % 13
        labels = self.random.choice([-100, 0, 1, 2], (len(counts), 12))
        labels[np.arange(12) >= counts[:, None]] = -100
        given = {
            "output": self.random.normal(0, 3, (len(counts), 12, 4)).astype(np.float32),
            "output.boxes": self.draw_boxes(len(counts), 12),
            "input": np.zeros((len(counts), 3, 3, HEIGHT, WIDTH), np.uint8),
            "boxes": self.draw_boxes(len(counts), 12),
            "labels": labels,
            "labels.lengths": counts[:, None],
        }
        np.savez("given.npz", **given)
        made = self.call("hungarian", "--tensors=given.npz")
        outputs = {
            it: torch.tensor(given[it]).double().requires_grad_()
            for it in ["output", "output.boxes"]
        }
        terms = []
        for nth, count in enumerate(counts):
            logits, boxes = (it[nth] for it in outputs.values())
            truths, classes = (torch.tensor(given[it][nth, :count]) for it in ["boxes", "labels"])
            matches, own = set_loss(logits, boxes, truths.double(), classes, [WIDTH, HEIGHT], 0.1)
            np.testing.assert_equal(
                made["per_sample/assignment"][nth], [*matches, *[-1] * (12 - count)]
            )
            np.testing.assert_equal(
                made["per_sample/object_logits"][nth, :count], given["output"][nth, matches, :-1]
            )
            terms.append(own)
        self.assertEqual(made["totals/objects"], counts.clip(min=1).sum())
        for term in terms[0]:
            name = "output" if term in ["object_loss", "class_loss"] else "output.boxes"
            total = sum(it[term] for it in terms)
            [gradient] = torch.autograd.grad(total, outputs[name], retain_graph=True)
            np.testing.assert_allclose(made[f"totals/{term}"], total.item(), rtol=1e-6)
            np.testing.assert_allclose(made[f"gradients/{term}/{name}"], gradient, atol=1e-6)

    def test_the_set_loss_refuses_more_objects_than_it_can_match(self):
        for objects, predictions, why in [(3, 2, "only 2 predictions"), (1001, 1001, "most 1000")]:
            given = {
                "output": np.zeros((1, predictions, 4), np.float32),
                "output.boxes": self.draw_boxes(1, predictions),
                "input": np.zeros((1, 3, 3, HEIGHT, WIDTH), np.uint8),
                "boxes": self.draw_boxes(1, objects),
                "labels": np.zeros((1, objects), np.int64),
            }
            np.savez("given.npz", **given)
            done = self.call("hungarian", "--tensors=given.npz", status=3)
            self.assert_says(done, f"a sample has {objects} objects", why)

    def test_the_detector_loss_trains_only_the_box_of_a_hidden_object(self):
        given = {
            "output": np.float32([[[1, 2, 3], [4, 5, 6]]]),
            "output.boxes": self.draw_boxes(1, 2),
            "output.points": np.float32([[[8, 8, 8], [24, 8, 8]]]),
            "boxes": np.float32([[[2, 2, 12, 12], [20, 2, 30, 12]]]),
            # The second is padding.
            "labels": [[-100, -100]],
            "labels.lengths": [[1]],
        }
        np.savez("given.npz", **given)
        made = self.call(
            "detector", "--kind=loss", "--tensors=given.npz", loss={"plugin": "detector"}
        )
        np.testing.assert_equal(made["gradients/class_loss/output"].any(2), [[False, True]])
        np.testing.assert_equal(made["gradients/box_loss/output.boxes"].any(2), [[True, False]])
        np.testing.assert_equal(made["per_sample/object_logits"][0, 0], [1, 2, 3])

    def test_frame_and_video_map_are_the_references(self):
        """Three actors a video come and go. Each has a close prediction, and a stray one."""
        places = [(video, number) for video in range(8) for number in [2, 4, 6, 8, 10, 16, 18]]
        tracks, actions = self.draw_boxes(8, 3), self.random.integers(3, size=(8, 3))
        videos, numbers = np.array(places).T
        boxes = tracks[videos] + (numbers / 4)[:, None, None]
        labels = np.where(self.random.random((len(places), 3)) < 0.85, actions[videos], -1)
        logits = self.random.normal(0, 1, (len(places), 6, 4))
        logits[:, :3] += 3 * np.eye(4)[actions[videos]]
        logits[:, 3:, -1] += 3
        near = boxes + self.random.normal(0, 0.6, boxes.shape)
        predicted = np.concatenate([near, self.draw_boxes(len(places), 3)], 1).astype(np.float32)
        given = {
            "output": logits.astype(np.float32),
            # The model has seen the frames at twice their size.
            "output.boxes": 2 * predicted,
            "frame": np.tile(np.float32([2, 2, 0, 0]), (len(places), 1)),
            "truths": np.dstack([boxes, labels, 0 * labels, 0 * labels]).astype(np.float32),
            "video_id": videos,
            "frame_number": numbers,
        }
        order = self.random.permutation(len(places))
        np.savez("given.npz", **{name: it[order] for name, it in given.items()})
        made = self.call("video-map", "--tensors=given.npz", metrics=[{"plugin": "video-map"}])

        scores = torch.tensor(given["output"]).double().softmax(2)[..., :-1].numpy()
        detections = [
            (*places[nth], label, scores[nth, at, label], predicted[nth, at].tolist())
            for nth, at, label in np.argwhere(scores >= 0.05)
        ]
        truths = [
            (*places[nth], labels[nth, at], 1.0, given["truths"][nth, at, :4].tolist())
            for nth, at in np.argwhere(labels >= 0)
        ]
        wanted = mean_average_precisions(detections, truths, step=2)
        self.assertEqual(len(set(wanted.values())), 3)
        for name, value in wanted.items():
            self.assertTrue(0.1 < value < 0.95, wanted)
            self.assertAlmostEqual(made[f"figures/{name}"].item(), value, delta=1e-9)


class Example(GuideCase):
    def copy_examples(self, count):
        """Stage two's epochs do not shrink with the data by themselves."""
        super().copy_examples(count)
        path = Path("examples/video-actions/actions.toml")
        path.write_text(path.read_text().replace("samples = 1400", "samples = 56"))

    def make_data(self, name, count):
        self.copy_examples(count)
        subprocess.run(["./x", "data", name], check=True, capture_output=True, timeout=PATIENCE)

    def config(self, path, **changes):
        """One of the examples', without evaluation, written beside it."""
        config = tomllib.loads(Path(path).read_text())
        del config["data"]["eval"], config["metrics"]
        config.pop("checkpoint", None)
        config["optimizer"].pop("ema_decay", None)
        for table, keys in changes.items():
            config[table] = config.get(table, {}) | keys
        write(path, tomli_w.dumps(config))
        return ["--device=cpu", "--threads=1", f"--config={path}"]

    def test_the_guide_runs_as_written(self):
        said = self.follow("examples/video-actions/README.md", 20)
        self.assertIn("video_map_50", said)
        [first, second] = (self.weights(f"runs/{it}") for it in ["boxes", "actions"])
        moved = {name.split(".")[0] for name in first if not first[name].equal(second[name])}
        self.assertEqual(moved, {"backbone", "action_head"})
        self.assertEqual(events("runs/actions", "scored"), [])
        predicted = Path("actions.jsonl").read_text().splitlines()
        self.assertEqual(len(predicted), 4 * 6)

    def test_the_bits_are_the_same_at_any_ranks_and_through_faults_at_a_revision(self):
        self.make_data("video-actions", 49)
        # An epoch is two steps of seven micro-batches.
        frozen = {"name": "actions", "parameters": ["action_head.*"], "frozen_until": "1 epoch"}
        first = self.config(
            "examples/video-actions/boxes.toml", train={"epochs": 1}, optimizer={"groups": [frozen]}
        )
        for ranks in [1, 3]:
            self.ask(*first, f"--ranks={ranks}", f"--out=boxes-{ranks}")
        self.assert_same_bits("boxes-1", "boxes-3")

        frozen = {"name": "boxes", "parameters": ["box_head.*"], "frozen_after": "1 epoch"}
        second = self.config(
            "examples/video-actions/actions.toml",
            train={"epochs": 7},
            optimizer={"groups": [frozen]},
            sampler={"initial": 6, "add": 5, "budget": 14},
        )
        self.ask(*second, "--from=boxes-1", "--out=alone")
        rounds = [(it["epoch"], bool(it["doubt"])) for it in rows_of("alone")]
        self.assertEqual(rounds, [("2", False)] * 6 + [("4", True)] * 5 + [("6", True)] * 3)

        shim = ["cc", "-shared", "-fPIC", "-o", "shim.so", ROOT / "tests/shims/strike_ranks.c"]
        subprocess.run(shim, check=True)
        self.enterContext(mock.patch.dict(os.environ, LD_PRELOAD=f"{Path.cwd()}/shim.so"))
        second += ["--from=boxes-3", "--ranks=3"]
        # A rank's answer to the second revision: it is ready, joins, and answers the first, and
        # then sends two messages in each of four steps.
        answer = 12
        write("strikes", f"1 {answer} kill\n2 {answer + 6} kill\n")
        self.ask(*second, "--out=killed")
        self.assertRegex(self.story("killed"), r"^r\.{4}fr\.*f\.+r\.+$")
        self.assertEqual([it["rank"] for it in events("killed", "fault")], [1, 2])
        self.assert_same_bits("alone", "killed")

        # The stop comes within the epoch that the second round chooses from.
        write("strikes", f"{Path('strikes').read_text()}1 {answer - 3} freeze\n")
        run = self.start_command(program(), *second, "--out=stopped")
        wait_for("the freeze", Path("fired-2").exists)
        run.terminate()
        [frozen] = [it["pid"] for it in events("stopped", "rank_started") if it["rank"] == 1]
        os.kill(frozen, signal.SIGCONT)
        self.assert_exit(run, 128 + signal.SIGTERM)
        self.assertIn(self.story("stopped"), ["r...", "r....", "r....r"])
        self.ask(*second, "--out=stopped")
        self.assert_same_bits("alone", "stopped")
        self.assertEqual(rows_of("alone"), rows_of("stopped"))

    def story(self, run):
        """A character for each revision, step and fault."""
        letters = {"revised": "r", "step": ".", "fault": "f"}
        lines = Path(run, "events.jsonl").read_text().splitlines()
        return "".join(letters.get(json.loads(line)["event"], "") for line in lines)

    def assert_only_revealed_labels_count(self, config, relabel):
        """`relabel` changes the class of each object that its argument picks."""
        sampler = {"plugin": "active", "by": "object", "initial": 5, "add": 5, "samples": 28}
        words = self.config(
            config, train={"epochs": 3, "batch": 14}, sampler=sampler | {"every": 1}
        )
        hashes = []

        def train():
            self.ask(*words, "--overwrite", "--out=run")
            hashes.append(self.summary()["weights_sha256"])
            return [(int(it["index"]), int(it["object"])) for it in rows_of("run")]

        revealed = train()
        self.assertEqual(len(set(revealed)), 15)
        relabel(lambda *it: it not in revealed)
        self.assertEqual(train(), revealed)
        relabel(lambda *it: it == revealed[-1])
        train()
        self.assertEqual([hashes[0] == it for it in hashes[1:]], [True, False])

    def test_no_hidden_label_of_a_clip_reaches_training(self):
        self.make_data("video-actions", 16)
        folder = Path("examples/data/video-actions")

        def relabel(is_picked):
            for index, name in enumerate((folder / "trainlist.txt").read_text().split()):
                rows = np.loadtxt(folder / name, ndmin=2)
                picked = [is_picked(index, nth) for nth in range(len(rows))]
                rows[picked, 0] = rows[picked, 0] % 6 + 1
                np.savetxt(folder / name, rows)

        self.assert_only_revealed_labels_count("examples/video-actions/actions.toml", relabel)

    def test_no_hidden_label_of_an_image_reaches_training(self):
        self.make_data("detect", 16)
        path = Path("examples/data/detect/train.json")

        def relabel(is_picked):
            document = json.loads(path.read_text())
            for image, objects in groupby(document["annotations"], lambda it: it["image_id"]):
                for nth, it in enumerate(objects):
                    if is_picked(image - 1, nth):
                        it["category_id"] = {1: 3, 3: 7, 7: 1}[it["category_id"]]
            path.write_text(json.dumps(document))

        self.assert_only_revealed_labels_count("examples/detect.toml", relabel)
