"""Seeded models of each kind, small enough to make in a test, saved as the Hub lays them out."""

import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "the river burst its banks and flooded the fields near the town",
    "smoke from the fire drifted over the dry forest in the hills",
    "is there water in this image? yes no maybe. User: Assistant:\n\n",
]
WORDS = " ".join(CORPUS[:2]).split()
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ m['role'] | capitalize }}:"
    "{% if m['content'][0]['type'] == 'text' %} {% endif %}"
    "{% for part in m['content'] %}{{ part['text'] if part['type'] == 'text' else '<image>' }}"
    "{% endfor %}<end_of_utterance>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
VOCABULARY = 400
# Weights this large make an output depend strongly on every token and position.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}


def sentence(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def picture(seed, width, height, kind="PNG"):
    """The bytes of an image file with smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC).save(file, kind)
    return file.getvalue()


def _tokenizer(template, max_tokens, extra=()):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<pad>", "</s>", *extra],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        model_max_length=max_tokens,
        model_input_names=["input_ids", "attention_mask"],
    )


def _save(folder, kind, config, tokenizer, seed=0):
    torch.manual_seed(seed)
    model = kind(config)
    for name, weight in model.named_parameters():
        if (
            "bias" in name or "norm" in name.lower()
        ):  # They start as constants, which hides mix-ups.
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sentence_encoder(folder, family="Bert", pooling="mean_tokens", last="Normalize"):
    config = getattr(transformers, f"{family}Config")(
        **SIZES, max_position_embeddings=64, pad_token_id=1
    )
    _save(folder, getattr(transformers, f"{family}Model"), config, _tokenizer("<s> $A </s>", 64))
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(
            [("", "Transformer"), ("1_Pooling", "Pooling"), (f"2_{last}", last)]
        )
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 32}))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    settings = {"word_embedding_dimension": 32, **modes}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    return folder


def sparse_encoder(folder):
    config = transformers.XLMRobertaConfig(**SIZES, max_position_embeddings=34, pad_token_id=1)
    _save(folder, transformers.XLMRobertaModel, config, _tokenizer("<s> $A </s>", 32))
    head = torch.nn.Linear(32, 1)
    head.bias.data.fill_(0.3)
    torch.save(head.state_dict(), folder / "sparse_linear.pt")
    return folder


def language_model(folder):
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=64)
    return _save(folder, transformers.LlamaForCausalLM, config, _tokenizer("<s> $A", 64))


def gpt2(folder):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=64, initializer_range=0.2
    )
    return _save(folder, transformers.GPT2LMHeadModel, config, _tokenizer("$A", 64))


def bart(folder):
    halves = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{h}_{key}": size for h in ("encoder", "decoder") for key, size in halves.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=32, init_std=0.2, **sizes)
    tokenizer = _tokenizer("<s> $A </s>", 64)
    return _save(folder, transformers.BartForConditionalGeneration, config, tokenizer)


def encoder_decoder(folder):
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        pad_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
    )
    return _save(folder, transformers.T5ForConditionalGeneration, config, _tokenizer("$A </s>", 64))


def vision_language_model(folder, seed=0):
    """Tiles of 32 px that make 4 tokens each, in a grid of up to 4 by 4."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    extra = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid]
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(
            size={"longest_edge": 128},
            max_image_size={"longest_edge": 32},
            image_mean=[0.4, 0.5, 0.6],
            image_std=[0.2, 0.3, 0.4],
        ),
        _tokenizer("<s> $A", 512, extra),
        image_seq_len=4,
        chat_template=CHAT_TEMPLATE,
    )
    vision = {key: value for key, value in SIZES.items() if key != "vocab_size"}
    config = transformers.Idefics3Config(
        text_config={**SIZES, "model_type": "llama", "max_position_embeddings": 512},
        vision_config={**vision, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=3,
        pad_token_id=1,
    )
    return _save(folder, transformers.Idefics3ForConditionalGeneration, config, processor, seed)
