"""A tiny CLIP with random weights, and transformers' own way of classifying with such a model."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bench.data.class_names import CIFAR10

NAMES = CIFAR10.split()
WORDS = ["<unknown>", "<start>", "a", "photo", "drawing", "of", ".", *NAMES, "<end>"]
START = WORDS.index("<start>")
END = WORDS.index("<end>")


def save_tiny_clip(folder):
    """Saves a CLIP for images of 16x16 in `folder`, as the hub would hold it, and returns the folder."""
    _tokenizer().save_pretrained(folder)
    _model().save_pretrained(folder)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(folder)
    return folder


def _tokenizer():
    """A tokenizer that knows only the words of a few prompts about CIFAR-10's classes."""
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", None, [("<start>", START), ("<end>", END)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<end>")


def _model():
    """A CLIP with one layer in each tower, and the same random weights every time."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "bos_token_id": START, "eos_token_id": END}
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 16, "patch_size": 4}, projection_dim=24
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.CLIPModel(config)
        for name, weight in model.named_parameters():
            if "embedding" in name or "proj.weight" in name:
                weight.data *= 5  # or all images get one class
    return model


@torch.no_grad()
def library_logits(name, pictures, prompts):
    """The logits of each picture for each prompt, from transformers alone."""
    model = transformers.AutoModel.from_pretrained(name)
    padding = "max_length" if model.config.model_type == "siglip" else True
    text = transformers.AutoTokenizer.from_pretrained(name)(prompts, padding=padding, return_tensors="pt")
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    return model(**text, **pixels).logits_per_image
