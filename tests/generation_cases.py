"""examples/generate against transformers. These run on the CPU and on the GPU."""

import copy
import subprocess

import numpy as np
import pytest

from cutlass_gen.toolchain.discovery import find_nvcc
from tests.support import ROOT, run_python

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from examples.generate.__main__ import Generator, build  # noqa: E402
from examples.generate.checkpoint import Checkpoint  # noqa: E402
from tests.model_cases import randomised  # noqa: E402

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 300}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 16
FAMILIES = {"llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA_3}, "qwen2": {}, "qwen3": {"head_dim": 64}}
PROMPTS = ([5, 7, 11, 200, 3, 3, 299], [8], list(range(20, 39)))


def small_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **copy.deepcopy(FAMILIES[family]))
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def packed_in_words(values, order=range(8)):
    """Along the last axis."""
    eights = values.reshape(len(values), -1, 8)[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def quantised(weight, method):
    """A layer's tensors in a checkpoint, and the weights that those stand for."""
    n, k = weight.shape
    if method == "fp8":
        blocks = weight.reshape(n // 128, 128, k // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).to(torch.float8_e4m3fn)
        return {"weight": values.reshape(n, k), "weight_scale_inv": scales[:, 0, :, 0]}, (
            values.float() * scales
        ).reshape(n, k)
    groups = weight.reshape(n, k // 64, 64)
    scales, zeros = (groups.abs().amax(-1, keepdim=True) / 7).half(), torch.randint(7, 10, (n, k // 64, 1))
    values = ((groups / scales).round().long() + zeros).clamp(0, 15)
    exact, values, scales, zeros = (
        ((values - zeros) * scales.float()).reshape(n, k),
        values.reshape(n, k),
        scales[..., 0],
        zeros[..., 0],
    )
    if method == "gptq":
        return {"qweight": packed_in_words(values).T, "qzeros": packed_in_words(zeros.T - 1), "scales": scales.T}, exact
    if method == "awq":
        words = (packed_in_words(own.T, (0, 2, 4, 6, 1, 3, 5, 7)) for own in (values, zeros))
        return dict(zip(("qweight", "qzeros", "scales"), (*words, scales.T), strict=True)), exact
    tensors = {"weight_packed": packed_in_words(values), "weight_zero_point": packed_in_words(zeros.T).T}
    return tensors | {"weight_scale": scales, "weight_shape": torch.tensor([n, k])}, exact


def distance(found, expected):
    return float((torch.as_tensor(found).float().cpu() - expected).norm() / expected.norm())


class Generation:
    arch: str
    dtype: str

    def logits_and_tokens(self, checkpoint, prompts, steps, capacity=32):
        """For each sequence, the logits of each new token."""
        module = build(checkpoint, capacity, max(map(len, prompts)), len(prompts), arch=self.arch, tune=False)
        generator = Generator(module, checkpoint, capacity, len(prompts))
        firsts = [torch.as_tensor(generator.start(prompt, place))[0].cpu() for place, prompt in enumerate(prompts)]
        logits = [torch.stack(firsts)]
        for _ in range(steps):
            generator.step()
            logits.append(torch.as_tensor(generator.logits).cpu().clone())
        tokens, lengths = (generator.state[name].tolist() for name in ("tokens", "lengths"))
        return torch.stack(logits, 1), [own[:length] for own, length in zip(tokens, lengths, strict=True)]

    def assert_follows(self, model, checkpoint, prompts, tolerance):
        logits, texts = self.logits_and_tokens(checkpoint, prompts, steps=16)
        for prompt, text, found in zip(prompts, texts, logits, strict=True):
            assert len(text) == min(len(prompt) + 17, 33)
            with torch.no_grad():
                expected = model(torch.tensor([text[:-1]])).logits[0, len(prompt) - 1 :]
            assert text == prompt + found[: len(expected)].argmax(-1).tolist()
            assert distance(found[: len(expected)], expected) < tolerance

    @pytest.mark.parametrize(("family", "batch"), [("llama", 1), ("qwen2", 2), ("qwen3", 3)])
    def test_each_sequence_follows_transformers_until_its_cache_is_full(self, family, batch):
        model = small_model(family)
        checkpoint = Checkpoint(model.config, dict(model.named_parameters()), self.dtype)
        self.assert_follows(model, checkpoint, PROMPTS[:batch], 1e-5 if self.dtype == "float32" else 4e-3)

    @pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "fp8"])
    def test_quantised_checkpoints(self, method):
        model, tensors = small_model("qwen3"), {}
        for name, tensor in model.state_dict().items():
            own, exact = quantised(tensor, method) if name.endswith("_proj.weight") else ({"weight": tensor}, tensor)
            tensors |= {name.replace("weight", key): value for key, value in own.items()}
            tensor.copy_(exact)
        config = copy.deepcopy(model.config)
        config.quantization_config = {"quant_method": method}
        self.assert_follows(
            model, Checkpoint(config, tensors, "float16"), PROMPTS[:1], 0.15 if method == "fp8" else 4e-3
        )

    def real_model(self):
        try:
            return transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype="float32")
        except OSError as error:
            pytest.skip(f"needs {REAL_MODEL}: {error}")

    def assert_python_and_c_answer(self, model, folder, name, dtype, count):
        tokenizer, question = transformers.AutoTokenizer.from_pretrained(name), "Où est la tour Eiffel ?"
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        tokens = model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=count, do_sample=False)
        expected = tokenizer.decode(tokens[0, len(prompt["input_ids"]) :], skip_special_tokens=True) + "\n"
        options = ("--model", name, "--arch", self.arch, "--dtype", dtype, "--tokens", count, "--capacity", 128)
        done = run_python("-m", "examples.generate", question, *options, "--no-tune", "--save", folder)
        assert done.stdout == expected, done.stderr
        compiler = ["gcc", "-Wall", "-Werror", "-DON_CPU"] if self.arch == "cpu" else [find_nvcc().path]
        command = [*compiler, ROOT / "examples/generate/main.c", "-I.", "-L.", "-ltext", "-Xlinker", "-rpath=."]
        subprocess.run(command, cwd=folder, check=True)
        words = [
            "./a.out",
            "text.safetensors",
            "vocabulary.bin",
            str(count),
            *(folder / "prompt.txt").read_text().split(),
        ]
        assert subprocess.check_output(words, cwd=folder, text=True) == expected

    def test_a_real_model_gives_the_tokens_of_transformers_from_python_and_from_c(self, tmp_path):
        self.assert_python_and_c_answer(self.real_model(), tmp_path, REAL_MODEL, "float32", count=16)

    def assert_as_close_as_pytorch(self, model, checkpoint, prompt):
        (found,), (text,) = self.logits_and_tokens(checkpoint, [prompt], steps=12)
        with torch.no_grad():
            exact = model(torch.tensor([text[:-1]])).logits[0, len(prompt) - 1 :]
            narrow = model.to(getattr(torch, checkpoint.dtype))(torch.tensor([text[:-1]])).logits[0, len(prompt) - 1 :]
        print(f"distance from float32: {distance(found, exact):.2e}; PyTorch's: {distance(narrow, exact):.2e}")
        assert distance(found, exact) < 1.1 * distance(narrow, exact) and np.isfinite(found.numpy()).all()
