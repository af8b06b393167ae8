"""Pretrained Transformers, each with a batch: ``(model, inputs, labels)``. They are downloaded on first use."""

import torch
from torch import nn
from torch.nn import functional as F

from experiments.texts import sentences


class Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        return self.network(tokens, use_cache=False).logits


def distilgpt2(adapted=False):
    """Four stretches of 32 tokens from Python's language reference. ``adapted`` adds LoRA of rank 8 to attention."""
    import transformers

    name = "distilbert/distilgpt2"
    network = transformers.AutoModelForCausalLM.from_pretrained(name)
    if adapted:
        import peft

        torch.manual_seed(0)
        network = peft.get_peft_model(
            network, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(sentences()[:20]))["input_ids"]
    rows = torch.tensor(tokens[: 4 * 33]).view(4, 33)
    return Logits(network).eval(), rows[:, :-1], rows[:, 1:]


class Block(nn.Module):
    def __init__(self, width=192):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, hidden):
        heads = self.attn.qkv(self.norm1(hidden)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.attn.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return hidden + self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(hidden))))


class VisionTransformer(nn.Module):
    """ViT-tiny, with the names of timm's checkpoint."""

    def __init__(self, width=192):
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, 16, 16)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 197, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(12)))
        self.norm, self.head = nn.LayerNorm(width, 1e-6), nn.Linear(width, 1000)

    def forward(self, images):
        patches = self.patch_embed.proj(images).flatten(2).mT
        hidden = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.pos_embed
        return self.head(self.norm(self.blocks(hidden))[:, 0])


def vit_tiny():
    """scikit-learn's two sample photographs, labelled by the model's own best guess."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from sklearn.datasets import load_sample_images

    model = VisionTransformer().eval()
    path = hf_hub_download("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "model.safetensors")
    model.load_state_dict(load_file(path))
    photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(
        0, 3, 1, 2
    )
    images = F.interpolate(
        photographs[..., 106:533] / 127.5 - 1, 224, mode="bicubic", antialias=True
    ).contiguous()
    return model, images, model(images).argmax(1)
