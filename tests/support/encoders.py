"""Transformers checkpoints, made without a download."""

import tokenizers
import torch
import transformers


def word_tokenizer(words):
    """Whole words. The end of the text has the highest id, as in CLIP."""
    tokens = ["<pad>", "<unknown>", *words, "<end>"]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", len(tokens) - 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")


def save_small(family, folder, words):
    """With statistics that neither family usually has, so that assuming them would show."""
    torch.manual_seed(0)
    tower = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    tokenizer = word_tokenizer(words)
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 12, "bos_token_id": None}
    text |= {"eos_token_id": len(tokenizer) - 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, text_config=tower | text, vision_config=tower | {"image_size": 48, "patch_size": 16}
    )
    model = transformers.AutoModel.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide their misuse
            torch.nn.init.normal_(parameter, std=0.1)
    images = transformers.SiglipImageProcessor(
        size={"height": 48, "width": 48}, image_mean=[0.3, 0.4, 0.6], image_std=[0.2, 0.5, 0.3]
    )
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return model, tokenizer, images
