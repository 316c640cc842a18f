"""Top-1 accuracy of a running server's /v1/rerank over 30 documents.

    python -m bench.quality.rerank URL banking77.jsonl [--queries N] [--readout letters]

There are two document sets: 30 Banking77 messages of different intents, and the 30 pages of help_pages.jsonl. A model
wrote those pages and their queries so that a page and its query share few words. The server's rerank prompt was tuned
on the even-indexed Banking77 intents, which are not sampled here, and on every second page.
"""

import argparse
import json
import random
import re
from pathlib import Path

import httpx2
import numpy as np

DOCUMENT_COUNT = 30
type Pair = tuple[str, str]  # a query and its relevant document


def sample_message_pairs(path: Path, rng: random.Random) -> list[Pair]:
    by_intent: dict[str, list[str]] = {}
    for row in map(json.loads, path.read_text("utf-8").splitlines()):
        by_intent.setdefault(row["label"], []).append(row["text"])
    samples = (rng.sample(by_intent[intent], 2) for intent in rng.sample(sorted(by_intent)[1::2], DOCUMENT_COUNT))
    return [(query, document) for query, document in samples]


def load_help_page_pairs() -> list[Pair]:
    lines = Path(__file__).with_name("help_pages.jsonl").read_text("utf-8").splitlines()
    return [(row["query"], row["page"]) for row in map(json.loads, lines)]


def compute_word_overlap(query: str, document: str) -> float:
    """Return the Jaccard similarity of the two word sets."""
    query_words, document_words = (set(re.findall(r"\w+", text.lower())) for text in (query, document))
    return len(query_words & document_words) / len(query_words | document_words)


def compute_top1_accuracy(rows: list[list[float]]) -> float:
    """Return top-1 accuracy, where document i is relevant to row i. An n-way tie for first counts as 1/n."""
    scores = np.array(rows)
    is_top_score = scores == scores.max(axis=1, keepdims=True)
    return float(np.mean(is_top_score.diagonal() / is_top_score.sum(axis=1)))


def fetch_scores(client: httpx2.Client, query: str, documents: list[str]) -> list[float]:
    response = client.post("/v1/rerank", json={"query": query, "documents": documents}).raise_for_status().json()
    return [result["relevance_score"] for result in sorted(response["results"], key=lambda result: result["index"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("file", type=Path)
    parser.add_argument("--queries", type=int, default=DOCUMENT_COUNT)
    parser.add_argument("--readout", help="default: the server's choice")
    args = parser.parse_args()
    print(f"| Top-1 accuracy, {args.queries} queries | Server | Word overlap |\n| --- | --: | --: |")
    params = {"readout": args.readout} if args.readout else {}
    with httpx2.Client(base_url=args.url, params=params, timeout=600) as client:
        for name, pairs in (
            ("Messages", sample_message_pairs(args.file, random.Random(0))),
            ("Help pages", load_help_page_pairs()),
        ):
            queries, documents = [query for query, _ in pairs[: args.queries]], [document for _, document in pairs]
            server_accuracy = compute_top1_accuracy([fetch_scores(client, query, documents) for query in queries])
            overlap_accuracy = compute_top1_accuracy(
                [[compute_word_overlap(query, document) for document in documents] for query in queries]
            )
            print(f"| {name} | {server_accuracy:.0%} | {overlap_accuracy:.0%} |", flush=True)


if __name__ == "__main__":
    main()
