import pytest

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
    print(name, gap, where)
    assert gap < 1e-5, where
