"""Hugging Face's families, in training mode, with dropout and all else that their defaults turn on."""

from functools import partial

from tests.families import tasks
from tests.families.tiny import create

FAMILIES = {}


def build(task, architecture, changes):
    model = create(architecture, **changes)
    return model, task(model)


def add(task, suffix, names, **changes):
    for name in names.split():
        FAMILIES[name + suffix] = partial(build, task, name + suffix, changes)


decoder = partial(add, tasks.causal_lm, "ForCausalLM")
decoder(
    "Llama Mistral Qwen2 Qwen3 Gemma Gemma2 Gemma3 Phi Phi3 OPT Bloom Falcon GPTJ GPTNeoX GPTBigCode CodeGen"
)
decoder(
    "Mpt StableLm Starcoder2 Olmo Olmo2 Cohere Granite Glm4 SmolLM3 Persimmon XGLM BioGpt Nemotron DiffLlama"
)
decoder("GPTNeo", attention_types=[[["global", "local"], 1]], window_size=4)
add(tasks.causal_lm, "LMHeadModel", "GPT2 CTRL")

decoder("Mixtral Qwen2Moe Qwen3Moe Olmoe GraniteMoe Phimoe GptOss JetMoe Llama4 Glm4Moe")
decoder("DeepseekV2 DeepseekV3", head_dim=4)

decoder("Mamba FalconMamba Rwkv")
decoder("Mamba2", num_heads=8, n_groups=1, chunk_size=4)
decoder("Jamba", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False)
decoder("RecurrentGemma", num_hidden_layers=3)
decoder("Qwen3Next", layer_types=["linear_attention", "full_attention"])
decoder("Lfm2", full_attn_idxs=[1])

classifier = partial(add, tasks.text_classes, "ForSequenceClassification")
classifier(
    "Llama GPT2 Qwen3 Mixtral Bart Bert Roberta DistilBert Albert Electra ModernBert ConvBert FNet RoFormer"
)
classifier("T5", decoder_start_token_id=1)
classifier("XLNet MPNet XLM Nystromformer")
classifier("Deberta DebertaV2", relative_attention=True, pos_att_type=["p2c", "c2p"])
classifier("Longformer", attention_window=4)
classifier("Funnel", block_sizes=[1, 1])
add(tasks.masked_lm, "ForMaskedLM", "Bert ModernBert Esm")

encoder_decoder = partial(add, tasks.translation, "ForConditionalGeneration", decoder_start_token_id=1)
encoder_decoder("T5 MT5 Bart MBart Pegasus Blenderbot M2M100 T5Gemma")
encoder_decoder("LongT5", encoder_attention_type="transient-global", local_radius=2, global_block_size=2)
encoder_decoder("LED", attention_window=4)
encoder_decoder("SwitchTransformers", num_sparse_encoder_layers=1, num_sparse_decoder_layers=1)
add(tasks.translation, "MTModel", "Marian")

PATCHES = {"image_size": 32, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
vision = partial(add, tasks.picture_classes, "ForImageClassification")
vision("ViT DeiT Dinov2 IJepa", **PATCHES)
vision("Beit", **PATCHES, use_relative_position_bias=True)
vision("Swin Swinv2", image_size=32, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=2)
vision("ConvNext ConvNextV2", **STAGES, num_stages=2)
vision("ResNet RegNet", **STAGES)
vision("Bit", hidden_sizes=[32, 64], depths=[1, 1], num_groups=2)
vision("FocalNet", image_size=32, embed_dim=8, depths=[1, 1])
vision("PoolFormer", **STAGES, num_encoder_blocks=2)
vision("MobileNetV2", depth_multiplier=0.1)
vision("Cvt", embed_dim=[8, 12, 24], depth=[1, 2, 3])
dense = partial(add, tasks.picture_outputs)
dense("ForSemanticSegmentation", "Segformer", **STAGES, num_encoder_blocks=2, decoder_hidden_size=8)
dense("ForObjectDetection", "Yolos", image_size=[48, 48], num_detection_tokens=3)
add(tasks.video_classes, "ForVideoClassification", "VideoMAE Timesformer", **PATCHES, num_frames=4)

WAVES = {
    "conv_dim": [8, 8],
    "conv_stride": [5, 4],
    "conv_kernel": [10, 4],
    "num_conv_pos_embedding_groups": 2,
}
WAVES |= {"num_conv_pos_embeddings": 4, "mask_time_length": 2, "layerdrop": 0.0}
add(tasks.speech_ctc, "ForCTC", "Wav2Vec2 Hubert WavLM Data2VecAudio Wav2Vec2Conformer", **WAVES)
add(tasks.transcription, "ForConditionalGeneration", "Whisper", num_mel_bins=8, max_source_positions=12)
add(tasks.spectrogram_classes, "ForAudioClassification", "AST", max_length=32, num_mel_bins=32)

add(tasks.matched_pairs, "Model", "CLIP Blip", vision_config=PATCHES)
add(tasks.matched_pairs, "Model", "Siglip", vision_config=PATCHES, text_config={"projection_size": 32})
add(
    tasks.captions, "ForConditionalGeneration", "Llava PaliGemma", vision_config=PATCHES, image_token_index=70
)
