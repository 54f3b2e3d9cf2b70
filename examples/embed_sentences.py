"""Embeds sentences with all-MiniLM-L6-v2 on a simulated NPU, and finds each one's nearest other.

The model comes from the Hugging Face Hub (90 MB, once). It needs:
pip install '.[onnx]' huggingface_hub 'tokenizers>=1'
"""

from collections import Counter

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

from delegate import Delegate, Session

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sleeps on the sofa.",
    "Interest rates went up again this quarter.",
    "A kitten is napping on the couch.",
    "The central bank made borrowing more expensive.",
]


def embed(session, tokenizer, sentences):
    """A unit vector for each sentence: the mean of its tokens' vectors."""
    tokens = tokenizer.encode_batch(sentences, padding=Padding())  # to the longest one
    mask = np.array([t.attention_mask for t in tokens])
    inputs = {
        "input_ids": [t.ids for t in tokens],
        "attention_mask": mask.tolist(),
        "token_type_ids": [t.type_ids for t in tokens],
    }
    sums = np.einsum("st,std->sd", mask, session.run(inputs)["last_hidden_state"])
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    with Delegate("reference", require_full=True) as npu, Session(model, npu) as session:
        print("Output:", session.outputs[0].shape)
        print("Nodes:", dict(Counter(node.placement for node in session.plan.nodes)))
        vectors = embed(session, tokenizer, SENTENCES)
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -1)
    for sentence, row in zip(SENTENCES, similarity, strict=True):
        print(f"{row.max():.2f}  {sentence}  ->  {SENTENCES[row.argmax()]}")


if __name__ == "__main__":
    main()
