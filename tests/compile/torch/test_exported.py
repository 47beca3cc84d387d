"""What an exported program may hold, and the command that builds one."""

import itertools
import operator

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.core.errors import InputError
from cutlass_gen.weights.sources import as_numpy
from tests.model_cases import Dim, Function, functional, inputs_of, nn, randomised, small_model, torch, with_ranges
from tests.support import run_cli, run_python


def built(module, *inputs, **options):
    return cg.build(cg.torch.to_graph(torch.export.export(module, inputs, **options)), "cpu")


def assert_agrees(model, module, *inputs):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*(own.clone() for own in inputs)))
    expected = [own for own in expected if own is not None]
    for found, own in zip(model(*(own.numpy() for own in inputs)).values(), expected, strict=True):
        np.testing.assert_allclose(found, own, 1e-5, 1e-5)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 8), nn.Linear(8, 300, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.randn(600, 600), persistent=False)

    def forward(self, ids, unused, out):
        self.calls += 1
        out.add_(self.table[0, :2])
        logits = self.head(self.embedding(ids)) * self.calls
        return {
            "logits": logits,
            "again": logits,
            "parts": (ids, None, out * self.table[1:3, 5]),
            "int": self.calls + 0,
        }


def test_tied_weights_unused_inputs_repeated_outputs_and_changes_in_place(tmp_path):
    module, inputs = Awkward(), (torch.tensor([3, 7]), torch.zeros(1), torch.ones(2))
    model = built(module, *inputs)
    module.calls.zero_()
    for _ in range(3):
        assert_agrees(model, module, *inputs)
    found = model(ids=np.array([1, 2]), unused=np.zeros(1, np.float32), t_out_0=(out := np.zeros(2, np.float32)))
    assert list(found) == ["logits", "again", "parts_0", "parts_2", "t_int_0"]
    np.testing.assert_array_equal(out, module.table[0, :2])
    model.save(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size < 4 * (600 * 600 + 300 * 8) + 2000

    # A checkpoint has one name of a tied weight, and no buffer that is not persistent.
    randomised(module, 1)
    (model := cg.load(tmp_path)["model"]).load_weights({"head.weight": module.head.weight, "calls": module.calls})
    assert_agrees(model, module, *inputs)
    with pytest.raises(InputError, match=r"embedding\.weight and head\.weight differ, but the model ties them"):
        model.load_weights(module.state_dict() | {"head.weight": torch.zeros(300, 8)})


def test_a_cache_is_written_at_positions_that_are_inputs():
    def step(self, positions):
        self.cache[:, positions] = positions[:, None] * 1.5
        return self.cache.sum(1)

    module = Function(step, cache=torch.zeros(2, 9, 3))
    model = built(module, torch.tensor([0, 1]), dynamic_shapes=({0: Dim("new", min=1, max=4)},))
    module.cache.zero_()
    for positions in ([4], [-1, 2, 3], [4, 0]):
        assert_agrees(model, module, torch.tensor(positions))


def test_one_graph_reads_the_buffer_that_another_writes():
    def graphs(persistent):
        total, functions = (
            torch.zeros(4),
            {"put": lambda m, x: m.total.add_(x) * 1, "get": lambda m, x: m.total * 2 + x},
        )
        for name, function in functions.items():
            (module := Function(function)).register_buffer("total", total, persistent)
            yield cg.torch.to_graph(torch.export.export(module, (torch.ones(4),)), name)

    module, ones = cg.build(list(graphs(persistent=True)), "cpu"), np.ones(4, "f")
    assert [module[name](ones)["output0"][0] for name in ("get", "put", "put", "get")] == [1, 1, 2, 5]
    with pytest.raises(InputError, match="total: another graph writes it, but get holds a copy"):
        cg.emit(list(graphs(persistent=False)), "cpu")


def test_comparisons_promote_types_as_pytorch_does():
    def function(self, x):
        small, half = x.to(torch.uint8), torch.tensor([2048.0, 256, 3]).bfloat16()
        return x == half, half.half() < x, small > -1, small.to(torch.int8) < 200, small == x[0], half[1] == x.half()

    x = torch.tensor([2049, 257, 3])
    assert_agrees(built(Function(function), x), Function(function), x)


def test_remainders_are_exact_and_overflows_are_seen():
    def function(self, x):
        squares = x.half() * x.half()
        return x // 0.1, x % 0.1, x % -6.283, x.fmod(7), x % torch.inf, squares.isinf(), squares.nan_to_num()

    x = torch.tensor([1, 0.5, 2, -300, 1e4, -0.25])
    assert_agrees(built(Function(function), x), Function(function), x)


def test_guards_on_an_index_are_dropped_only_where_they_cannot_apply():
    def guarded(index, limit):
        orders = (operator.lt, operator.le, operator.gt, operator.ge, torch.minimum, torch.maximum)
        number = torch.full_like(index, limit)
        return [own(*pair) for own in orders for pair in ((index, number), (number, index))]

    def function(self, x):
        indices = (x.topk(2)[1], x.argmax(1).int(), x.long() % 4)
        return [guarded(index, limit) for index in indices for limit in range(-1, 5)]

    x = torch.tensor(list(itertools.permutations([-3.0, 2, 4, 7])))
    assert_agrees(built(Function(function), x), Function(function), x)
    idle = Function(lambda self, x: x.masked_fill(x.argmax(1, True) >= 4, 0).gather(1, x.argmax(1, True).clamp(max=3)))
    plain = Function(lambda self, x: x.gather(1, x.argmax(1, True)))
    assert built(idle, x).steps == built(plain, x).steps


def test_a_write_through_a_sorted_order_needs_no_search_for_repeats():
    def function(self, x):
        y = torch.zeros_like(x)
        y[:, x[0].argsort()] = x * 2
        return y

    model = built(Function(function), torch.randn(3, 5), dynamic_shapes=({1: Dim("n", min=2, max=9)},))
    assert_agrees(model, Function(function), torch.randn(3, 8))
    assert "index_copy" not in " ".join(step.summary for step in model.steps)


def test_histograms_and_scatters_agree_at_their_edges():
    def function(self, x):
        counts = [x.histc(bins, low, high) for bins, low, high in [(7, 0, 6), (4, -1, 3), (3, 0, 0), (1, 2.5, 2.75)]]
        index, old = x.long().abs()[:2] % 4, x[:, :4]  # Indices repeat, and leave out a row.
        return (
            counts,
            (x * 0).histc(4),
            old.scatter(1, index, x),
            old.scatter(1, index, -1),
            old.scatter_add(1, index, x),
        )

    torch.manual_seed(0)
    model = built(Function(function), torch.zeros(3, 20))
    for _ in range(10):
        assert_agrees(model, Function(function), torch.randint(-8, 28, (3, 20)) / 4)


def test_a_grouped_product_takes_empty_groups_in_either_layout():
    def function(self, x):
        return [torch._grouped_mm(x, own, self.ends) for own in (self.w, self.w.mT)]

    torch.manual_seed(0)
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in ((9, 16), (4, 16, 16)))  # The sums are exact.
    found = built(Function(function, w=w, ends=torch.tensor([0, 4, 4, 9], dtype=torch.int32)), x)(as_numpy(x))
    for ours, own in zip(found.values(), (w, w.mT), strict=True):
        np.testing.assert_array_equal(ours, as_numpy(torch.cat([x[:4] @ own[1], x[4:] @ own[3]])))


def test_a_dynamic_length_passes_through_convolutions_and_real_arithmetic():
    def function(self, x):
        return self.layers(x) * (1 / x.shape[2]) * x.shape[2] ** 0.5

    layers = nn.Sequential(nn.Conv1d(4, 8, 3, padding=2, dilation=2), nn.Conv1d(8, 8, 4, padding=3, groups=8))
    module = Function(function, layers=layers)
    model = built(module, torch.randn(2, 4, 5), dynamic_shapes=({2: Dim("length", min=2, max=50)},))
    assert_agrees(model, module, torch.randn(2, 4, 37))


def test_one_error_lists_every_operator_with_its_modules():
    inner = nn.Sequential(nn.Dropout(), Function(lambda self, x: torch.cummax(x, 0)[0].erfinv()), nn.Conv3d(1, 1, 1))
    pooled = Function(lambda self, x: functional.max_pool2d(x[0], 2, return_indices=True)[1])
    with pytest.raises(InputError) as caught:
        built(nn.Sequential(inner, Function(lambda self, x: x.erfinv()), pooled), torch.ones(1, 1, 2, 2, 2))
    assert str(caught.value).splitlines() == [
        "exported: 5 operator(s) cannot be taken:",
        "  aten.native_dropout.default, in 0.0 (Dropout): it draws random numbers; call eval() on the model",
        "  aten.cummax.default, in 0.1 (Function)",
        "  aten.erfinv.default, in 0.1 (Function), 1 (Function)",
        "  aten.convolution.default, in 0.2 (Conv3d): not with three spatial axes",
        "  aten.max_pool2d_with_indices.default, in 2 (Function): its result 1, such as indices or statistics, is used",
    ]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x[x > 0].sum(), "a size depends on the data"),
        (lambda self, x: x[::2], r"the size .*x_axis0.* is no sum of products of ranges"),
        (lambda self, x: x.scatter(0, x.long().repeat(29), 1), "not with more than 256 indices along the axis"),
        (lambda self, x: x.double(), "a graph has no float64 tensors"),
    ],
)
def test_what_a_graph_cannot_hold_is_named(function, message):
    with pytest.raises(InputError, match=message):
        built(Function(function), torch.ones(6), dynamic_shapes=({0: Dim("n", min=3, max=9)},))


def test_sizes_become_ranges_and_others_are_refused():
    module = Function(lambda self, x: (x[::2] / x.shape[0], torch.arange(x.shape[0] - 1), x.shape[0] * 3))
    model = built(module, torch.ones(6), dynamic_shapes=({0: 2 * Dim("half", min=2, max=9)},))
    assert list(model(np.ones(4, np.float32))) == ["output0", "output1", "output2"]
    assert_agrees(model, module, torch.randn(18))
    for length in (2, 7, 20):
        with pytest.raises(InputError, match=r"^x: "):
            model(np.ones(length, np.float32))


@pytest.mark.parametrize(
    "holds",
    [
        lambda rows, columns: (rows - 8) % 3 == 2,
        lambda rows, columns: rows != 5 and (rows - 7) // 2 < 0,
        lambda rows, columns: rows * columns < 30 or rows == 9,
        lambda rows, columns: torch.sym_max(rows, columns) / 3 < 2.1,
    ],
)
def test_sizes_that_would_take_another_branch_are_refused(holds):
    class Branching(nn.Module):
        def forward(self, *rest, parts):
            return rest[0] * 2 if holds(rest[0].shape[0], parts["a"][0].shape[0]) else rest[0]

    size = {0: Dim.DYNAMIC(max=9)}
    sizes = {"rest": (size,), "parts": {"a": [size]}}
    program = torch.export.export(
        Branching(), (torch.ones(4),), {"parts": {"a": [torch.ones(3)]}}, dynamic_shapes=sizes
    )
    model, own = cg.build(cg.torch.to_graph(program), "cpu"), program.module()
    for rows, columns in itertools.product(range(2, 10), repeat=2):
        try:
            expected = own(torch.ones(rows), parts={"a": [torch.ones(columns)]})
        except AssertionError:
            with pytest.raises(InputError):
                model(np.ones(rows, np.float32), np.ones(columns, np.float32))
        else:
            assert holds(rows, columns)
            np.testing.assert_array_equal(
                model(*(np.ones(n, np.float32) for n in (rows, columns)))["output0"], expected
            )


def test_a_batch_of_one_and_a_cache_are_explained(caplog):
    model = built(nn.Linear(4, 4), torch.ones(1, 3, 4), dynamic_shapes=({0: Dim.AUTO, 1: Dim("n", max=5)},))
    assert "its first axis is fixed at 1" in caplog.text
    with pytest.raises(InputError, match=r"got \(2, 3, 4\). torch.export fixes every size that is 1"):
        model(np.ones((2, 3, 4), np.float32))
    with pytest.raises(InputError, match=r"got Linear.* A cache must go in and out as plain tensors"):
        cg.torch.to_graph(nn.Linear(4, 4))


def test_rounding_on_purpose_is_kept():
    module, x = Function(lambda self, x: (x @ x).half().float() - x @ x), torch.randn(4, 4) * 100
    assert abs(built(module, x)(x.numpy())["output0"]).max() > 0.1


def test_the_command_builds_a_saved_program(tmp_path):
    module, inputs = small_model("llama"), inputs_of("llama", 2, 5)
    torch.export.save(with_ranges(module, inputs), path := tmp_path / "Tiny llama.pt2")
    done = run_cli("build", path, "-o", tmp_path / "out", "--arch", "cpu")
    assert done.returncode == 0, done.stderr
    found = cg.load(tmp_path / "out")["Tiny_llama"](input_ids=inputs["input_ids"].numpy())["logits"]
    np.testing.assert_allclose(found, module(**inputs).logits.detach(), 1e-4, 1e-4)

    path.write_bytes(path.read_bytes()[:1000])
    done = run_cli("build", path, "-o", tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert "cannot be read as a file of torch.export.save" in done.stderr


def test_a_saved_program_is_in_memory_once_though_its_classes_must_be_imported(tmp_path):
    output, weights = pytest.importorskip("transformers.modeling_outputs").BaseModelOutput, torch.ones(2**27)
    module = Function(lambda self, x: output(x + self.weights[:2]), weights=weights)
    torch.export.save(torch.export.export(module, (torch.ones(2),)), path := tmp_path / "large.pt2")
    script = """if True:
        import psutil, sys
        from cutlass_gen.torch.saved import read_program
        before = psutil.Process().memory_info().rss
        program = read_program(sys.argv[1])
        print(psutil.Process().memory_info().rss - before)
    """
    done = run_python("-c", script, path)
    path.unlink()
    assert done.returncode == 0, done.stderr
    assert weights.nbytes < int(done.stdout) < 1.5 * weights.nbytes


def test_the_command_finds_the_custom_operators_of_the_table_and_names_others(tmp_path):
    def build(function, x):
        torch.export.save(torch.export.export(Function(function), (x,)), tmp_path / "own.pt2")
        return run_cli("build", tmp_path / "own.pt2", "-o", tmp_path / "out", "--arch", "cpu")

    pytest.importorskip("transformers.integrations.moe")
    grouped, x = torch.ops.transformers.grouped_mm_fallback, torch.randint(-2, 3, (8, 8)).half()
    done = build(lambda self, x: grouped(x, torch.stack([x, -x]), torch.arange(1, 3) * 4), x)
    assert done.returncode == 0, done.stderr
    found = cg.load(tmp_path / "out")["own"](x.numpy())["output0"]
    np.testing.assert_array_equal(found, torch.cat([x[:4] @ x, x[4:] @ -x]))

    doubled = torch.library.custom_op("mine::doubled", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    doubled.register_fake(torch.empty_like)
    done = build(lambda self, x: doubled(x), x)
    assert done.returncode == 2 and done.stderr.endswith(
        "it uses mine.doubled, an operator that is not registered here\n"
    )
