"""The same results from plain transformers, one whole sequence at a time."""

import functools
import io

import torch
import transformers
from PIL import Image


@functools.cache
def load(kind, source):
    loader = getattr(transformers, kind)
    if "Model" in kind:
        return loader.from_pretrained(source, dtype=torch.float32, use_kernels=False).eval()
    return loader.from_pretrained(source)


def sentence_transformer(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu", model_kwargs={"use_kernels": False})


@torch.inference_mode()
def hidden_states(source, token_ids):
    return load("AutoModel", source)(torch.tensor([token_ids])).last_hidden_state[0]


def sparse_weights(source, token_ids):
    head = torch.load(source / "sparse_linear.pt", weights_only=True)
    weights = torch.relu(hidden_states(source, token_ids) @ head["weight"].T + head["bias"])
    largest = {}
    for token_id, weight in zip(token_ids[1:-1], weights[1:-1, 0].tolist(), strict=True):
        largest[token_id] = max(weight, largest.get(token_id, 0))
    return {token_id: weight for token_id, weight in largest.items() if weight > 0}


def chat_inputs(source, content, files, **options):
    """What the Hugging Face processor makes of one user's turn. None in `content` is an image."""
    processor = load("AutoProcessor", source)
    parts = [{"type": "text", "text": text} if text else {"type": "image"} for text in content]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    return plain_inputs(source, text, files, add_special_tokens=False, **options)


def plain_inputs(source, text, files, **options):
    images = [Image.open(io.BytesIO(file)) for file in files] or None
    return load("AutoProcessor", source)(text=text, images=images, return_tensors="pt", **options)


@torch.inference_mode()
def continuation_scores(kind, source, inputs, answers):
    scores = []
    for answer in answers:
        tail = load("AutoTokenizer", source)(answer, add_special_tokens=False).input_ids
        token_ids = torch.cat([inputs["input_ids"], torch.tensor([tail])], 1)
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
        logits = load(kind, source)(input_ids=token_ids, **pixels).logits[0, -len(tail) - 1 : -1]
        scores.append(logits.log_softmax(-1)[range(len(tail)), tail].sum().item())
    return scores


@torch.inference_mode()
def target_scores(source, text, answers, skipped=0):
    """An encoder-decoder's score for each answer as its labels, less their first tokens."""
    tokenizer, model = load("AutoTokenizer", source), load("AutoModelForSeq2SeqLM", source)
    scores = []
    for answer in answers:
        labels = tokenizer(answer, return_tensors="pt").input_ids
        logits = model(**tokenizer(text, return_tensors="pt"), labels=labels).logits[0]
        each = logits.log_softmax(-1)[range(labels.shape[1]), labels[0]]
        scores.append(each[skipped:].sum().item())
    return scores
