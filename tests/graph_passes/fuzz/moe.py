"""Routers and experts."""

import torch

from tests.graph_passes.fuzz.blocks import gating_steps
from tests.graph_passes.fuzz.writer import Integers


def _scoring_step(write):
    write.step(
        "s",
        "x.softmax(-1)",
        "F.softmax(x, dim=1, dtype=torch.float32)",
        "x.float().sigmoid()",
        "F.softplus(x).sqrt()",
        misses=("x.softmax(0)", "x.log_softmax(-1)", "F.softplus(x, 2).sqrt()", "F.softplus(x, 1, 0.1).sqrt()", "x"),
    )


def _weighting_steps(write):
    """From the chosen scores in `v`."""
    write.step(
        "n",
        "v / v.sum(-1, keepdim=True)",
        "v / (v.sum(dim=1, keepdim=True) + 0.25)",
        "torch.div(v, 0.5 + torch.sum(v, -1, True))",
        misses=(
            "v / v.sum(0, keepdim=True)",
            "v / v.sum(-1)",
            "v / s.sum(-1, True)",
            "v / v.mean(-1, True)",
            "v.sum(-1, True) / v",
            "v / (v.sum(-1, True) - 5)",
            "v / (v.sum(-1, True, dtype=torch.int64) + 1)",
            "v / v.sum(-1, True).detach()",
            "v / v.sum(-1, True).clamp(min=0.9)",
            "v",
        ),
    )
    write.step("n", "n", "n * 2.5", "n / 3", "(1.5 * n).to(x.dtype)", misses=("2 / n", "n * -1", "n * 0", "n * b[0]"))
    write.step("out", "n, i", "n", "(n, i.int())")


def router(write):
    write.size(T=(4, 1, 3), E=(4, 6, 16), K=(4, 2, 3))
    write.given(x="T E", b="E")
    _scoring_step(write)
    others = ("s.topk(K, 0)", "s.topk(K, largest=False)", "(s + b).topk(K)", "(-s).topk(K)")
    if write.pick(True, False):
        write.step("v, i", "s.topk(K)", "torch.topk(s, k=K, dim=1)", "s.topk(K, -1, True, True)", misses=others)
    else:
        write.step("c", "s", "s + b", "b[None] + s", misses=("s - b", "s + b[:, None]", "s * b", "x + b", "s + x"))
        misses = ("c.topk(K, 0)[1]", "c.topk(K, largest=False)[1]", "c.argsort(-1)[:, :K]", "c.topk(K)[1][:1]")
        write.step("i", "c.topk(K)[1]", "torch.topk(c, K, dim=-1).indices", misses=misses)
        misses = ("c.gather(1, i)", "s.gather(0, i)", "x.gather(1, i)", "s.gather(1, i[:, :2])", "s.gather(1, i * 0)")
        write.step("v", "s.gather(1, i)", "torch.gather(s, dim=-1, index=i)", misses=misses)
    _weighting_steps(write)
    return ("moe_route",)


def softmax_of_the_best(write):
    write.size(T=(4, 1, 3), E=(4, 6, 16), K=(4, 2, 3))
    write.given(x="T E", b="E")
    write.step("s", "x", "x.float()", "x + b")
    write.step("v, i", "s.topk(K)", "torch.topk(s, k=K, dim=1)", misses=("s.topk(K, 0)", "s.topk(K, largest=False)"))
    write.step("v", "v.softmax(-1)", "F.softmax(v, 1, dtype=torch.float32)", misses=("v.softmax(0)", "v.sigmoid()"))
    if write.pick(False, True):
        _weighting_steps(write)
    else:
        write.step("out", "v, i", "v * 2.5, i")
    return ("moe_route",)


def given_experts(write):
    write.size(T=(4, 1, 3), E=(4, 6, 16), K=(4, 2, 3))
    write.given(x="T E", b="E", ids=Integers("T K", "0", "E"))
    _scoring_step(write)
    write.step("i", "ids", "ids.flip(1)", misses=("ids[:1]", "ids.repeat(1, 9)"))
    write.step("v", "s.gather(1, i)", "torch.gather(s, dim=-1, index=i)", misses=("s.gather(0, i)",))
    _weighting_steps(write)
    return ("moe_route",)


def grouped_router(write):
    write.size(T=(4, 1, 3), G=(4, 2, 6), S=(4, 6), K=(4, 2, 3))
    write.given(x="T G*S", b="G*S")
    _scoring_step(write)
    write.step("c", "s + b", "s")
    write.step(
        "g",
        "c.view(-1, G, S)",
        "c.unflatten(1, (G, S))",
        misses=("c.view(-1, S, G)", "c.view(-1, S, G).mT", "s.view(-1, G, S)", "c.view(-1, G // 2, S)"),
    )
    write.step(
        "r",
        "g.topk(2, dim=-1)[0].sum(dim=-1)",
        "g.max(dim=-1).values",
        "g.amax(2)",
        misses=("g.topk(3)[0].sum(-1)", "g.sum(-1)", "g.amax(1)", "g.amin(-1)", "g.topk(2, largest=False)[0].sum(-1)"),
    )
    write.step("j", "r.topk(1)[1]", "r.topk(2, -1).indices", misses=("r.topk(1, largest=False)[1]", "r.topk(1, 0)[1]"))
    write.step(
        "m",
        "torch.zeros_like(r).scatter_(1, j, 1)",
        "torch.zeros_like(r, dtype=torch.bool).scatter(-1, j, 1)",
        misses=(
            "torch.zeros_like(r).scatter_(0, j, 1)",
            "torch.ones_like(r).scatter_(1, j, 0)",
            "torch.zeros_like(r).scatter_(1, j[:1], 1)",
        ),
    )
    write.step(
        "m",
        "m.unsqueeze(-1).expand(g.shape).reshape(T, -1)",
        "m[:, :, None].expand_as(g).reshape(c.shape)",
        misses=("m.unsqueeze(1).expand(g.shape).reshape(T, -1)", "m.repeat(1, S)"),
    )
    write.step(
        "d",
        "c.masked_fill(~m.bool(), -torch.inf)",
        "c.masked_fill(m.logical_not(), -9.0)",
        misses=("c.masked_fill(m.bool(), -9.0)", "c.masked_fill(~m.bool(), 0.0)", "s.masked_fill(~m.bool(), -9.0)"),
    )
    write.step("i", "d.topk(K)[1]")
    write.step("v", "s.gather(1, i)", misses=("d.gather(1, i)", "c.gather(1, i)"))
    _weighting_steps(write)
    return ("moe_route",)


def _expert_inputs(write, weights, lowest):
    """The ids are an input, or come from a router."""
    write.given(x="T H", **weights, b2="E H", z="T E", v="T K", ids=Integers("T K", lowest, "E"))
    write.step("i", "ids", "z.topk(K)[1]", "z.float().softmax(-1).topk(K)[1]", misses=("z.topk(K, 0)[1].T",))


def _expert_gating_steps(write):
    write.step(
        "g, u",
        "p.chunk(2, dim=-1)",
        "p[:, :W], p[:, W:]",
        "p[..., ::2], p[..., 1::2]",
        misses=("p[:, W:], p[:, :W]", "p[:, :W], p[:, :W]", "p[:, 1::2], p[:, ::2]", "p.view(-1, W).chunk(2)"),
    )
    gating_steps(write, "h")


def _sum_steps(write):
    write.step(
        "o",
        "o.view(T, K, H).sum(1)",
        "torch.sum(o.reshape(-1, K, H), dim=-2)",
        misses=(
            "o.view(K, T, H).sum(0)",
            "o.view(K, T, H).sum(1)",
            "o.view(T, K, H).mean(1)",
            "o.view(T, H, K).sum(1)",
            "o.view(T, K, H).sum(1, dtype=torch.int32)",
        ),
    )
    write.step("out", "o", "x + o", "o.to(x.dtype)", misses=("o + b2[0]", "x - o", "x.add_(o)"))


def batched_experts(write):
    write.size(T=(4, 1, 3), E=(4, 5), K=(4, 1, 2), H=(4, 16), W=(4, 2, 8))
    _expert_inputs(write, {"w13": "E 2*W H", "w2": "E H W"}, lowest=write.pick("0", "-E"))
    write.step("e", "i.reshape(-1)", "i.flatten().clamp(0, E - 1)", "i.flatten().int()", misses=("i.T.flatten()",))
    write.step("n", "x", "F.rms_norm(x, (H,), eps=0.1)")
    write.step(
        "r",
        "n.repeat_interleave(K, dim=0)",
        "n[:, None].expand(-1, K, -1).reshape(-1, H)",
        misses=("n.repeat(K, 1)", "n.repeat_interleave(K, 1).view(-1, H)", "n[None].expand(K, -1, -1).reshape(-1, H)"),
    )
    write.step(
        "p",
        "torch.bmm(w13[e], r.unsqueeze(-1)).squeeze(-1)",
        "(r[:, None] @ w13.mT[e]).squeeze(1)",
        "(r[:, None] @ w13[e].mT)[:, 0]",
        misses=("(w13[e.flip(0)] @ r[..., None])[..., 0]", "(w13[e[:1]] @ r[..., None])[..., 0]", "r @ w13[0].T"),
    )
    _expert_gating_steps(write)
    write.step("o", "(w2[e] @ h[..., None]).view(-1, H)", misses=("(h[:, None] @ w2[e]).view(-1, H)",))
    write.step("o", "o", "o + b2[e]", "b2[e] + o", misses=("o + b2[0]", "o + b2[e * 0]", "o - b2[e]", "o + x[e]"))
    write.step(
        "o",
        "o * v.reshape(-1, 1)",
        "v[..., None] * o.view(T, K, H)",
        misses=("o * v.T.reshape(-1, 1)", "o.view(T, K, H) * v[:, None]", "o.view(T, K, H) * v[:1, :, None]", "o"),
    )
    _sum_steps(write)
    return "fused_moe", "fused_moe_step"


def grouped_experts(write):
    write.size(T=(8, 1, 3), E=(8, 5), K=(8, 1, 2) if write.pick(False, True) else (2,), H=(8, 16), W=(8, 16))
    write.sizes["K"], write.dtype = min(write.sizes["K"], write.sizes["E"]), torch.bfloat16
    _expert_inputs(write, {"w13": "E 2*W H", "w2": "E H W"}, lowest="0")
    write.step(
        "e, order",
        "i.flatten().sort()",
        "torch.sort(i.view(-1), stable=True)",
        misses=("i.flatten().sort(descending=True)", "i.T.flatten().sort()"),
    )
    write.step(
        "ends",
        "torch.histc(e.float(), bins=E, min=0, max=E - 1).cumsum(0, dtype=torch.int32)",
        "i.flatten().float().histc(E, 0, E - 1).cumsum(0, dtype=torch.int32)",
        misses=(
            "e.float().histc(E, 0, 2 * E).cumsum(0, dtype=torch.int32)",
            "e.float().histc(E).cumsum(0, dtype=torch.int32)",
        ),
    )
    write.step("r", "x[order // K]", "x.index_select(0, order // K)", misses=("x[order % T]", "x[order // (K + 1)]"))
    write.step("p", "F.grouped_mm(r, w13.mT, offs=ends)", "torch._grouped_mm(r, w13.transpose(1, 2), ends)")
    _expert_gating_steps(write)
    write.step("o", "F.grouped_mm(h, w2.mT, offs=ends)", misses=("F.grouped_mm(h, w2, offs=ends)",))
    write.step("o", "o", "o + b2[e]", "o + b2[i.flatten()[order]]", misses=("o + b2[i.flatten()]", "o + b2[order]"))
    write.step("o", "o * v.flatten()[order][:, None]", misses=("o * v.reshape(-1, 1)", "o * v.flatten()[e][:, None]"))
    write.step(
        "o",
        "o[order.argsort()]",
        "torch.empty_like(o).index_copy_(0, order, o)",
        "o[torch.empty_like(order).index_put_((order,), torch.arange(T * K, device=device))]",
        misses=("o[order]", "o", "o[order.argsort(descending=True)]", "o.index_copy(0, order.flip(0), o)"),
    )
    _sum_steps(write)
    return "fused_moe", "fused_moe_step"


def dense_experts(write):
    write.size(T=(4, 1, 3), E=(4, 5), K=(2, 1, 3), H=(4, 16), W=(4, 8))
    write.given(x="T H", w13="E H 2*W", w2="E W H", z="T E")
    write.step("v, i", "z.topk(K, dim=1)", "torch.topk(z, K)", "z.topk(K, largest=False)", misses=("z.topk(K, 0)",))
    write.step(
        "s",
        "torch.full_like(z, -torch.inf).scatter_(1, i, v)",
        "torch.full_like(z, float('-inf')).scatter(-1, i, v * 2)",
        misses=(
            "torch.full_like(z, -3).scatter(1, i, v)",
            "torch.full_like(z, -torch.inf).scatter(0, i, v)",
            "torch.full_like(z, -torch.inf).scatter(1, i[:1], v)",
        ),
    )
    write.step("s", "s.sigmoid()", "torch.sigmoid(s.float()).to(x.dtype)", misses=("s.softmax(-1)", "s.exp()"))
    write.step("c", "s.t().reshape(-1, 1)", "s.transpose(0, 1).reshape(E * T, 1)", misses=("s.reshape(-1, 1)",))
    misses = ("x.repeat_interleave(E, 0) * c", "x.repeat(1, E).view(-1, H) * c", "x.repeat(E, 1) + c")
    write.step("r", "x.repeat(E, 1) * c", "c * x.repeat(E, 1)", misses=misses)
    write.step(
        "p", "torch.bmm(r.view(E, -1, H), w13)", misses=("r.view(E, -1, H) @ w13 + 1", "r.view(E, -1, H) @ w13[0]")
    )
    write.step("g, u", "p.chunk(2, -1)", "p[..., ::2], p[..., 1::2]", misses=("p[..., W:], p[..., :W]",))
    gating_steps(write, "h")
    write.step(
        "o", "h @ w2", "torch.bmm(h, w2).view(-1, H).view(E, -1, H)", misses=("h @ w2.mT", "(h @ w2).view(T, E, H)")
    )
    write.step("out", "o.sum(0)", "o.sum(dim=-3)", misses=("o.sum(1)", "o.mean(0)", "o.sum(0, dtype=torch.int64)"))
    return ("fused_moe",)
