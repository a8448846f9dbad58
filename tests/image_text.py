"""A tiny CLIP with random weights, and transformers' own way of classifying with such a model."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bench.data.class_names import CIFAR10

NAMES = CIFAR10.split()


def save_tiny_clip(folder):
    words = ["<unknown>", "<start>", "a", "photo", "drawing", "of", ".", *NAMES, "<end>"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", None, [("<start>", 1), ("<end>", len(words) - 1)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<end>").save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "max_position_embeddings": 16, "bos_token_id": 1, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 16, "patch_size": 4}, projection_dim=24
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.CLIPModel(config)
        for name, weight in model.named_parameters():
            weight.data *= 5 if "embedding" in name or "proj.weight" in name else 1  # or all images get one class
    model.save_pretrained(folder)
    transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}).save_pretrained(
        folder
    )
    return folder


@torch.no_grad()
def library_logits(name, pictures, prompts):
    model = transformers.AutoModel.from_pretrained(name)
    padding = "max_length" if model.config.model_type == "siglip" else True
    text = transformers.AutoTokenizer.from_pretrained(name)(prompts, padding=padding, return_tensors="pt")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    return model(**text, **pixels).logits_per_image
