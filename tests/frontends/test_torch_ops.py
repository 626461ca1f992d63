"""ATen's ops match eager PyTorch. Each family is one exported program, and most are interpreted."""

import math

import pytest
import torch
import torch.nn.functional as F

import graphkiln as gk
from graphkiln.frontends.torch.converters import COMPLEX_CONVERTERS, CONVERTERS, op_name, overload
from graphkiln.frontends.torch.exported import import_program
from graphkiln.frontends.torch.tracing import _decompositions
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import Repeat
from tests.frontends.torch_support import Function, assert_matches, export, inference, interpreted  # noqa: F401

aten = torch.ops.aten
randn = torch.randn


def check(function, *args):
    assert_matches(interpreted(export(function, *args)), function, *args)


def test_core_aten_is_covered():
    """But for gradients, and the queries that tracing answers itself."""
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    core = [op for op in map(overload, names) if torch.Tag.core in op.tags]
    left = [op for op in core if op_name(op) not in CONVERTERS | COMPLEX_CONVERTERS and op not in _decompositions()]
    left = [op_name(op) for op in left if not op._can_decompose() and not op._schema.is_mutable]
    assert len(core) > 180
    assert [name for name in left if "backward" not in name and not name.startswith("sym_")] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_pointwise():
    unary = (
        "abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh"
    )
    unary += (
        " tanh asinh acosh atanh erf sigmoid relu floor ceil round trunc isnan isinf signbit logical_not nan_to_num"
    )
    binary = "add sub mul div atan2 fmod remainder pow maximum minimum fmax fmin hypot copysign eq ne lt le gt ge"
    activations = F.gelu, F.silu, F.elu, F.selu, F.leaky_relu, F.hardtanh, F.hardswish, F.softplus, F.mish

    def function(x, y):
        return [
            *(getattr(torch, name)(x) for name in unary.split()),
            *(getattr(torch, name)(x[:, None], y) for name in binary.split()),
            *(activation(y) for activation in activations),
            *(F.gelu(y, approximate="tanh"), x.clamp(-1, 2), x[:4].clamp(min=y), y.round(decimals=1), 2**y, 1 - y),
            *(y.div(0.3, rounding_mode=mode) for mode in ("floor", "trunc")),
        ]

    check(function, torch.tensor([-2.5, -0.7, -0.0, 0.3, 1.5, 9, math.inf, math.nan]), torch.tensor([-3, -0.4, 0.7, 2]))


def test_promotion_and_integers():
    def function(i, u, b, h, d):
        return [
            *(i + 0.5, i / 2, i * h, u + i, u - 200, u * d, h + d, h * 1e5 > 0, i < 1.5, u == i, b + b, b * b, b + 1),
            *(i // -2, i % -3, i.fmod(3), i.div(2, rounding_mode="trunc"), i**3, i**u, i.add(u, alpha=3), i.sin()),
            *(i & 6, i | u, i ^ 3, ~i, ~b, i << 2, i >> 1, b.logical_xor(i), torch.where(b, i, 0.5), i.floor()),
            *(b.sum(), u.sum(), u.cumsum(0), i.prod(), u.any(), h.mean(), i.sum(dtype=torch.float64), h.bfloat16() * 3),
            *(torch.cat([i, h]), i.clamp(0.5), h.to(torch.int32), i.masked_fill(b, 7), torch.full_like(u, 3)),
        ]

    i, u = torch.tensor([-9, -1, 0, 7], dtype=torch.int32), torch.tensor([3, 2, 0, 5], dtype=torch.uint8)
    check(function, i, u, i > -1, randn(4).half(), torch.tensor(1.5, dtype=torch.float64))


def test_reductions():
    def function(x, s):
        return [
            *(x.sum((0, 2)), x.mean(1, keepdim=True), x.prod(-1), x.amax(), x.amin((0, 1)), x.max(1), x.min(-1, True)),
            *(x.argmax(), x.argmin(1), (x > 1).any(1), (x > -1).all((0, 1)), x.cumsum(1), x.cumprod(0), x.logsumexp(1)),
            *(x.var(1), x.std(), torch.var_mean(x, (0, 2), correction=0), x.softmax(1), x.log_softmax(-1)),
            *(x.norm(p, dim=1) for p in (0, 1, 2, 3, math.inf)),
            *(x.sort(1, descending=True), x.round().sort(stable=True), x.topk(2), x.topk(2, 1, largest=False)),
            *(
                torch.cdist(x, x[:, :2], p=1),
                torch.pdist(x[0]),
                s.sum(0),
                s.softmax(0),
                s.max(0),
                s.sort(),
                s.cumsum(0),
            ),
        ]

    check(function, randn(2, 4, 5), randn(()))


def test_ranks_and_counts():
    def function(x, gaps, ids):
        return [
            *(x.median(), x.median(1), x.kthvalue(2, 0, True), gaps.median(1), gaps.nanmedian(1), gaps.nanmedian()),
            *(gaps.cummax(1), gaps.cummin(0), ids.cummax(0), (ids > 2).cummin(0), ids.median()),
            *(x.round().unique(return_inverse=True, return_counts=True), ids.unique_consecutive(True, True)),
            *(ids.bincount(), ids.bincount(x[0], minlength=9), x.histc(5), ids.float().histc(3, 1, 3)),
        ]

    x = randn(3, 6)
    check(function, x, x.where(x < 1, math.nan), torch.tensor([3, 3, 0, 4, 4, 1]))


def test_movement():
    def written(x):
        y = x.clone()
        y[0] = 1
        y[:, 1:4:2] *= 2
        y.transpose(1, 2)[1, -1].neg_()
        y.diagonal(1, 1, 2).zero_()
        y.as_strided((2, 2), (7, 3), 1).add_(5)
        y.split([1, 3], 1)[1].sub_(1)
        return y

    def function(x):
        return [
            *(x.view(4, -1), x.permute(2, 0, 1).reshape(-1), x[None].squeeze(), x[:, :1].expand(3, 2, 4, 5), x[0].t()),
            *(x[:, -3:, ::2], x[-1, 9:], x.flip(0, 2), x.roll(2, 2), x.chunk(3, 1), x.unbind(), x.repeat(2, 1, 2, 1)),
            *(torch.cat([x, torch.empty(0), x], 1), torch.stack([x, x], -1), x.unfold(1, 2, 2), x.diagonal(-1, 1, 2)),
            *(x.triu(1), x.tril(-1), x[1].as_strided((3, 2), (4, 1)), x[1].as_strided((3,), (2,), 1), written(x)),
            *(F.pad(x, (2, -1, 0, 1), value=3), F.pad(x, (3, -2), "reflect"), F.pad(x, (1, 2, 2, 0), "replicate")),
            *(F.pad(x, (1, 2), "circular"), x.repeat_interleave(2, 1), F.pixel_shuffle(x[..., None], 2)),
            *(torch.arange(5, 0, -2), torch.arange(0.1, 1, 0.3), torch.linspace(0, 1, 4), torch.eye(2, 3)),
            *(x.new_ones(2), torch.tensor([1.0, 2]) + x[0, 0, 0], aten.resize(x, [3, 3])),
        ]

    check(function, randn(2, 4, 5))


def test_indexing():
    def function(x, i, mask):
        rows, offsets = i[0], torch.tensor([0, 1, 1])
        reductions = [(name, own) for name in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]
        return [
            *(x[i], x[:, -rows], x[rows, rows], x[None][[0], :, i], x.gather(1, i), x.index_select(1, rows), x.take(i)),
            *(F.embedding(i, x), x.index_put((rows,), x[0], accumulate=True), x.index_add(1, rows, x[:, :3])),
            *(x.scatter(1, i[:, :2], x), x.scatter(0, i, 9), x.scatter_add(1, i, x), F.one_hot(i, 4)),
            *(x.scatter_reduce(1, i, x, name, include_self=own) for name, own in reductions),
            *(F.embedding_bag(i.view(-1), x, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")),
            *(x.masked_scatter(mask, x * 2), x.index_put((mask,), x[0, 0]), F.cross_entropy(x[:3], rows)),
            *(torch.bucketize(x, x[0].sort()[0]), torch.searchsorted(x.sort()[0], x, right=True)),
        ]

    check(function, randn(4, 5), torch.tensor([[1, 3, 1], [0, 2, 3]]), randn(4, 5) > 0)


def test_searching():
    def function(table, x):
        edges, order = table.sort()
        broken = torch.where(edges > 0, math.nan, edges)  # PyTorch's answer then depends on the path of its search.
        return [
            *(torch.searchsorted(each, x, right=right) for each in (edges, broken) for right in (False, True)),
            *(torch.searchsorted(table, x, sorter=order), torch.searchsorted(table[0, 0], x, sorter=order[0, 0])),
            *(torch.searchsorted(edges, x, side="right", out_int32=True), torch.searchsorted(edges[..., :0], x)),
            *(
                torch.searchsorted(edges[0, 0], 0.5),
                torch.bucketize(x, edges[0, 0].long()),
                torch.bucketize(1, x[0, 0, :1]),
            ),
        ]

    x = (randn(2, 3, 6) * 2).round()
    x[..., 3:] = torch.tensor([math.nan, math.inf, -math.inf])
    check(function, (randn(2, 3, 9) * 2).round(), x)


def test_a_search_halves_its_table():
    """No value holds a comparison for each pair, at any length."""
    program = export(torch.searchsorted, randn(2, 1000).sort()[0], randn(2, 300))
    assert max(node.size for node in import_program(program).nodes if node.op is not Op.LOOP) <= 2 * 1001
    dynamic = [{1: torch.export.Dim.DYNAMIC}] * 2
    model = gk.compile(export(torch.searchsorted, randn(2, 5).sort()[0], randn(2, 3), dynamic=dynamic))
    for size in (2, 7, 64, 100_000):
        assert_matches(model, torch.searchsorted, randn(2, size).sort()[0], randn(2, 50))


def test_lengths_from_data():
    def function(x, counts):
        n = counts[0].item()
        torch._check(n >= 0)
        torch._check(n <= 3)
        return x[x > 0], x.nonzero(), x.masked_select(x < 0), x[:n] * n, x.repeat_interleave(counts, 0)

    model = gk.compile(export(function, randn(3, 2), torch.tensor([2, 0, 1])))
    for counts in ([2, 0, 1], [0, 0, 0], [3, 1, 2]):
        assert_matches(model, function, randn(3, 2).round(), torch.tensor(counts))
    with pytest.raises(gk.GraphkilnError, match="<= 3"):
        model(randn(3, 2).numpy(), [4, 0, 0])


def test_products_and_norms():
    def function(x, w, b):
        return [
            *(x @ w, F.linear(x, w, b), F.linear(b, b), w @ b, b @ b, x.bmm(x.mT), torch.einsum("bij,jk->kib", x, w)),
            *(torch.addmm(b, w, w, beta=2, alpha=0.5), torch.addmm(b * math.nan, w, w, beta=0), b.addmv(w, b)),
            *(F.layer_norm(x, [4], b, b), torch.native_layer_norm(x, [4, 4], None, None, 0.1), F.rms_norm(x, [4], b)),
            *(F.group_norm(x, 2, b, b), torch.native_group_norm(x, None, b, 2, 4, 4, 2, 0.1), F.instance_norm(x)),
            *(
                F.batch_norm(x, b, b * b, b, b),
                F.batch_norm(x, None, None, training=True),
                F.dropout(x, training=False),
            ),
        ]

    check(function, randn(2, 4, 4), randn(4, 4), randn(4))


def test_attention():
    attend = F.scaled_dot_product_attention

    def function(q, k, v, mask):
        bias = torch.where(mask, q[..., :1], -math.inf)
        return [
            attend(q[:, :2], k, v, mask[:, :2], scale=0.3),
            attend(q[:, :2], k, v, is_causal=True),
            attend(k, q[:, :2], q[:, 2:], is_causal=True),  # More queries than keys.
            attend(q, k, v, bias, enable_gqa=True),
            attend(q, k, v[:, :1], mask[0, 0], enable_gqa=True),
        ]

    mask = randn(2, 4, 3, 5) > 0
    mask[:, :, 1] = False
    args = randn(2, 4, 3, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), mask
    model = gk.compile(export(function, *args))
    assert_matches(model, function, *args)
    assert not model(*(x.numpy() for x in args))[0][:, :, 1].any()
    assert sum(step.kernel.startswith("attention") for step in model.session.executable.plan.steps) == 5


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_the_fused_encoder_layer(options):
    def function(layer, x, padding, hidden):
        weights = [weight.detach() for weight in layer.parameters()]
        head = 8, 2, *weights[:4], "activation" in options, layer.norm_first, 1e-5, *weights[8:], *weights[4:8]
        masks = (), (padding, 1), (hidden.expand(2, 2, 3, 3), 2)
        return [torch._transformer_encoder_layer_fwd(x, *head, *mask) for mask in masks]

    module = Function(function, torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options))
    check(module, randn(2, 3, 8), torch.arange(3) > torch.tensor([[2], [0]]), torch.ones(3, 3).triu(1) > 0)


def test_convolutions_and_pools():
    def function(x, w, grid):
        return [
            F.conv2d(x, w, w[:, 0, 0, 0], stride=(2, 1), padding=1, dilation=(1, 2), groups=2),
            F.conv1d(x[0, :, :2], w[:, :, 0, :2], padding="same"),
            F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1, groups=2),
            F.conv3d(x[None], w[:, None]),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.max_pool3d(x, 2, dilation=(1, 2, 1), return_indices=True),
            *(F.max_pool1d(x[0], 2), F.avg_pool1d(x[0], 3, 2), F.avg_pool3d(x, 2, divisor_override=3)),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            *(F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool3d(x, (3, 2, 8)), F.adaptive_avg_pool1d(x[0], 4)),
            F.adaptive_max_pool2d(x, (3, 2), return_indices=True),
            F.fold(F.unfold(x, 2), (7, 6), 2),
            F.grid_sample(x, grid, align_corners=False),
        ]

    check(function, randn(1, 4, 7, 6), randn(4, 2, 3, 3), randn(1, 2, 3, 2))


def test_an_integer_division_by_zero_fails():
    x = torch.tensor([4, 5])
    for function in torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc"):
        model = interpreted(export(function, x, x + 1))
        assert_matches(model, function, x, x - 2)
        with pytest.raises(gk.GraphkilnError, match="integer division by zero"):
            model(x.numpy(), (x - 5).numpy())


def test_a_nearest_scale_on_which_pytorchs_kernels_disagree_is_refused():
    with pytest.raises(gk.GraphkilnError, match="depends on its choice of kernel"):
        check(lambda x: F.interpolate(x, scale_factor=2.1), randn(1, 1, 4, 4))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_bytes(mode, antialias):
    """PyTorch rounds its weights to 16 bits, so a value that is all but halfway may go to the other code."""
    x = torch.randint(0, 256, (1, 3, 14, 9), dtype=torch.uint8)

    def function(x):
        return F.interpolate(x, (8, 20), mode=mode, antialias=antialias)

    (y,) = interpreted(export(function, x))(x.numpy())
    apart = abs(y.astype(int) - function(x).numpy())
    assert y.dtype == "uint8"
    assert apart.max() <= 1
    assert apart.mean() < 0.05


def test_upsampling():
    def function(x):
        targets = {"size": (46, 3)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.55)}
        return [
            *(F.interpolate(x, **to, mode=mode) for to in targets for mode in ("nearest", "nearest-exact")),
            *(
                F.interpolate(x, **to, mode=mode, align_corners=corners)
                for to in targets
                for mode in ("bilinear", "bicubic")
                for corners in (False, True)
            ),
            *(F.interpolate(x, **to, mode=mode, antialias=True) for to in targets for mode in ("bilinear", "bicubic")),
            *(F.interpolate(x, scale_factor=1.1, mode=mode) for mode in ("bilinear", "bicubic")),
            *(F.interpolate(x[0], 1, mode="linear"), F.interpolate(x[None], (3, 4, 5), mode="trilinear")),
        ]

    check(function, randn(1, 2, 14, 6))


def test_recurrences_are_loops():
    layers = (
        torch.nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2),
        torch.nn.GRU(3, 4, batch_first=True, bias=False),
        torch.nn.GRU(3, 4, bidirectional=True),
        torch.nn.RNN(3, 4, nonlinearity="relu"),
        torch.nn.RNN(3, 4),
    )
    module = Function(lambda *args: [layer(args[-1]) for layer in args[:-1]], *layers).eval()
    check(module, randn(5, 2, 3))
    module = Function(lambda lstm, x, h, c: lstm(x, (h, c)), torch.nn.LSTM(3, 4))
    args = randn(9, 2, 3), randn(1, 2, 4), randn(1, 2, 4)
    model = gk.compile(export(module, *args))
    assert_matches(model, module, *args)
    assert sum(isinstance(step, Repeat) for step in model.session.executable.plan.steps) == 1


def test_spectra():
    def function(x, angles):
        spectrum, turns = torch.fft.rfft(x), torch.polar(torch.ones_like(angles), angles)
        return [
            *(
                spectrum,
                spectrum.abs(),
                spectrum.real,
                torch.fft.irfft(spectrum * 2 + 1j),
                torch.fft.irfft(spectrum, 7),
            ),
            *(torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho")), torch.fft.ifft(turns, dim=0), turns.conj().angle()),
            torch.view_as_real(torch.view_as_complex(x.view(3, 4, 2)) * turns),
            torch.stft(x.view(-1), 8, 2, window=torch.hann_window(8), return_complex=True),
        ]

    check(function, randn(3, 8), randn(3, 4))


def test_complex_algebra():
    def function(a, b, at):
        filled = torch.zeros_like(a)
        filled[at] = b[:2]
        return [
            *(a / 2, a / b, b.real / a, 1 / a, a.sum(0), a.mean(), a.cumsum(1), a.conj().imag, filled),
            *(a @ b.mT, torch.einsum("ij,kj,kl->il", a, b, a), a[:, at], torch.fft.fftshift(a), torch.fft.irfft(a, 12)),
            *(F.pad(a, (1, 2), value=3), a.where(b.real > 0, 2j), a.new_ones(4) + a, torch.full_like(a, 1 - 2j)),
        ]

    check(function, randn(3, 4, dtype=torch.cfloat), randn(3, 4, dtype=torch.cfloat), torch.tensor([2, 0]))


def test_windows_and_bilinear():
    def function(x, weight):
        windows = torch.hamming_window, torch.blackman_window
        return [
            *(window(size, periodic) for window in windows for size in (1, 6) for periodic in (False, True)),
            *(torch.hamming_window(5), F.bilinear(x, x[..., :3], weight, weight[:, 0, 0])),
        ]

    check(function, randn(2, 2, 4), randn(5, 4, 3))


def test_multinomial():
    chances = torch.tensor([[1.0, 0, 3]]).repeat(2000, 1)
    model = interpreted(export(lambda x: (x.multinomial(2), x[0].multinomial(2000, replacement=True)), chances))
    pairs, draws = model(chances.numpy())
    assert (set(pairs.sum(1)), set(draws)) == ({2}, {0, 2})
    assert [(pairs[:, 0] == 2).mean(), (draws == 2).mean()] == pytest.approx([0.75, 0.75], abs=0.04)
    with pytest.raises(gk.GraphkilnError, match="multinomial"):
        model(-chances.numpy())


def test_random_numbers():
    def function(x):
        return torch.rand_like(x), torch.randn(x.shape), torch.randint(3, 7, x.shape), torch.randperm(9), F.dropout(x)

    uniform, normal, integers, order, dropped = interpreted(export(function, torch.ones(4000)))(
        torch.ones(4000).numpy()
    )
    assert [uniform.mean(), normal.mean(), normal.std(), dropped.mean()] == pytest.approx([0.5, 0, 1, 1], abs=0.06)
    assert (set(integers), sorted(order), set(dropped)) == ({3, 4, 5, 6}, list(range(9)), {0, 2})


def test_a_negative_index_is_out_of_range_where_pytorch_says_so():
    model = gk.compile(export(F.embedding, torch.tensor([1]), randn(3, 2)))
    with pytest.raises(gk.GraphkilnError, match=r"'embedding'.*out of range"):
        model([-1], randn(3, 2).numpy())


def test_ops_on_lists():
    def function(a, b):
        xs, ys = [a, b.abs()], [a + 2, b * b + 1]
        written = [x.clone() for x in xs]
        torch._foreach_add_(written, ys, alpha=2)
        torch._foreach_mul_(written, 3)
        lists = (
            *(torch._foreach_add(xs, 1), torch._foreach_sub(xs, ys, alpha=3), torch._foreach_div(xs, [2, 4]), written),
            *(torch._foreach_exp(xs), torch._foreach_norm(xs), torch._foreach_maximum(xs, ys), torch._foreach_max(xs)),
            *(torch._foreach_addcmul(xs, ys, ys, 2), torch._foreach_addcdiv(xs, xs, ys, [2, 3])),
            *(torch._foreach_lerp(xs, ys, 0.25), torch._foreach_pow(2, xs), torch._foreach_clamp_max(xs, 0.5)),
        )
        return [x for each in lists for x in each]

    check(function, randn(2, 3), randn(4))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_short_compositions():
    def function(x, special):
        whole = x.round().int()
        return [
            *(x.logcumsumexp(1), (x * 100).logcumsumexp(0), whole.mode(1).values, whole.mode(0, keepdim=True).values),
            *(x.lgamma(), x.digamma(), special.lgamma(), special.digamma()),
            *(x.view(torch.int32), x.view(torch.uint8), whole.view(torch.int64), whole.short().view(torch.int32)),
        ]

    check(function, randn(5, 12) * 3, torch.tensor([0, 1, 2, -1, -2.5, 1e-6, 1e30, math.inf, math.nan]))


def test_the_sign_of_a_nan_counts():
    x, signs = torch.ones(4), torch.tensor([1.0, -1.0, 1.0, -1.0])
    check(lambda x, nan: (x.copysign(nan), nan.signbit()), x, torch.full((4,), torch.nan).copysign(signs))
