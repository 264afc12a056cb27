import numpy as np
import pytest

import swath
from swath.errors import InvalidInputError, LimitError
from swath.v1.text_pb2 import ChoicesInput, TextInput
from tests.text import references
from tests.text.tiny_models import sentence

SHORT = [sentence(seed, 1 + seed % 25) for seed in range(70)]
ODD = ["", "  the river ", "the <pad> fire </s> town", "水 🌊", SHORT[3]]
LONG = sentence(0, 100)


def dense(runner, model, texts, **options):
    response = runner.run(TextInput(texts=texts, **options), model=model)
    return np.array([embedding.dense for embedding in response.text.embeddings])


def sparse(runner, texts, **options):
    request = TextInput(texts=texts, **options)
    return runner.run(request, model="sparse", processor="sparse-embedding").text.embeddings


def parts_of(folder, text):
    inner = references.load("AutoTokenizer", folder)(text, add_special_tokens=False).input_ids
    return [[0, *part.tolist(), 2] for part in np.array_split(inner, -(-len(inner) // 30))]


@pytest.mark.parametrize("model", ["bert", "cls", "mpnet"])
def test_dense_vectors_match_sentence_transformers(pipeline, folders, model):
    texts = [*SHORT, *ODD, LONG]
    expected = references.sentence_transformer(folders[model]).encode(texts)
    vectors = dense(pipeline, model, texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


def test_a_text_is_truncated_to_the_length_asked_for(pipeline, folders):
    reference = references.sentence_transformer(folders["bert"])
    reference.max_seq_length = 7
    vectors = dense(pipeline, "bert", [LONG], truncate_prompt_tokens=7)
    np.testing.assert_allclose(vectors, reference.encode([LONG]), atol=1e-5)


def test_a_long_text_is_the_mean_over_the_tokens_of_all_its_parts(pipeline, folders):
    text = sentence(1, 500)
    parts = parts_of(folders["bert"], text)
    states = np.concatenate([references.hidden_states(folders["bert"], part) for part in parts])
    request = TextInput(texts=[SHORT[0], text, SHORT[1]], normalize=False)
    response = pipeline.run(request, model="bert")
    embedding = response.text.embeddings[1]
    np.testing.assert_allclose(embedding.dense, states.mean(0), atol=1e-5)
    assert embedding.token_count == len(states)
    assert response.inferred_prompts > 1
    assert [assumed.value for assumed in response.assumptions] == ["split and pooled"]


def test_dimensions_are_cut_before_the_vector_is_scaled(pipeline):
    start = dense(pipeline, "bert", SHORT[:1])[0, :8]
    cut = dense(pipeline, "bert", SHORT[:1], dimensions=8)[0]
    np.testing.assert_allclose(cut, start / np.linalg.norm(start), atol=1e-6)


def test_many_short_texts_share_few_prompts(pipeline):
    response = pipeline.run(TextInput(texts=["the river"] * 200), model="bert")
    assert len(response.text.embeddings) == 200
    assert response.inferred_prompts <= 4


def test_sparse_weights_match_the_formula(pipeline, folders):
    texts = [*SHORT[:20], LONG, ""]
    tokenizer = references.load("AutoTokenizer", folders["sparse"])
    for text, embedding in zip(texts, sparse(pipeline, texts, return_tokens=True), strict=True):
        expected = {}
        for part in parts_of(folders["sparse"], text) if text else []:
            for token_id, weight in references.sparse_weights(folders["sparse"], part).items():
                expected[token_id] = max(weight, expected.get(token_id, 0))
        assert {t.token_id: t.weight for t in embedding.sparse} == pytest.approx(expected, abs=1e-5)
        assert [t.token for t in embedding.sparse] == tokenizer.convert_ids_to_tokens(
            sorted(expected)
        )


def test_tokens_are_spelled_out_only_on_request(pipeline):
    assert {term.token for term in sparse(pipeline, [LONG])[0].sparse} == {""}


@pytest.mark.parametrize(
    ("payload", "options", "error", "message"),
    [
        (TextInput(), {}, InvalidInputError, "no texts"),
        (TextInput(texts=["a"] * 2049), {}, LimitError, "2049 texts.*2048"),
        (TextInput(texts=["a" * 1_000_001]), {}, LimitError, "1000001 characters"),
        (TextInput(texts=["a"], truncate_prompt_tokens=2), {}, InvalidInputError, "3 to 32"),
        (TextInput(texts=["a"], truncate_prompt_tokens=33), {}, InvalidInputError, "3 to 32"),
        (TextInput(texts=["a"], dimensions=33), {}, InvalidInputError, "1 to 32"),
        (TextInput(texts=["a"], return_tokens=True), {}, InvalidInputError, "sparse-embedding"),
        (
            TextInput(texts=["a"]),
            {"processor": "sparse-embedding"},
            InvalidInputError,
            "token_weights",
        ),
        (ChoicesInput(text="a"), {}, InvalidInputError, "payload 'text', not 'choices'"),
    ],
)
def test_a_bad_request_is_refused(pipeline, payload, options, error, message):
    with pytest.raises(error, match=message):
        pipeline.run(payload, model="bert", **options)


@pytest.mark.external
def test_minilm_matches_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*SHORT, *ODD, "Überschwemmung in São Paulo [SEP] 2024!", sentence(0, 400)]
    with swath.Pipeline(model=name) as pipeline:
        vectors = dense(pipeline, name, texts, truncate_prompt_tokens=-1)
    difference = np.abs(vectors - references.sentence_transformer(name).encode(texts)).max()
    print(f"largest difference: {difference:.1e}")
    assert difference < 1e-4
