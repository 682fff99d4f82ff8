import pytest

from ffn_lab.errors import InputError
from ffn_lab.models import builder
from tests.models.plugged import TEXT, config
from tests.torch_blocks import published  # noqa: F401
from tests.torch_blocks.translated import largest_gap

pytestmark = pytest.mark.slow
NAMES = ("hf_llama", "hf_gpt2", "hf_gemma", "timm_mlp", "timm_glu", "pkm", "torch_kan")


@pytest.mark.parametrize("name", NAMES)
def test_a_published_block_matches_pytorch_in_outputs_and_gradients(name):
    core = builder.build_core(config(name, width=48).model, TEXT, seed=0)
    gap, where = largest_gap(builder.feedforwards(core)[0].branch)
    assert gap < 1e-5, where


def test_a_librarys_own_refusal_comes_with_the_sizes_and_its_line():
    with pytest.raises(
        InputError, match=r"(?s)GluMlp\(16, 17\) cannot be made.*mlp\.py, line \d+: "
    ):
        builder.build_core(config("timm_glu", expansion=17 / 16).model, TEXT)
