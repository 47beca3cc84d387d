"""Answers a prompt with a Llama or Qwen checkpoint, choosing the likeliest token each time.

python -m examples.generate "Why is the sky blue?" --save out  # --arch cpu --dtype float32
nvcc examples/generate/main.c -Iout -Lout -ltext -Xlinker -rpath=out -o generate  # cc -DON_CPU
./generate out/text.safetensors out/vocabulary.bin 100 $(cat out/prompt.txt)
"""

import argparse
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import cutlass_gen as cg
from examples.generate import decoder
from examples.generate.checkpoint import Checkpoint

_STEPS_UNWATCHED = 8  # The host reads the tokens only after so many, so that the GPU seldom waits for it.


def build(checkpoint: Checkpoint, capacity: int, longest_prompt: int, batch: int = 1, **options: Any) -> Any:
    count = cg.Dim("count", 1, min(capacity, longest_prompt))
    graphs = [decoder.prefill(checkpoint, batch, capacity, count), decoder.decode(checkpoint, batch, capacity)]
    return cg.build(graphs, name="text", **options)


class Generator:
    def __init__(self, module: Any, checkpoint: Checkpoint, capacity: int, batch: int = 1) -> None:
        self._module, self._capacity, self._on_cpu = module, capacity, module.arch == "cpu"
        types = decoder.state_types(checkpoint, batch, capacity)
        self.state = {name: self._array(0, *own) for name, own in types.items()}
        self.logits = self._array(0, (batch, checkpoint.config.vocab_size), "float32")
        self.step: Callable[[], object] = functools.partial(module["decode"], **self.state, out={"logits": self.logits})
        if not self._on_cpu:
            self.step()  # The first call copies the weights to the GPU, which a capture cannot hold.
            with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
                self.step()
            self.step = captured.replay

    def _array(self, values: Any, shape: Sequence[int], dtype: str) -> Any:
        if self._on_cpu:
            return np.full(shape, values, dtype)
        return torch.tensor(values, dtype=getattr(torch, dtype), device="cuda").expand(*shape).contiguous()

    def start(self, prompt: Sequence[int], sequence: int = 0) -> Any:
        """Gives the logits of the first new token."""
        batch, vocabulary = self.logits.shape
        if not 0 <= sequence < batch:
            raise ValueError(f"sequence {sequence} is outside the batch of {batch}")
        if unknown := [token for token in prompt if not 0 <= token < vocabulary]:
            raise ValueError(f"token {unknown[0]} is outside the model's vocabulary of {vocabulary}")
        inputs = {
            "prompt": self._array(prompt, [len(prompt)], "int32"),
            "sequence": self._array(sequence, [1], "int32"),
        }
        return self._module["prefill"](**self.state, **inputs)["logits"]

    def answer(self, prompt: Sequence[int], most: int, ends: Collection[int] = ()) -> Iterator[int]:
        if not torch.as_tensor(self.start(prompt)).isfinite().all():
            raise ValueError("the logits are not finite; a model that overflows float16 needs bfloat16")
        read, last = len(prompt), min(len(prompt) + most, self._capacity + 1)
        while read < last:
            for _ in range(_STEPS_UNWATCHED):
                self.step()
            for token in self.state["tokens"][0, read : min(last, int(self.state["lengths"][0]))].tolist():
                if token in ends:
                    return
                read += 1
                yield token


def _token_bytes(tokenizer: Any, count: int) -> Iterator[bytes]:
    """A token may hold part of a character, so its text would not do."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    is_by_byte = "Ġ" in tokenizer.get_vocab()
    for token in (own or "" for own in tokenizer.convert_ids_to_tokens(range(count))):
        if is_by_byte and byte_of.keys() >= set(token):
            yield bytes(map(byte_of.__getitem__, token))
        else:  # SentencePiece's, or one that was added.
            yield bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.replace("▁", " ").encode()


def save_for_c(folder: Path, checkpoint: Checkpoint, capacity: int, tokenizer: Any, prompt: Sequence[int]) -> None:
    """What main.c needs beside the module."""
    vocabulary, (shape, dtype) = checkpoint.config.vocab_size, decoder.state_types(checkpoint, 1, capacity)["keys"]
    pieces = _token_bytes(tokenizer, vocabulary)
    (folder / "vocabulary.bin").write_bytes(b"".join(len(own).to_bytes(4, "little") + own for own in pieces))
    (folder / "prompt.txt").write_text(" ".join(map(str, prompt)))
    sizes = {"CAPACITY": capacity, "CACHE_BYTES": math.prod(shape) * getattr(torch, dtype).itemsize}
    sizes |= {"VOCABULARY": vocabulary, "END_TOKENS": ", ".join(map(str, [*checkpoint.ends, -1]))}
    (folder / "sizes.h").write_text("".join(f"#define {name} {value}\n" for name, value in sizes.items()))


def run(options: argparse.Namespace) -> None:
    checkpoint = Checkpoint.read(options.model, options.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    checkpoint.ends |= {tokenizer.eos_token_id} - {None}
    messages = [{"role": "user", "content": options.prompt}]
    chat = functools.partial(tokenizer.apply_chat_template, messages, add_generation_prompt=True)
    prompt = (chat() if tokenizer.chat_template else tokenizer(options.prompt))["input_ids"]
    if not 0 < len(prompt) <= min(options.longest_prompt, options.capacity):
        raise ValueError(f"the prompt has {len(prompt)} tokens; it needs from 1 to --longest-prompt and --capacity")
    module = build(checkpoint, options.capacity, options.longest_prompt, arch=options.arch, tune=not options.no_tune)
    if options.save:
        module.save(options.save)
        save_for_c(options.save, checkpoint, options.capacity, tokenizer, prompt)
    if module.arch != "cpu" and not torch.cuda.is_available():
        raise ValueError("the module is built, but PyTorch sees no GPU to run it on; --arch cpu needs none")
    generator = Generator(module, checkpoint, options.capacity)
    print(tokenizer.decode(list(generator.answer(prompt, options.tokens, checkpoint.ends))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    parser.add_argument("--dtype", default="bfloat16", choices=("float16", "bfloat16", "float32"))
    parser.add_argument("--arch", help="cpu, or by default the GPU present")
    parser.add_argument("--tokens", type=int, default=100, help="the most to add")
    parser.add_argument("--capacity", type=int, default=2048, help="tokens in the cache")
    parser.add_argument("--longest-prompt", type=int, default=512, help="in tokens")
    parser.add_argument("--no-tune", action="store_true")
    parser.add_argument("--save", type=Path, help="a folder for the module, and for what main.c needs")
    try:
        run(parser.parse_args())
    except (OSError, ValueError, cg.Error) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
