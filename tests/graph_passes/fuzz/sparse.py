"""An indexer's choice of keys, and attention to the keys in a list."""

from tests.graph_passes.fuzz.writer import Integers


def indexer(write):
    # With few heads, the ReLU would leave many scores tied at zero.
    write.size(T=(12, 7, 20), B=(1, 2), S=(3, 1), N=(12, 16), D=(12, 16))
    write.given(q="B S N D", k="B T D", w="B S N", b="B S T")
    write.grad = False
    write.step(
        "p",
        "q.float() @ k.mT.float().unsqueeze(1)",
        "torch.einsum('bshd,btd->bsht', q.float(), k.float()) * 0.5",
        misses=("q.float() @ k.mT.float().unsqueeze(1) * -0.5", "q.float() @ k[:1].mT.float().unsqueeze(1)"),
    )
    write.step("p", "F.relu(p)", "p.relu_()", "p.relu() * 0.25", misses=("p", "p.abs()", "F.relu(p + 0.5)"))
    write.step(
        "s",
        "(w.float().unsqueeze(-2) @ p).squeeze(-2)",
        "(p * w.float().unsqueeze(-1)).sum(2)",
        "p.sum(-2) / 4",
        misses=("p.amax(2)", "(p * w.float().unsqueeze(-1)).sum(2) * -1", "(p * b.float().unsqueeze(2)).sum(2)"),
    )
    keys, queries = "torch.arange(T, device=device)", "torch.arange(S, device=device)[:, None]"
    write.step(
        "s",
        "s",
        "s + b.float()",
        f"s.masked_fill({keys} > {queries} + (T - S), -torch.inf)",
        "torch.where(b > -0.6, s, -torch.inf)",
        misses=("s.masked_fill(b > 0.6, 9.0)", "s * b.float()", f"s.masked_fill({keys} == {queries}, -torch.inf)"),
    )
    write.step(
        "out",
        "tuple(s.topk(3))",
        "s.topk(2, dim=-1).indices.int()",
        misses=("s.topk(3, largest=False).indices", "s.topk(1, dim=1).indices", "s.topk(3).indices, s"),
    )
    return ("indexer_topk",)


def listed_attention(write):
    write.size(T=(20, 17, 24), B=(2, 1), G=(2, 1), D=(16, 8), K=(4, 9))
    write.given(q="B 2*G T D", k="B G T D", v="B G T D", real="B T", listed=Integers("B T K", "0", "T"))
    blank = "torch.{}(B, T, T, dtype=torch.bool, device=device)"
    write.step(
        "m",
        blank.format("zeros") + ".scatter(-1, listed, True)",
        blank.format("zeros") + ".scatter(2, listed, True)",
        "~" + blank.format("ones") + ".scatter(-1, listed, False)",
        misses=(
            blank.format("zeros") + ".scatter_(2, listed, True)",
            blank.format("ones") + ".scatter(-1, listed, False)",
            blank.format("zeros") + ".scatter(1, listed, True)",
            blank.format("zeros") + ".scatter(-1, listed[:, 1:], True)",
        ),
    )
    write.step(
        "m",
        "m",
        "m & (real > -0.5)[:, None]",
        "m & (torch.arange(T, device=device) <= torch.arange(T, device=device)[:, None])",
        misses=("m | (real > 0.5)[:, None]", "m.mT", "m.tril(2) | m.triu(5)"),
    )
    write.step("k, v", "k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)", misses=("k.repeat(1, 2, 1, 1), q",))
    call = "F.scaled_dot_product_attention(q, k, v, m[:, None]{})"
    write.step("out", call.format(""), call.format(", scale=0.3"))
    return ("sparse_mla",)
