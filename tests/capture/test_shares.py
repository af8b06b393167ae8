"""Tokens' shares against hooks on the layers, and packed documents against the loop."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, count_passes
from tests.zoo import CASES, Path, select

SIZES = {
    **{"vocab_size": 13, "hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
EXPERTS = {"num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "GPT2LMHeadModel": {},
    "LlamaForCausalLM": {"num_key_value_heads": 1},
    "Qwen3ForCausalLM": {"num_key_value_heads": 2, "head_dim": 6},
    "GPTNeoXForCausalLM": {"rotary_pct": 1.0},
    "Gemma2ForCausalLM": {"num_key_value_heads": 1, "head_dim": 6},
    "MixtralForCausalLM": EXPERTS,
    "BertForMaskedLM": {},
    "MambaForCausalLM": {"state_size": 3},
}
N, T = 2, 6  # as long as a head is wide


def build(name, attention, **changes):
    torch.manual_seed(0)
    architecture = getattr(transformers, name)
    config = architecture.config_class(**SIZES | FAMILIES[name] | changes, initializer_range=0.3)
    if name not in ("MambaForCausalLM", "Gemma2ForCausalLM"):  # these have no choice
        config._attn_implementation = attention
    return architecture(config)


def shares_by_hooks(model, run):
    """For each linear layer that takes (N, T, width): δ_t x_tᵀ, where δ is that of the summed loss."""
    seen = {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | transformers.Conv1D) and layer.weight.requires_grad:
            layer.register_forward_hook(lambda layer, x, y, name=name: seen.update({name: (layer, x[0], y)}))
    losses, found = run(), {}
    for name, (layer, x, y) in seen.items():
        if x.shape[:2] == (N, T) and layer is not model.get_output_embeddings():
            (delta,) = torch.autograd.grad(losses.sum(), y, retain_graph=True)
            outer = torch.einsum("nto,nti->ntoi", delta, x.detach()).flatten(0, 1)
            found[f"{name}.weight"] = outer if isinstance(layer, nn.Linear) else outer.mT
    return losses, found


def token_losses(model):
    ids = torch.randint(3, 13, (N, T))
    loss = exgrad.losses.tokens if "Masked" in type(model).__name__ else exgrad.losses.causal_lm
    return loss(model(ids).logits, ids, reduction="none").flatten()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_shares_take_one_pass(name, attention):
    model = build(name, attention)
    losses, expected = shares_by_hooks(model, lambda: token_losses(model))
    parameters, passes = oracle.parameters_of(model), count_passes(losses)
    g = exgrad.gradients(losses, model, mixing="shares", strict=True)
    assert len(passes) == 1 and expected
    assert "Mamba" in name or "are held" not in g.explain()
    stack = g.stack()
    oracle.assert_close({name: stack[name] for name in expected}, expected, 1e-4)
    with exgrad.stream(losses, model, mixing="shares") as streamed:
        norms = streamed.norms()
        losses.sum().backward()
    assert len(passes) == 2 + ("Mamba" in name)  # its padded rows, which nobody owns, might need the loop
    oracle.assert_close(norms.result(), oracle.flatten(stack).norm(dim=1), 1e-4)
    oracle.assert_close(g.sum(), {name: p.grad for name, p in parameters.items()}, 1e-4, scale=1e-2)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("trained", ["k_proj", "v_proj"])
def test_shares_of_keys_or_values_alone(trained, attention):
    model = build("LlamaForCausalLM", attention)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    losses, expected = shares_by_hooks(model, lambda: token_losses(model))
    oracle.assert_close(exgrad.grad(losses, model, mixing="shares", strict=True), expected, 1e-4)


@pytest.mark.parametrize(("towers", "width"), [(1, 3), (2, 3), (2, 5)])
def test_shares_of_a_contrastive_loss(towers, width):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, width) for _ in range(towers)]).double()
    left, right = model[0](torch.randn(5, 4).double()).tanh(), model[-1](torch.randn(5, 4).double()).tanh()
    losses = F.cross_entropy(left @ right.T, torch.arange(5), reduction="none")
    by_left, by_right = torch.autograd.grad(losses.sum(), [left, right], retain_graph=True)
    expected = oracle.loop((left * by_left + right * by_right).sum(1), model)
    oracle.assert_close(exgrad.grad(losses, model, mixing="shares", strict=True), expected, 1e-9)


@pytest.mark.parametrize("name", select(lambda case: case.path is Path.FAST))
def test_where_examples_do_not_mix_shares_and_groups_are_those_of_the_loop(name, device):
    case = CASES[name]
    model, losses, _ = case.build(5, case.dtypes[0], device)
    flat = oracle.flatten(oracle.loop(losses, model))
    tolerance = oracle.FIRST_ORDER[case.rounds_to or flat.dtype]
    with any_speed():
        g = exgrad.gradients(losses, model, mixing="shares")
    oracle.assert_close(g.flat(), flat, tolerance, "shares")
    sums = flat.new_zeros(4, flat.shape[1]).index_add(0, torch.tensor([2, 0, 2, 2, 0], device=device), flat)
    groups = g.group([2, 0, 2, 2, 0], 4)
    oracle.assert_close(groups.flat(), sums, tolerance, "groups")
    oracle.assert_close(groups.norms(), sums.norm(dim=1), tolerance, "norms of groups")


@pytest.mark.parametrize("index", [[0, 1], [0.0, 1.0, 2.0], [0, -1, 1], [0, 1, 5]])
def test_bad_groups_are_refused(index):
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(exgrad.ExgradError, match="index"):
        exgrad.gradients(weight.exp(), weight).group(index, 3)


def packed_losses(model, masked):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]])
    ids = torch.randint(3, 13, positions.shape)
    logits = model(ids, position_ids=positions if masked else None, use_cache=False).logits
    return exgrad.losses.causal_lm(logits, ids, position_ids=positions)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("masked", [True, False])
def test_packed_documents_take_one_pass_only_if_a_mask_keeps_them_apart(name, attention, masked):
    model = build(name, attention)
    losses = packed_losses(model, masked)
    expected, passes = oracle.loop(losses, model), count_passes(losses)
    with any_speed():
        g = exgrad.gradients(losses, model)
    oracle.assert_close(g.stack(), expected, 1e-4)
    oracle.assert_close(g.norms(), oracle.flatten(expected).norm(dim=1), 1e-4)
    assert (len(passes) == 1) == masked
