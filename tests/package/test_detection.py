"""Faster R-CNN, held to torchvision's at its real size."""

import json
import sys
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torchvision.transforms.functional import to_tensor

from configs import ConfigCase
from support import events

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "bench"))
from detection_twin import fine_tuned, seeded_weights  # noqa: E402

TERMS = ["loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg"]
# By height and width, each object's category and box. The wide one is pooled from a second level.
SCENES = {
    (128, 150): [(1, [10, 20, 60, 70]), (90, [50, 40, 90, 80]), (18, [100, 5, 20, 30])],
    (131, 128): [],
    (128, 260): [(3, [4, 2, 250, 120]), *((3, [6 * it, 2 * it, 4 + it, 40]) for it in range(40))],
}
# With these, nothing is left to chance.
EVERYTHING = {
    "rpn_batch_size_per_image": 10**6,
    "box_batch_size_per_image": 10**6,
    "rpn_post_nms_top_n_train": 100,
}
weights = cache(seeded_weights)


class Detection(ConfigCase):
    def setUp(self):
        super().setUp()
        self.images, self.targets, listed, annotations = [], [], [], []
        for number, ((height, width), objects) in enumerate(SCENES.items()):
            coarse = Image.fromarray(torch.randint(256, (9, 11, 3), dtype=torch.uint8).numpy())
            (image := coarse.resize((width, height))).save(f"{number}.png")
            boxes = torch.tensor([box for _, box in objects]).float().reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            labels = torch.tensor([category for category, _ in objects], dtype=torch.int64)
            self.images.append(to_tensor(image))
            self.targets.append({"boxes": boxes, "labels": labels})
            listed.append({"id": number, "file_name": f"{number}.png"})
            annotations += [{"image_id": number, "category_id": c, "bbox": b} for c, b in objects]
        # torchvision's recipe leaves out a crowd, and a box without area.
        annotations += [
            {"image_id": 1, "category_id": 1, "bbox": [9, 9, 64, 64], "iscrowd": 1},
            {"image_id": 0, "category_id": 1, "bbox": [9, 9, 0, 64]},
        ]
        categories = [{"id": it, "name": f"kind {it}"} for it in (1, 3, 18, 90)]
        document = {"images": listed, "annotations": annotations, "categories": categories}
        Path("scenes.json").write_text(json.dumps(document))
        torch.save(weights(), "weights.pth")

    def config(self, steps, **keys):
        """The guide's, on images that need no resizing."""
        config = tomllib.loads((ROOT / "examples/faster-rcnn-coco.toml").read_text())
        for data in config["data"].values():
            data |= {"path": ".", "annotations": "scenes.json", "images": "."}
            data["transforms"] = data["transforms"][-1:]
        config["model"] |= {"weights": "weights.pth", **keys}
        config |= {"sampler": {"plugin": "sequential"}, "scheduler": {"plugin": "constant"}}
        return config | {"train": {"max_steps": steps, "batch": 3, "micro_batch": 3}}

    def twin(self, **keys):
        return fine_tuned("weights.pth", min_size=128, **keys)

    def test_detections_are_torchvisions(self):
        # The published file has the names of an early torchvision.
        former = {
            name.replace("conv.0.0.", "conv.")
            .replace(".0.weight", ".weight")
            .replace(".0.bias", ".bias")
            if name.startswith(("rpn.", "backbone.fpn."))
            else name: tensor
            for name, tensor in weights().items()
        }
        self.assertIn("backbone.fpn.inner_blocks.0.weight", former)
        torch.save(former, "former.pth")
        keys = {"box_detections_per_img": 150, "box_score_thresh": 0.01}
        self.train(self.config(0, weights="former.pth", **keys))
        with torch.no_grad():
            expected = self.twin(**keys).eval()(self.images)
        for record, theirs in zip(self.predict(), expected, strict=True):
            ours = record["detections"]
            self.assertGreater(len(set(theirs["labels"].tolist())), 3)
            scores = torch.tensor([it["score"] for it in ours])
            torch.testing.assert_close(scores, theirs["scores"], atol=1e-4, rtol=0)
            # Two scores may be a rounding apart, so each detection looks for its own.
            rows = torch.tensor([[*it["bbox"], it["index"] + 1] for it in ours])
            rows[:, 2:4] += rows[:, :2]
            wanted = torch.cat([theirs["boxes"], theirs["labels"][:, None]], 1)
            self.assertLess(torch.cdist(wanted, rows, p=torch.inf).amin(1).max(), 0.02)

    def test_steps_and_the_evaluation_loss_are_torchvisions(self):
        config, twin = self.config(2, **EVERYTHING), self.twin(**EVERYTHING)
        self.train(config)
        del config["optimizer"]["kind"]
        trained = [it for it in twin.parameters() if it.requires_grad]
        optimizer = torch.optim.SGD(trained, **config["optimizer"])
        self.assertEqual(len(self.losses()), 2)
        for ours in self.losses():
            loss = sum(twin(self.images, self.targets).values())
            self.assertAlmostEqual(ours, loss.item(), delta=1e-3 * ours)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        ours, start = self.weights(), weights()
        self.assertEqual(ours.keys(), twin.state_dict().keys())
        for name, tensor in twin.state_dict().items():
            error, change = (ours[name] - tensor).norm(), (tensor - start[name]).norm()
            self.assertLessEqual(error, 0.03 * change, name)

        twin.load_state_dict(ours)
        evaluated = self.summary()["eval"]
        for name, loss in twin(self.images, self.targets).items():
            self.assertAlmostEqual(evaluated[name], loss.item(), delta=1e-4 * loss.item())
        self.assertIn("map", evaluated)
        self.assertFalse(events("run", "fault"))

    def test_the_same_samples_give_torchvisions_losses(self):
        keys = {"box_batch_size_per_image": 32, "rpn_positive_fraction": 1 / 64}
        self.train(self.config(0, **keys))
        call = ["plugin", "call", "faster-rcnn", "--config=trainer.toml", "--samples=0,1,2"]
        self.ask(*call, "--kind=loss", "--out=loss.npz")
        made = {name: torch.from_numpy(it) for name, it in np.load("loss.npz").items()}
        twin, counts, candidates = self.twin(**keys), [], []

        def replaying(sampler, stage, places):
            """Takes our samples, if torchvision would label them alike and draw as many."""

            def sample(matches):
                masks, labels = ([], []), made[f"batch/{stage}.labels"]
                each = zip(labels, places(), matches, *sampler(matches), strict=True)
                for own, at, matched, *drawn in each:
                    self.assertTrue(torch.equal(matched[at].long(), own))
                    for mask, theirs, ours in zip(masks, drawn, [own > 0, own == 0], strict=True):
                        mask.append(torch.zeros_like(theirs).index_fill(0, at[ours], 1))
                        self.assertEqual(mask[-1].sum(), theirs.sum())
                    counts.append((int((own > 0).sum()), int((matched > 0).sum())))
                return masks

            return sample

        def add_objects(*given, add=twin.roi_heads.add_gt_proposals):
            candidates.extend(add(*given))
            return candidates

        def among_candidates():
            # Two levels may propose one box.
            for ours, theirs in zip(made["batch/roi.proposals"], candidates, strict=True):
                yield torch.from_numpy(linear_sum_assignment(torch.cdist(ours, theirs, p=1))[1])

        rpn, heads = twin.rpn, twin.roi_heads
        rpn.fg_bg_sampler = replaying(rpn.fg_bg_sampler, "rpn", lambda: made["batch/rpn.anchors"])
        heads.fg_bg_sampler = replaying(heads.fg_bg_sampler, "roi", among_candidates)
        heads.add_gt_proposals = add_objects
        with torch.no_grad():
            expected = twin(self.images, self.targets)
        for name in TERMS:
            torch.testing.assert_close(
                made[f"totals/{name}"] / 3, expected[name], rtol=1e-4, atol=0
            )
        self.assertTrue(any(taken < there for taken, there in counts), counts)

    def test_what_cannot_work_is_refused(self):
        config, sampler = (
            self.config(0),
            {"plugin": "active", "by": "object", "initial": 1, "add": 1},
        )
        refused = self.train(config | {"sampler": sampler}, status=2)
        self.assert_says(refused, "`active` observes `object_logits`", "the loss `faster-rcnn`")
        config["data"]["train"]["last_category_id"] = 80
        self.assert_says(self.train(config, status=2), "last_category_id", "the id 90")
