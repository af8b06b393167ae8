"""Any Hugging Face architecture, shrunk to a few thousand parameters and otherwise as its defaults have it."""

import torch
import transformers

WORDS, WIDTH = 96, 32
_SIZES = {
    WORDS: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "d_embed attention_hidden_size projection_dim proj_dim lru_width output_hidden_size",
    48: "intermediate_size ffn_dim d_ff dff d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp max_position_embeddings n_positions max_seq_len",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    8: "head_dim d_kv d_head v_head_dim state_size mamba_d_state linear_key_head_dim linear_value_head_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts moe_num_experts qk_rope_head_dim "
    "qk_nope_head_dim rotary_dim sliding_window linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_experts_per_tok eos_token_id sep_token_id",
    1: "bos_token_id cls_token_id decoder_start_token_id n_group topk_group first_k_dense_replace",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def sizes_for(default, changes):
    """The keywords that shrink this configuration. A dict among ``changes`` goes to the part with that name."""
    known = vars(default)
    sizes = {
        name: size
        for name, size in SIZES.items()
        if name in known and not isinstance(known[name], list | tuple)
    }
    parts = {
        name: {"model_type": part.model_type} | sizes_for(part, changes.get(name, {}))
        for name, part in known.items()
        if isinstance(part, transformers.PreTrainedConfig)
    }
    return sizes | changes | parts


def create(architecture, **changes):
    kind = getattr(transformers, architecture)
    config = kind.config_class(**sizes_for(kind.config_class(), changes))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in kind(config).parameters())
    assert size < 3e7, f"{architecture} still has {size} parameters"
    model = kind(config)
    with torch.no_grad():  # many start with zeros or tiny weights, which would hide whole branches
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.train()
