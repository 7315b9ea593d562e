"""Matches two models' detections, which come in any order and number."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Named = dict[str, Tensor]

_MIN_IOU = 0.5
# A detection counts if its score is this fraction of the best one's. Detectors list many that nobody uses.
_CONFIDENT = 0.3
# A row that holds a whole detection has a box, a score, and perhaps a label and one more number.
_ROW_WIDTHS = range(4, 8)
# With fewer rows than this, other numbers may look like boxes by chance.
_FEW_ROWS = 8
# A box's match is among the few that overlap it most, or in its own place.
_CANDIDATES = 8
_MAX_PAIRS = 2**24


def with_detections_matched(wanted: Named, given: Named) -> tuple[Named, Named]:
    """Both results with only the detections that match, in one order, and with flags for the rest."""
    wanted, given = dict(wanted), dict(given)
    for parent, names in siblings(wanted).items():
        for group in list(_detections(names, wanted, given)):
            order, other, flags = _match(_Detections.of(group, wanted), _Detections.of(group, given))
            # Boxes that kept their places, such as a detector's before any sorting, need no matching.
            if torch.equal(order, other) and wanted[group.boxes].shape == given[group.boxes].shape:
                flags |= wanted[group.boxes].size(-2) < _FEW_ROWS
            else:
                for name in group.names:
                    wanted[name] = wanted[name].flatten(0, group.axes - 1)[order]
                    given[name] = given[name].flatten(0, group.axes - 1)[other]
            add_flags(f"{parent} (its detections)", flags, wanted, given)
    return wanted, given


def add_flags(name: str, flags: Tensor, wanted: Named, given: Named) -> None:
    wanted[name], given[name] = torch.ones_like(flags), flags


def siblings(outputs: Named) -> dict[str, list[str]]:
    """The names in each tuple, list or dict."""
    found = defaultdict(list)
    for name in outputs:
        found[re.sub(r"(\[[^\[]*\]|\.\w+)$", "", name)].append(name)
    return found


class _DetectionOutputs(NamedTuple):
    """Outputs with a row for each detection, over their first ``axes``, which may include a batch."""

    boxes: str
    names: list[str]
    axes: int


def _detections(names: list[str], wanted: Named, given: Named) -> Iterator[_DetectionOutputs]:
    names = [name for name in names if name in given and wanted[name].dim() == given[name].dim()]
    boxes = [
        name for name in names if _are_boxes(wanted[name]) and wanted[name].shape[-1] == given[name].shape[-1]
    ]
    for name in boxes:
        axes = wanted[name].dim() - 1
        if wanted[name][..., 0].numel() * given[name][..., 0].numel() > _MAX_PAIRS:
            continue
        companions = [
            other
            for other in names
            if other not in boxes
            and all(each[other].shape[:axes] == each[name].shape[:axes] for each in (wanted, given))
        ]
        names = [other for other in names if other not in companions]
        # Sorted probabilities look like boxes too, but their count is fixed and they stay under 1.
        is_plausible = wanted[name].shape != given[name].shape or bool((wanted[name] > 1).any())
        if companions or (is_plausible and (wanted[name].size(-1) > 4 or wanted[name].size(-2) >= _FEW_ROWS)):
            yield _DetectionOutputs(name, [name, *companions], axes)


def _are_boxes(x: Tensor) -> bool:
    """Whether rows start with two corners, and then with a score if anything follows."""
    if not (x.is_floating_point() and x.dim() in (2, 3) and x.shape[-1] in _ROW_WIDTHS):
        return False
    return bool((x[..., 2:4] >= x[..., :2]).all()) and _are_scores(x[..., 4:5])


def _are_scores(x: Tensor) -> bool:
    return x.is_floating_point() and bool(((x >= 0) & (x <= 1)).all())


class _Detections(NamedTuple):
    """One result's detections. Those that match have equal ``keys``: their image and their labels."""

    boxes: Tensor
    scores: Tensor
    keys: Tensor

    @classmethod
    def of(cls, group: _DetectionOutputs, outputs: Named) -> "_Detections":
        rows, *rest = (outputs[name].flatten(0, group.axes - 1) for name in group.names)
        columns = [*rows.unbind(1)[4:], *(x for x in rest if x.dim() == 1)]
        scores = next((x for x in columns if x.is_floating_point()), torch.ones(len(rows)))
        labels = [x.long() for x in rest if x.dim() == 1 and not x.is_floating_point()]
        image = torch.arange(len(rows)) // max(1, outputs[group.boxes].size(-2))
        keys = torch.stack([image, *labels, *(x.long() for x in rows.unbind(1)[5:6])], 1)
        scores = scores.float() if _are_scores(scores) else torch.ones(len(rows))
        return cls(rows[:, :4].float(), scores, keys)


def _match(first: _Detections, second: _Detections) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of each that match, the best overlaps taken first, and a flag for each confident detection."""
    overlaps = _iou(first.boxes, second.boxes) * (first.keys[:, None] == second.keys).all(2)
    best = overlaps.topk(min(_CANDIDATES, overlaps.size(1)), 1)[1]
    is_best = torch.eye(*overlaps.shape, dtype=torch.bool).scatter_(1, best, True)
    candidates = (is_best & (overlaps >= _MIN_IOU)).nonzero()
    # Of boxes that overlap alike, the one with the nearest score is the match.
    distances = (first.scores[:, None] - second.scores).abs() - overlaps
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for row, other in candidates[distances[candidates.unbind(1)].argsort(stable=True)].tolist():
        if row not in pairs and other not in taken:
            pairs[row] = other
            taken.add(other)
    min_score = _CONFIDENT * max([*first.scores.tolist(), *second.scores.tolist()], default=0)
    flags = [row in pairs for row, score in enumerate(first.scores.tolist()) if score >= min_score]
    flags += [
        False for row, score in enumerate(second.scores.tolist()) if score >= min_score and row not in taken
    ]
    order = sorted(pairs)
    indices = torch.tensor([order, [pairs[row] for row in order]], dtype=torch.long)
    return indices[0], indices[1], torch.tensor(flags, dtype=torch.bool)


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, of each box with each. Boxes with no area overlap if they are equal."""
    low, high = first[:, None, :2].maximum(second[:, :2]), first[:, None, 2:].minimum(second[:, 2:])
    shared = (high - low).clamp(min=0).prod(2)
    areas = [(x[:, 2:] - x[:, :2]).prod(1) for x in (first, second)]
    union = areas[0][:, None] + areas[1] - shared
    return torch.where(union > 0, shared / union, (first[:, None] - second).abs().amax(2) < 1)
