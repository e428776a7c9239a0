"""Non-maximum suppression against the greedy rule, and at torchvision's edges."""

import pytest
import torch
import torch.nn.functional as F
from torch import nan

import opweld
from opweld.testing.accuracy import poisoned_allocations
from tests.custom_ops.comparing import assert_equal


def greedy(boxes, scores, threshold):
    def area(left, top, right, bottom):
        return (right - left) * (bottom - top)

    def overlaps(a, b):
        left, top, right, bottom = *map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])
        shared = max(right - left, 0) * max(bottom - top, 0)
        return shared > threshold * (area(*a) + area(*b) - shared)

    boxes, kept = boxes.tolist(), []
    for index, _ in sorted(enumerate(scores.tolist()), key=lambda entry: -entry[1]):
        if not any(overlaps(boxes[index], boxes[other]) for other in kept):
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64, device=scores.device)


def scattered_boxes(count, device):
    corners = torch.randint(30, (count, 2))
    boxes = torch.cat((corners, corners + torch.randint(12, (count, 2))), 1)
    return boxes.float().to(device), torch.randint(50, (count,)).float().to(device)


@pytest.mark.parametrize("count", [0, 1, pytest.param(330, marks=pytest.mark.slow)])
def test_nms_is_the_greedy_rule(count, device):
    boxes, scores = scattered_boxes(count, device)
    expected = greedy(boxes, scores, 0.25)
    with poisoned_allocations():
        assert_equal(opweld.nms(boxes, scores, 0.25), expected)
        for room in (70, 1500):
            indices, found = opweld.nms_padded(boxes, scores, 0.25, room)
            assert found == min(len(expected), room)
            assert_equal(indices, F.pad(expected, (0, room), value=-1)[:room])


def test_nms_keeps_every_other_box_of_a_chain(device):
    lefts = torch.arange(130.0, device=device)[:, None]
    boxes = torch.cat((lefts, lefts * 0, lefts + 4, lefts * 0 + 1), 1)
    assert opweld.nms(boxes, -lefts[:, 0], 0.5).tolist() == list(range(0, 130, 2))


def test_nms_at_torchvisions_edges(device):
    """The overlap of the first two is 3/10. A NaN score is the best, and a box with a NaN overlaps nothing."""
    boxes = torch.tensor([[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, nan, 1], [5, 5, 5, 5], [5, 5, 5, 5]], device=device)
    kept = opweld.nms(boxes, torch.tensor([2, 1, nan, 0, 0], device=device), 0.3).tolist()
    assert kept == ([2, 0, 3, 4] if device == "cpu" else [2, 0, 1, 3, 4])
