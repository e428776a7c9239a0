"""The checks and repairs that all rewrites share, each on the simplest site that shows it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

NORM, ATTENTION = {"norm": 1}, {"attention": 1}


def inverse_rms(x, eps=0.1):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def attend(x):
    return (x @ x.mT / 4).softmax(-1) @ x


@pytest.fixture
def x(randn):
    return randn(2, 4, 9, 16)


def input_changed(x):
    factor = inverse_rms(x)
    x[0].add_(1)
    return x * factor


def changed_by_flag(x):
    factor = inverse_rms(x)
    F.leaky_relu(x, 0.1, True)
    return x * factor


def changed_through_out(x):
    factor = inverse_rms(x)
    torch.sin(x, out=x)
    return x * factor


@torch.library.custom_op("opweld_tests::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def changed_by_custom_op(x):
    factor = inverse_rms(x)
    double(x)
    return x * factor


def changed_as_running_statistics(x):
    factor = inverse_rms(x)
    normed = F.batch_norm(x[0, 0], x[1, 0, 0], x[1, 0, 1], training=True)
    return x * factor, normed


def changed_by_a_lookup(x):
    factor = inverse_rms(x)
    rows = F.embedding(torch.arange(3, device=x.device), x[0, 0], max_norm=1.0)
    return x * factor, rows


def step_changed(x):
    scores = x @ x.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ x


def step_changed_through_alias(x):
    scores = x @ x.mT
    scores.contiguous().mul_(2)
    return scores.softmax(-1) @ x


def normalizes_its_argument(x):
    return x.mul_(inverse_rms(x)) + 1


def update_seen_through_view(x):
    y = x + 1
    row = y[0]
    y *= inverse_rms(y)
    return row


def reshaped_in_place(x):
    y = x * inverse_rms(x)
    return y.transpose_(0, 1)


def step_returned(x):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 0.1), variance


UNSAFE = {
    "input changed": (input_changed, "modified midway"),
    "changed by flag": (changed_by_flag, "modified midway"),
    "changed through out": (changed_through_out, "modified midway"),
    "changed by custom op": (changed_by_custom_op, "modified midway"),
    "changed as running statistics": (changed_as_running_statistics, "modified midway"),
    "changed by a lookup": (changed_by_a_lookup, "modified midway"),
    "step changed": (step_changed, "used elsewhere"),
    "step changed through alias": (step_changed_through_alias, "used elsewhere"),
    "normalizes its argument": (normalizes_its_argument, "updates a tensor"),
    "update seen through view": (update_seen_through_view, "updates a tensor"),
    "reshaped in place": (reshaped_in_place, "changed in place"),
    "step returned": (step_returned, "used elsewhere"),
    "rounded midway": (lambda x: x * inverse_rms(x).half(), "rounds to torch.float16"),
    "float64": (lambda x: F.rms_norm(x.double(), (16,)), "float64"),
}


@pytest.mark.parametrize(("program", "reason"), **cases(UNSAFE))
def test_unsafe_sites_are_declined(program, reason, x):
    check(program, x.detach(), fused={}, declined=reason, functionalize=False)


def test_a_switch_of_grad_mode_is_declined(x):
    def program(x):
        with torch.no_grad():
            factor = inverse_rms(x)
        return x * factor

    check(program, x, fused={}, declined="mode changes")


def test_a_view_that_cuts_off_a_gradient_is_not_looked_through(x):
    def program(x):
        with torch.no_grad():
            keys = x.clone().mT
        return (x @ keys).softmax(-1) @ x

    check(program, x, fused={}, declined="mode changes")


def test_a_switch_of_autocast_is_declined(x, device):
    def program(x):
        weights = (x @ x.mT).softmax(-1)
        with torch.autocast(device, torch.bfloat16):
            return weights @ x

    check(program, x, fused={}, declined="multiplied in")


def test_a_switch_before_the_site_does_no_harm(x):
    def program(x):
        x = F.dropout(x, training=False)
        with torch.no_grad():
            scale = x.mean()
        return F.rms_norm(x, (16,)) * scale

    check(program, x, fused=NORM)


def test_tensor_subclasses_are_declined(x):
    recorder = Recorder()
    pair = TwoTensor(x.detach(), x.detach() * 2)
    actual = torch.compile(lambda x: x * inverse_rms(x), backend=recorder, fullgraph=True)(pair)
    torch.testing.assert_close(actual.b, pair.b * inverse_rms(pair.b))
    assert not recorder.fused
    assert "subclass" in recorder.reasons[0]


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.func.grad(lambda x: f(x).sin().sum())])
def test_function_transforms_are_declined(transform, x):
    check(transform(lambda x: x * inverse_rms(x)), x.detach(), fused={}, declined="torch.func")


def test_writes_with_no_users_survive(x, randn, device):
    def program(x, cache, position):
        cache.index_copy_(2, position, x[:, :, :2])
        position.add_(1)
        return F.scaled_dot_product_attention(x, cache, cache)

    position = torch.tensor([3, 4], device=device)
    check(program, x.detach(), randn(2, 4, 13, 16, grad=False), position, fused=ATTENTION)


def written_afterwards(x):
    out = attend(x)
    out.view(-1)[::2] += 1
    return out.sum(0)


def copy_written_afterwards(x):
    out = attend(x)
    copy = out.transpose(1, 2).reshape(2, 9, 64)
    copy.zero_()
    return out + copy.sum()


def unrelated_view_written(x):
    out, total = attend(x), x * 2
    total.view_as(out).type_as(out).add_(out)
    return total


def operand_written_afterwards(x):
    x = x * 2
    y = x.clone()
    x += attend(y)
    return x


OBSERVED = {
    "returned": attend,
    "view": lambda x: attend(x).view(8, 9, 16).sum(0),
    "view after pointwise": lambda x: (attend(x).sin() * 2).view(-1).cumsum(0),
    "returned after pointwise": lambda x: attend(x).sin(),
    "returned in part": lambda x: attend(x).chunk(2)[1],
    "as_strided": lambda x: attend(x).as_strided((5, 7), (31, 3)) * 2,
    "written afterwards": written_afterwards,
    "copy written afterwards": copy_written_afterwards,
    "unrelated view written": unrelated_view_written,
    "operand written afterwards": operand_written_afterwards,
}


@pytest.mark.parametrize("program", **cases(OBSERVED))
def test_eager_layout_and_aliasing_wherever_they_show(program, x):
    check(program, x, fused=ATTENTION)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_regions(reentrant, x):
    def program(x):
        return checkpoint(attend, x * inverse_rms(x), use_reentrant=reentrant).view(-1)

    recorder = Recorder()
    gradients = []
    for run in (program, torch.compile(program, backend=recorder, fullgraph=True)):
        run(x).sin().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert recorder.fused == NORM | ATTENTION, recorder.reasons


def test_branches_of_cond_are_declined(x):
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: F.rms_norm(x, (16,)), torch.sin, (x,))

    check(program, x.detach(), fused={}, declined="inside cond")


class Block(torch.nn.Module):
    eps, scale = 0.1, 0.3

    def forward(self, x):
        x = x * inverse_rms(x, self.eps)
        return (x @ x.mT * self.scale / x.shape[-1] ** 0.5).softmax(-1) @ x


def test_dynamic_shapes_compile_once_and_notice_a_new_constant(randn):
    block, recorder = Block(), Recorder()
    compiled = torch.compile(block, backend=recorder, dynamic=True, fullgraph=True)
    for batch, length in [(2, 9), (3, 130), (5, 300)]:
        assert_same_behaviour(compiled, block, [randn(batch, 4, length, 16)])
    assert len(recorder.graphs) == 1
    assert recorder.fused == NORM | ATTENTION, recorder.reasons
    block.eps, block.scale = 2.0, 0.7
    assert_same_behaviour(compiled, block, [randn(2, 4, 9, 16)])


VARYING = {
    "argument": lambda x, temperature: (x @ x.mT * temperature).softmax(-1) @ x,
    "length": lambda x, temperature: (x @ x.mT / x.shape[2]).softmax(-1) @ x,
}


@pytest.mark.parametrize("program", **cases(VARYING))
def test_a_constant_that_varies_is_not_frozen(program, randn):
    recorder = Recorder(functionalize=False)
    compiled = torch.compile(program, backend=recorder, dynamic=True, fullgraph=True)
    for length, temperature in [(9, 0.3), (11, 0.4)]:
        assert_same_behaviour(compiled, program, [randn(2, 4, length, 16), temperature])
    assert recorder.reasons == ["one of its constants changes from call to call"]


def test_a_row_count_that_depends_on_data(x):
    def program(x):
        rows = x[x[..., 0] > 0]
        return rows * inverse_rms(rows)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(program, x.detach(), fused=NORM)
