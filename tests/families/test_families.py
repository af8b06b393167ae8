"""A dozen model families, chosen for their different tricks. `tests/sweeps/families.py` runs them all."""

import pytest

from tests.families import adapters, graphs, hugging_face, trial

FAMILIES = hugging_face.FAMILIES | adapters.FAMILIES | graphs.FAMILIES
TRICKS = {
    "LlamaForSequenceClassification": "picks each text's last token",
    "Phi3ForCausalLM": "concatenates an empty part",
    "MixtralForCausalLM": "sorts tokens by expert",
    "PhimoeForCausalLM": "routes through an autograd.Function",
    "Llama4ForCausalLM": "rotates complex numbers",
    "SwitchTransformersForConditionalGeneration": "routes by masks, in an encoder and a decoder",
    "MambaForCausalLM": "scans a state",
    "LongformerForSequenceClassification": "assigns into strided windows",
    "SwinForImageClassification": "folds windows into the batch",
    "Wav2Vec2ForCTC": "writes a parameter over masked frames",
    "CLIPModel": "has two towers",
    "LlavaForConditionalGeneration": "scatters pictures among tokens",
    "DoRA": "rescales an adapted weight",
    "GAT": "takes a softmax over edges",
    "GCN by a sparse matrix": "multiplies by the batch's adjacency",
}


@pytest.mark.parametrize("name", TRICKS)
def test_a_family_matches_the_loop_in_one_pass(name):
    assert trial.run(FAMILIES[name]) == (1, [])
