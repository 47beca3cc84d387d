import pytest

from tests import generation_cases
from tests.generation_cases import PROMPTS, REAL_MODEL, Checkpoint, small_model


class TestGeneration(generation_cases.Generation):
    arch, dtype = "sm_90a", "float16"

    @pytest.mark.parametrize("name", ["qwen3", REAL_MODEL])
    def test_16_bit_logits_are_as_close_to_float32_as_those_of_pytorch(self, name):
        model = self.real_model() if name == REAL_MODEL else small_model(name)
        checkpoint = Checkpoint(model.config, dict(model.named_parameters()), "bfloat16")
        self.assert_as_close_as_pytorch(model, checkpoint, PROMPTS[2])
