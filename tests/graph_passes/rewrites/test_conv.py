import pytest
import torch
import torch.nn.functional as F

from tests.graph_passes.harness import Recorder, assert_same_behaviour, cases, check

CHANNELS, TAPS = 8, 4


def convolve(x, weight, bias=None, **settings):
    return F.conv1d(x, weight[:, None], bias, **{"padding": TAPS - 1, "groups": CHANNELS} | settings)


def causal(x, weight, bias=None):
    return F.silu(convolve(x, weight, bias)[:, :, : x.shape[2]])


def after(history, x, weight):
    return causal(torch.cat([history, x], -1), weight)[:, :, -x.shape[2] :].contiguous()


def cached(history, x, weight, kept=slice(-TAPS, None)):
    joined = torch.cat([history, x], -1)
    history.copy_(joined[..., kept])
    return F.silu(convolve(joined, weight, padding=0)[:, :, -x.shape[2] :])


@pytest.fixture
def operands(randn):
    def make(tokens=5, grad=False):
        shapes = (2, CHANNELS, TAPS), (2, tokens, CHANNELS), (CHANNELS, TAPS)
        history, x, weight = (randn(*shape, grad=grad) for shape in shapes)
        return history, x.mT, weight

    return make


def test_with_a_bias_and_gradients(operands, randn):
    recorder = check(causal, *operands(grad=True)[1:], randn(CHANNELS), fused={"conv": 1})
    assert recorder.argument("causal_conv1d", "activation") == "silu"


def test_a_slice_that_is_returned_keeps_its_strides(operands):
    check(lambda x, weight: causal(x, weight)[..., 2:], *operands()[1:], fused={"conv": 1}, functionalize=False)


def test_another_activation_stays_outside(operands):
    recorder = check(lambda x, weight: convolve(x, weight)[..., :5].relu(), *operands()[1:], fused={"conv": 1})
    assert recorder.argument("causal_conv1d", "activation") is None


def test_a_history_is_read_in_place(operands):
    recorder = check(after, *operands(grad=True), fused={"conv": 1})
    assert recorder.argument("causal_conv1d", "history").shape[2] == TAPS


@pytest.mark.parametrize("tokens", [1, 6])
def test_a_step_updates_its_history(tokens, operands):
    recorder = check(cached, *operands(tokens), fused={"conv": 1})
    assert recorder.calls("causal_conv1d_update")
    assert not recorder.calls("copy_")


def test_one_graph_updates_a_history_at_any_length(operands):
    recorder = Recorder()
    compiled = torch.compile(cached, backend=recorder, dynamic=True, fullgraph=True)
    for tokens in (21, 2, 3, 4, 40):
        assert_same_behaviour(compiled, cached, operands(tokens))
    assert len(recorder.graphs) == 1
    assert recorder.argument("causal_conv1d", "history") is not None


def reads_the_new_history_midway(history, x, weight):
    joined = torch.cat([history, x], -1)
    history.copy_(joined[..., -TAPS:])
    return history * 2, causal(joined, weight)[:, :, -x.shape[2] :].contiguous()


OTHER_WRITES = {
    "the first columns": lambda *operands: cached(*operands, kept=slice(TAPS)),
    "earlier columns": lambda *operands: cached(*operands, kept=slice(-TAPS - 1, -1)),
    "one column": lambda *operands: cached(*operands, kept=slice(-1, None)),
    "read midway": reads_the_new_history_midway,
}


@pytest.mark.parametrize("program", **cases(OTHER_WRITES))
def test_other_writes_to_the_history_stay(program, operands):
    recorder = check(program, *operands(), fused={"conv": 1})
    assert recorder.argument("causal_conv1d", "history") is None


NEAR_MISSES = {
    "looks ahead": lambda x, weight: convolve(x, weight)[..., 1:6],
    "takes the last columns": lambda x, weight: convolve(x, weight)[..., -5:],
    "is not cut": convolve,
    "is not padded": lambda x, weight: convolve(x, weight, padding=0),
    "is dilated": lambda x, weight: convolve(x, weight, dilation=2)[..., :5],
    "mixes channels": lambda x, weight: F.conv1d(x, weight[:, None].repeat(1, 2, 1), padding=3, groups=4)[..., :5],
}


@pytest.mark.parametrize("program", **cases(NEAR_MISSES))
def test_near_misses(program, operands):
    check(lambda *operands: program(*operands).relu(), *operands()[1:], fused={}, functionalize=False)
