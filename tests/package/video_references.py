"""The set loss and the mAPs of action detection, in SciPy, PyTorch and torchvision."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import cross_entropy
from torchvision.ops import box_convert, box_iou, generalized_box_iou


def set_loss(logits, boxes, truths, labels, size, background_weight):
    """For one image: each object's prediction, and the terms. A label of -100 is any class."""
    scale = torch.tensor(size * 2)
    distances = torch.cdist(
        *(box_convert(it / scale, "xyxy", "cxcywh") for it in (truths, boxes)), p=1
    )
    overlaps, chances = generalized_box_iou(truths, boxes), logits.softmax(1)
    of_class = torch.where(labels[:, None] < 0, 1 - chances[:, -1], chances.T[labels.clamp(min=0)])
    rows, columns = linear_sum_assignment((5 * distances - 2 * overlaps - of_class).detach())
    is_background = torch.ones(len(boxes), dtype=torch.bool).index_fill(
        0, torch.tensor(columns), False
    )
    background = chances[is_background, -1].log().sum()
    return columns, {
        "object_loss": -chances[columns, :-1].sum(1).log().sum() - background_weight * background,
        "class_loss": cross_entropy(logits[columns, :-1], labels, reduction="sum"),
        "l1_loss": distances[rows, columns].sum(),
        "giou_loss": (1 - overlaps[rows, columns]).sum(),
    }


def iou(one, other):
    return box_iou(*(torch.tensor([it], dtype=torch.float64) for it in (one, other))).item()


def link(frames, step):
    """From each frame's (score, box) pairs to tubes, each a pair for each of its frames."""
    tubes = []
    for number, found in sorted(frames.items()):
        alive, found = [it for it in tubes if number - step in it], list(found)

        def affinity(tube, scored, number=number):
            overlap = iou(tube[number - step][1], scored[1])
            return overlap * score_of(tube) * scored[0] if overlap >= 0.2 else 0

        while pairs := [(tube, it) for tube in alive for it in found if affinity(tube, it)]:
            tube, scored = max(pairs, key=lambda pair: affinity(*pair))
            alive.remove(tube)
            found.remove(scored)
            tube[number] = scored
        tubes += [{number: it} for it in found]
    return tubes


def score_of(tube):
    return np.mean([score for score, _ in tube.values()])


def tube_iou(one, other):
    shared = one.keys() & other.keys()
    in_space = np.mean([iou(one[it][1], other[it][1]) for it in shared] or [0])
    return in_space * len(shared) / len(one.keys() | other.keys())


def average_precision(detections, truths, least):
    """Both are (place, tube) pairs, and only those of one place can match."""
    claimed, hits = set(), []
    for place, tube in sorted(detections, key=lambda it: -score_of(it[1])):
        overlaps = [tube_iou(tube, it) if where == place else 0 for where, it in truths]
        best = int(np.argmax(overlaps))
        hits.append(overlaps[best] >= least and best not in claimed)
        claimed |= {best} if hits[-1] else set()
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    recall = np.cumsum(hits) / len(truths)
    return np.sum(np.diff(recall, prepend=0) * np.maximum.accumulate(precision[::-1])[::-1])


def mean_average_precisions(detections, truths, step):
    """Both are rows of video, frame, class, score and box."""

    def frames_of(rows, label):
        return [((it[0], it[1]), {it[1]: it[3:]}) for it in rows if it[2] == label]

    def tubes_of(rows, label):
        videos = {}
        for video, number, _, *scored in (it for it in rows if it[2] == label):
            videos.setdefault(video, {}).setdefault(number, []).append(scored)
        return [(video, tube) for video, frames in videos.items() for tube in link(frames, step)]

    def mean(of, least):
        labels = {it[2] for it in truths}
        return np.mean(
            [average_precision(of(detections, it), of(truths, it), least) for it in labels]
        )

    return {
        "frame_map": mean(frames_of, 0.5),
        "video_map_20": mean(tubes_of, 0.2),
        "video_map_50": mean(tubes_of, 0.5),
    }
