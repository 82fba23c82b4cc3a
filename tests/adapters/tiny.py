"""Untrained models, small enough for TRL's real trainers to run in a test."""

import string

import tokenizers
import torch
import transformers
import trl
from trl.chat_template_utils import qwen3_chat_template

SPECIAL = ["<|im_end|>", "<|im_start|>", "<pad>", "<image>"]
QUIET = {"report_to": "none", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def tokenizer():
    """A token for each character, and Qwen3's real chat template."""
    vocabulary = {token: at for at, token in enumerate([*SPECIAL, *string.printable])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=SPECIAL[0], pad_token="<pad>", chat_template=qwen3_chat_template
    )


def _text_config():
    size = len(SPECIAL) + len(string.printable)
    return transformers.LlamaConfig(vocab_size=size, bos_token_id=None, eos_token_id=0, pad_token_id=2, **SIZES)


def language_model(folder):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(_text_config()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def vision_model(folder):
    """A LLaVA that makes four tokens of a picture."""
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=_text_config(), image_token_index=3, vision_feature_layer=-1
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [3]
    model.save_pretrained(folder)
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(pictures, tokenizer(), chat_template=PICTURE_TEMPLATE, **options).save_pretrained(
        folder
    )
    return str(folder)


def grpo_config(folder, **options):
    usual = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 2}
    return trl.GRPOConfig(str(folder), **QUIET | usual | {"save_strategy": "no"} | options)
