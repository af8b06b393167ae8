"""Does a baseline from exact gradient norms lower the variance of a policy gradient, and at what cost?

distilgpt2 with LoRA continues a prompt until its sentence ends, and a program rewards the result. With g_i the gradient
of sample i's log-probability, a group of k samples estimates the policy gradient as the mean of (r_i − b_i) g_i. Each
baseline b_i is a weighted mean of the other samples' rewards, so all are unbiased. They differ in the weights.
"""

import re
import time

import numpy as np
import pandas as pd
import peft
import tokenizers
import torch
import transformers

import exgrad
from experiments import quick

NAME, IGNORED = "distilbert/distilgpt2", -100
PROMPTS = (
    "The company said it",
    "On Monday, police",
    "My grandmother used to",
    "The price of oil",
    "In the second half",
    "Researchers have found that",
    "The best way to",
    "She opened the door",
    "The new phone has",
    "According to the report",
    "When I was young",
    "The city council voted",
)
REWARDS = {
    "ends": lambda text: text.rstrip().endswith("."),  # which goes with the length, and so with the norm
    "digit": lambda text: re.search(r"\d", text) is not None,
}
GROUP_SIZES = 4, 16
NEW_TOKENS = 16
SAMPLES = quick.either(96, 32)


def pretrained():
    if not quick.ON:
        return transformers.AutoModelForCausalLM.from_pretrained(
            NAME
        ), transformers.AutoTokenizer.from_pretrained(NAME)
    words = ["<end>", ".", "1", *"abcdefghijklmnopq"]
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(20), strict=True)), "a"))
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table, eos_token="<end>")
    return transformers.GPT2LMHeadModel(config), tokenizer


class Policy:
    def __init__(self):
        torch.manual_seed(0)
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        model, self.tokenizer = pretrained()
        self.model = peft.get_peft_model(model, adapter).eval()

    def sample(self, prompt, count):
        """Token ids, labels for the continuations alone, and their texts."""
        start, end = self.tokenizer(prompt, return_tensors="pt"), self.tokenizer.eos_token_id
        stops = [end, self.tokenizer.convert_tokens_to_ids(".")]
        ids = self.model.generate(
            start["input_ids"],
            attention_mask=start["attention_mask"],
            do_sample=True,
            top_k=0,  # the baselines are unbiased only for samples of the policy itself
            num_return_sequences=count,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=stops,
            pad_token_id=end,
        )
        is_new = torch.arange(ids.shape[1]) >= start["input_ids"].shape[1]
        is_stop = torch.isin(ids, torch.tensor(stops)) & is_new
        labels = ids.where(is_new & (is_stop.cumsum(1) - is_stop.long() == 0), IGNORED)
        return ids, labels, [self.tokenizer.decode(row[row != IGNORED]) for row in labels]

    def score(self, ids, labels):
        """Each continuation's log-probability, and the logits."""
        logits = self.model(ids).logits
        return -exgrad.losses.causal_lm(logits, labels, reduction="sum"), logits


def logit_proxy(logits, labels):
    """The squared norm of the gradient by the logits: Σ_t 1 − 2 p_t(y_t) + ‖p_t‖²."""
    probabilities, following = logits.detach()[:, :-1].softmax(2), labels[:, 1:]
    chosen = probabilities.gather(2, following.clamp_min(0)[..., None])[..., 0]
    squares = 1 - 2 * chosen + torch.linalg.vector_norm(probabilities, dim=2).square()
    return (squares * (following != IGNORED)).sum(1)


def advantages(rewards, weights):
    """Each reward less the weighted mean of the others', along the last axis."""
    others = weights[..., None, :] * (1 - torch.eye(weights.shape[-1]))
    return rewards - (others * rewards[..., None, :]).sum(-1) / others.sum(-1).clamp_min(1e-30)


def rewards_of(texts, reward):
    return torch.tensor([float(REWARDS[reward](text)) for text in texts])


def policy_gradient(policy, ids, labels, rewards, baseline):
    """One group's estimate, the way a training loop would take it."""
    scores, logits = policy.score(ids, labels)
    parameters = [parameter for parameter in policy.model.parameters() if parameter.requires_grad]
    if baseline == "exact":
        g = exgrad.gradients(scores, parameters)
        return g.sum(advantages(rewards, g.norms().square()) / len(rewards))
    weights = logit_proxy(logits, labels) if baseline == "proxy" else torch.ones_like(rewards)
    return torch.autograd.grad((advantages(rewards, weights) * scores).mean(), parameters)


def pool_of(policy, prompt, count):
    """Many samples for one prompt: the Gram matrix of their g_i, each baseline's weights, and the texts."""
    ids, labels, texts = policy.sample(prompt, count)
    rows, proxies = [], []
    for some_ids, some_labels in zip(ids.split(32), labels.split(32), strict=True):
        scores, logits = policy.score(some_ids, some_labels)
        rows.append(exgrad.gradients(scores, policy.model).flat().double())
        proxies.append(logit_proxy(logits, some_labels))
    gram = torch.cat(rows) @ torch.cat(rows).T
    weights = {
        "mean": torch.ones(count),
        "length": (labels != IGNORED).sum(1),
        "proxy": torch.cat(proxies),
        "exact": gram.diagonal(),
    }
    return gram, {name: weight.double() for name, weight in weights.items()}, texts


def variances(gram, weights, rewards, size, draws=20_000):
    """Half the mean squared distance between the estimates of two disjoint groups, which is unbiased."""
    groups = torch.rand(draws, len(gram), generator=torch.Generator().manual_seed(0)).argsort(1)[
        :, : 2 * size
    ]
    groups, signs = groups.view(draws, 2, size), torch.tensor([[1.0], [-1.0]])

    def of(coefficients):
        difference = gram.new_zeros(draws, len(gram))
        difference.scatter_(1, groups.flatten(1), (signs * coefficients).flatten(1) / size)
        return ((difference @ gram) * difference).sum(1).mean().item() / 2

    found = {name: of(advantages(rewards[groups], weight[groups])) for name, weight in weights.items()}
    return {"none": of(rewards[groups]), **found}


def compare(pools, reward):
    """Rows of a table: each baseline's variance over the mean baseline's, with a bootstrap error over the prompts."""
    rewards = [rewards_of(texts, reward).double() for _, _, texts in pools]
    correlation = np.mean([np.corrcoef(weights["proxy"], weights["exact"])[0, 1] for _, weights, _ in pools])
    resampled = np.random.default_rng(0).integers(len(pools), size=(2000, len(pools)))
    for size in GROUP_SIZES:
        table = pd.DataFrame([variances(*pool[:2], r, size) for pool, r in zip(pools, rewards, strict=True)])
        row = {"reward": reward, "rate": f"{torch.cat(rewards).mean():.2f}", "group": size}
        for name in table.columns.drop("mean"):
            ratios = table[name].to_numpy()[resampled].sum(1) / table["mean"].to_numpy()[resampled].sum(1)
            row[name] = f"{table[name].sum() / table['mean'].sum():.3f} ± {ratios.std():.3f}"
        yield row | {"proxy's correlation": f"{correlation:.2f}"}


def cost():
    """CPU seconds for a group of 16, forward pass included."""
    policy = Policy()
    seconds = {name: [] for name in ("sampling", "mean", "proxy", "exact", "exact, a sample at a time")}

    def timed(name, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        seconds[name].append(time.process_time() - start)
        return result

    def one_by_one(ids, labels):
        parameters = [parameter for parameter in policy.model.parameters() if parameter.requires_grad]
        for row, length in enumerate((labels != IGNORED).cumsum(1).argmax(1) + 1):
            scores, _ = policy.score(ids[row, None, :length], labels[row, None, :length])
            torch.autograd.grad(scores, parameters)

    for prompt in PROMPTS[: quick.either(5, 1)]:
        ids, labels, texts = timed("sampling", policy.sample, prompt, 16)
        for baseline in "mean", "proxy", "exact":
            timed(baseline, policy_gradient, policy, ids, labels, rewards_of(texts, "ends"), baseline)
        timed("exact, a sample at a time", one_by_one, ids, labels)
    medians = pd.DataFrame(seconds).median()
    print(pd.DataFrame({"seconds": medians, "against the mean's": medians / medians["mean"]}).round(2))


def variance():
    policy = Policy()
    pools = [pool_of(policy, prompt, SAMPLES) for prompt in quick.either(PROMPTS, PROMPTS[:1])]
    print(pd.DataFrame([row for reward in REWARDS for row in compare(pools, reward)]).to_string(index=False))


if __name__ == "__main__":
    torch.set_num_threads(1)
    quick.run_parts(__doc__, {"variance": variance, "cost": cost})
