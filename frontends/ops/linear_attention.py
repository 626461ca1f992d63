"""Linear attention. In place of a KV cache, each head has a memory: one matrix from keys to values."""

from graphkiln.frontends.ops.arrays import full_like
from graphkiln.frontends.ops.basic import scatter, take
from graphkiln.frontends.tensor import Tensor


def recall(qk: Tensor, v: Tensor, decay: Tensor | None, rate: Tensor | None, memory: Tensor) -> tuple[Tensor, Tensor]:
    """What each token's queries recall, and the memory after the last token.

    A token fades the memory by `decay`, stores its value under its key, and then asks with its queries. With a `rate`,
    it stores by the delta rule: it only moves what the key recalls towards the value.

    The memory is [sequences, ..., key size, value size]. The others broadcast to that at each token, which is their
    second axis. Along their third, `qk` has the queries and then the key, and the result has the answers.
    """
    overlaps = (qk[:, :, :-1] * qk[:, :, -1:]).sum(-2, keepdims=True)
    fades_by_key = decay is not None and decay.shape[-2] != 1

    def step(token: Tensor, carried: list[Tensor]) -> list[Tensor]:
        def now(x: Tensor) -> Tensor:
            return take(x, token, axis=1)

        # All ask the old memory, in one pass. The queries' answers are then corrected for what the token adds.
        memory, results = carried
        asking = now(qk) * now(decay)[:, None] if decay is not None and fades_by_key else now(qk)
        recalled = (memory[:, None] * asking).sum(-2, keepdims=True)
        if decay is not None and not fades_by_key:
            recalled = recalled * now(decay)[:, None]
        change = now(v) if rate is None else (now(v) - recalled[:, -1]) * now(rate)
        answers = recalled[:, :-1] + now(overlaps) * change[:, None]
        faded = memory if decay is None else memory * now(decay)
        return [faded + now(qk)[:, -1] * change, scatter(results, answers, token, axis=1)]

    blank = full_like(v, 0, [*v.shape[:2], qk.shape[2] - 1, *v.shape[2:]])
    memory, results = v.builder.loop(v.shape[1], [memory, blank], step)
    return results, memory
