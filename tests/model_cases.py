"""PyTorch's models through `to_graph` and `torch.compile`. These run on the CPU and on the GPU."""

import copy
import importlib
import logging
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import cutlass_gen as cg
from cutlass_gen.toolchain.discovery import find_nvcc
from cutlass_gen.weights.sources import as_numpy
from tests.support import ROOT

torch = pytest.importorskip("torch")
importlib.import_module("cutlass_gen.torch")  # Registers the back end, even where the package is not installed.
nn, functional, Dim = torch.nn, torch.nn.functional, torch.export.Dim

LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": 96, "intermediate_size": 128}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
WHISPER = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 128, "num_mel_bins": 16}
GPT2 = {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]}
CONVNEXT = {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2}
GEMMA = DECODER | {"sliding_window": 5, "attn_implementation": "eager"}  # Only that one caps its scores.
IMAGE, TOKENS, PADDED = (3, 32, 32), "tokens", "tokens and a mask"
# Each with its class, its configuration, its inputs, the most launches it takes, and a pattern for its steps.
MODELS = {
    "bert": ("BertModel", TEXT, PADDED, 18, "n=192.*bias along bk"),
    "gpt2": ("GPT2LMHeadModel", GPT2 | {"use_cache": False}, TOKENS, 16, "0.25, causal top_left.*gelu_tanh"),
    "t5": ("T5EncoderModel", T5, PADDED, 20, r"gated.*gelu_tanh\(gate\) \* up"),
    "vit": ("ViTModel", LAYERS | {"intermediate_size": 128, "image_size": 32, "patch_size": 8}, IMAGE, 18, "n=192"),
    "dinov2": ("Dinov2Model", LAYERS | {"image_size": 48, "patch_size": 8}, IMAGE, 18, "n=192"),
    "whisper": ("WhisperModel", WHISPER | {"max_source_positions": 20, "decoder_layers": 0}, (16, 40), 18, "n=192"),
    "resnet": ("ResNetModel", RESNET, IMAGE, 16, r"relu\(\(acc \+ bias\) \+ residual\)"),
    "convnext": ("ConvNextModel", CONVNEXT, IMAGE, 15, "16 groups"),
    "llama": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}, TOKENS, 21, "kv_heads=2.*top_left.*gated"),
    "qwen3": ("Qwen3ForCausalLM", DECODER, PADDED, 28, "kv_heads=2.*top_left, bias along bk"),
    "gemma2": ("Gemma2ForCausalLM", GEMMA, TOKENS, 21, r"window=5.*tanh\(score\)"),
}
ROUTER = DECODER | {"num_hidden_layers": 1, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "moe_intermediate_size": 32}
# Each with its class, its configuration, its type, and a pattern for its steps. The two types trace other operators.
MIXTURES = {
    "qwen3_moe": ("Qwen3MoeModel", {"num_experts": 6, "moe_intermediate_size": 32}, "bfloat16", "gathered.*gated"),
    "gpt_oss": ("GptOssModel", {"num_local_experts": 5}, "float16", "groups=5, gathered"),
    "deepseek_v3": ("DeepseekV3Model", LATENT | GROUPS | {"q_lora_rank": 32}, "float16", "gathered.*gated"),
}


def randomised(module, seed=0):
    """Models start with biases of 0 and gains of 1, which would hide mistakes."""
    torch.manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor += torch.randn_like(tensor).abs() / 4 if "var" in name else torch.randn_like(tensor) / 16
    return module.eval()


def small_model(name, seed=0):
    kind = getattr(pytest.importorskip("transformers"), MODELS[name][0])
    torch.manual_seed(seed)
    model = randomised(kind(kind.config_class(**MODELS[name][1])), seed)
    return model.encoder if name == "whisper" else model


def inputs_of(name, batch, length):
    if (kind := MODELS[name][2]) not in (TOKENS, PADDED):
        return {"input_features" if name == "whisper" else "pixel_values": torch.randn(batch, *kind)}
    mask = (torch.arange(length) < torch.arange(length, length - batch, -1)[:, None]).long()
    return {"input_ids": torch.randint(96, (batch, length))} | ({"attention_mask": mask} if kind == PADDED else {})


def with_ranges(module, inputs):
    # With a named length, PyTorch 2.11 cannot prove its own conditions on grouped heads.
    batch, length = Dim("batch", min=1, max=8), Dim.DYNAMIC(max=64)
    sizes = {name: {0: batch, 1: length} if own.ndim == 2 else {0: batch} for name, own in inputs.items()}
    return torch.export.export(module, (), inputs, dynamic_shapes=sizes)


def error_of(found, expected):
    return float((found.double().cpu() - expected).norm() / expected.norm())


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class OnDevice:
    device: str
    dtype: object

    def moved(self, thing):
        is_whole = torch.is_tensor(thing) and not thing.is_floating_point()
        return copy.deepcopy(thing).to(self.device, None if is_whole else self.dtype)

    def assert_as_close_as_eager(self, found, eager, exact):
        assert error_of(found, exact) <= max(1e-5, 1.5 * error_of(eager, exact))


class Exported(OnDevice):
    arch: str

    def build(self, program):
        return cg.build(cg.torch.to_graph(program), self.arch, tune=False)

    def call(self, model, *inputs, **named):
        given = as_numpy if self.device == "cpu" else lambda own: own
        found = model(*map(given, inputs), **{name: given(own) for name, own in named.items()})
        return {name: torch.as_tensor(own) for name, own in found.items()}

    @pytest.mark.parametrize("name", MODELS)
    def test_a_model_of_transformers_runs_whole(self, name):
        module, (*_, most, pattern) = small_model(name), MODELS[name]
        narrow = copy.deepcopy(module).to(self.dtype)
        example = {
            key: own.to(self.dtype) if own.is_floating_point() else own for key, own in inputs_of(name, 2, 12).items()
        }
        model = self.build(with_ranges(narrow, example))
        assert len(model.steps) <= most and re.search(pattern, " ".join(step.summary for step in model.steps))
        for seed, sizes in enumerate([(1, 2), (3, 9), (8, 64)]):
            if seed == 2:
                model.load_weights((module := small_model(name, seed)).state_dict())
            inputs = inputs_of(name, *sizes)
            given = {key: self.moved(own) for key, own in inputs.items()}
            with torch.no_grad():
                found, eager, exact = self.call(model, **given), self.moved(module)(**given), module(**inputs)
            assert list(found) == list(exact)
            for key in exact:
                self.assert_as_close_as_eager(found[key], eager[key], exact[key])

    @pytest.mark.parametrize("name", MIXTURES)
    def test_a_mixture_of_experts_runs_whole(self, name):
        title, fields, dtype, pattern = MIXTURES[name]
        kind = getattr(pytest.importorskip("transformers"), title)
        torch.manual_seed(0)
        module = randomised(kind(kind.config_class(**ROUTER | fields)))
        narrow = copy.deepcopy(module).to(getattr(torch, dtype))
        model = self.build(with_ranges(narrow, {"input_ids": torch.randint(96, (2, 12))}))
        assert re.search(pattern, " ".join(step.summary for step in model.steps))
        for sizes in [(3, 19), (8, 64)]:
            ids = torch.randint(96, sizes)
            (found,) = model(as_numpy(ids)).values()
            with torch.no_grad():
                results, exact = (torch.tensor(found.astype(np.float32)), narrow(ids)[0]), module(ids)[0]
            # Rounding gives a few tokens other experts. One wrong expert would spoil a quarter of them.
            ours, eager = ((own - exact).norm(dim=-1).quantile(0.9) for own in results)
            assert ours <= 1.5 * eager

    @pytest.mark.parametrize("need_weights", [False, True])
    def test_pytorchs_own_attention_costs_no_copy(self, need_weights):
        def function(self, x):
            tokens_first = self.norm(x.transpose(0, 1))
            mixed = self.attend(tokens_first, tokens_first, tokens_first, need_weights=need_weights)[0]
            return (x.transpose(0, 1) + mixed).transpose(0, 1)

        module = randomised(Function(function, norm=nn.LayerNorm(64), attend=nn.MultiheadAttention(64, 2)))
        sizes = ({0: Dim("batch", min=2, max=8), 1: Dim("length", min=2, max=64)},)
        narrow, x = copy.deepcopy(module).to(self.dtype), torch.randn(3, 20, 64)
        model = self.build(torch.export.export(narrow, (x[:2, :9].to(self.dtype).clone(),), dynamic_shapes=sizes))
        assert [step.kind for step in model.steps] == ["fused", "gemm", "attention", "gemm"]
        with torch.no_grad():
            given = self.moved(x)
            self.assert_as_close_as_eager(self.call(model, given)["output0"], self.moved(module)(given), module(x))

    def test_layers_of_images_keep_their_channels_last(self):
        def convolution(*sizes, **options):
            return nn.Conv2d(*sizes, padding="same", **options)

        layers = [convolution(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1), convolution(16, 16, 3)]
        layers += [nn.GroupNorm(4, 16), nn.SiLU(), convolution(16, 16, 3, groups=16), nn.Upsample(scale_factor=2)]
        layers += [convolution(16, 8, 1), nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AvgPool2d(2)]
        layers += [nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
        module, x = randomised(nn.Sequential(*layers)), torch.randn(3, 8, 12, 20)
        model = self.build(torch.export.export(copy.deepcopy(module).to(self.dtype), (x.to(self.dtype),)))
        assert Counter(step.kind for step in model.steps[:-1]) == {"conv2d": 5, "fused": 6}
        assert not [step for step in model.steps[1:] if step.summary == "transpose"]
        with torch.no_grad():
            given = self.moved(x)
            self.assert_as_close_as_eager(self.call(model, given)["output0"], self.moved(module)(given), module(x))

    def test_the_example_runs_a_model_from_c(self, tmp_path):
        transformers, example = pytest.importorskip("transformers"), ROOT / "examples/classify"
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=9)
        (network := randomised(transformers.ResNetForImageClassification(config))).save_pretrained(tmp_path / "network")
        pixels = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)
        (tmp_path / "picture.ppm").write_bytes(b"P6\n224 224\n255\n" + pixels.tobytes())
        compiler = ["gcc", "-Wall", "-Werror", "-DON_CPU"] if self.device == "cpu" else [find_nvcc().path]
        commands = (
            [sys.executable, example / "export.py", "--model", "network", "--dtype", str(self.dtype)[6:]],
            [sys.executable, ROOT / "cli.py", "build", "classify.pt2", "-o", "out", "--arch", self.arch, "--no-tune"],
            [*compiler, example / "main.c", "-Iout", "-Lout", "-lclassify", "-Xlinker", "-rpath=out"],
            ["./a.out", "out/classify.safetensors", "labels.txt", "picture.ppm"],
        )
        for command in commands:
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
        images = torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).permute(2, 0, 1)[None]
        probabilities, classes = network(images.float()).logits[0].softmax(0).topk(5)
        found = [line.split() for line in done.stdout.splitlines()]
        assert [label for _, label in found] == [f"LABEL_{own}" for own in classes.tolist()]
        assert [float(own) for own, _ in found] == pytest.approx(
            probabilities.tolist(), abs=1e-4 if self.device == "cpu" else 3e-3
        )


@pytest.fixture
def logged(caplog):
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "cutlass_gen"), torch.no_grad():
        yield lambda word: [line for line in caplog.messages if word in line and line.startswith("torch.compile")]


class Compiled(OnDevice):
    def check(self, module, compiled, x):
        with torch.no_grad():
            found, eager = compiled(x), module(x)
        assert (found.dtype, found.stride()) == (eager.dtype, eager.stride())
        torch.testing.assert_close(
            found, eager, rtol=1e-4 if self.device == "cpu" else 1e-2, atol=1e-4 if self.device == "cpu" else 1e-2
        )

    def compiled(self, module, **options):
        module = self.moved(randomised(module))
        return module, torch.compile(module, backend="cutlass_gen", **options)

    @pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
    def test_a_model_of_transformers_runs_whole(self, name, logged):
        module = small_model(name)
        narrow = self.moved(module)
        compiled = torch.compile(narrow, backend="cutlass_gen", dynamic=name == "llama")
        for sizes in [(2, 12), *[(3, 9)] * (name == "llama")]:
            inputs = inputs_of(name, *sizes)
            given = {key: self.moved(own) for key, own in inputs.items()}
            self.assert_as_close_as_eager(compiled(**given)[0], narrow(**given)[0], module(**inputs)[0])
        assert (logged("PyTorch"), len(logged("built"))) == ([], 1)

    def test_sizes_share_builds_and_weights_are_never_stale(self, logged):
        module, compiled = self.compiled(nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)), dynamic=True)
        changes = (
            lambda: module[0].weight.mul_(-1),
            lambda: module[0].weight.data.add_(0.5),
            lambda: setattr(module[2], "bias", nn.Parameter(module[2].bias + 1)),
            lambda: module.load_state_dict(randomised(copy.deepcopy(module), 1).state_dict()),
        )
        for rows, change in zip((3, 15, 40, 64), changes, strict=True):
            change()
            self.check(module, compiled, self.moved(torch.randn(rows, 16)))
        assert len(logged("built")) == 2

    def test_pytorch_runs_what_cannot_be_taken_and_the_log_says_what(self, logged):
        def function(self, x):
            y = self.inner(x.relu()).mT
            return (torch.cummax(y, 0)[0] * 2 + y[y[:, 0] > 0].sum(0) + x.double().sum().to(x.dtype)).mT

        module, compiled = self.compiled(Function(function, inner=nn.Linear(8, 8)))
        self.check(module, compiled, self.moved(torch.randn(8, 5)).mT)
        assert logged("built") and logged("PyTorch runs aten.cummax.default") and logged("no float64 tensors")

    def test_what_needs_gradients_runs_in_pytorch(self, logged):
        module, compiled = self.compiled(nn.Linear(8, 8))
        x = self.moved(torch.randn(4, 8))
        with torch.enable_grad():
            compiled(x).sum().backward()
        torch.testing.assert_close(module.weight.grad, x.sum(0).expand(8, 8))
        assert logged("needs gradients") and not logged("built")

    def test_autocast_is_followed(self, logged):
        module, x = (
            randomised(nn.Sequential(nn.Linear(8, 8), nn.ReLU())).to(self.device),
            torch.randn(4, 8, device=self.device),
        )
        with torch.autocast(self.device, torch.bfloat16):
            torch.testing.assert_close(torch.compile(module, backend="cutlass_gen")(x), module(x), rtol=0.02, atol=0.02)
        assert logged("built")

    def test_changes_in_place_and_views_are_kept(self, logged):
        def function(self, x):
            self.total += x.sum(0)
            y = x.mul_(2) + self.total
            return y, y[1:], y, x.t()

        module, compiled = self.compiled(Function(function, total=torch.zeros(4)))
        twin = copy.deepcopy(module)
        for _ in range(2):
            x = self.moved(torch.randn(13))[1:].view(3, 4)
            expected, found = twin(other := x.clone()), compiled(x)
            torch.testing.assert_close((found, x, module.total), (expected, other, twin.total), rtol=5e-3, atol=5e-3)
            assert found[1].data_ptr() == found[0][1].data_ptr() and found[3].data_ptr() == x.data_ptr()
