"""The examples in the README and the reference pages run as written, on the tiny random-weight model.

That model's probabilities are meaningless, so only the structure of an example's output and its names are checked.
"""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from jev_gguf import Decider
from jev_gguf.cli import COMMANDS
from tests.docs.markdown import extract_code_blocks, read_text
from tests.helpers import NOUL, REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
PROBABILITY = r"(0\.\d+|1\.0|\d(\.\d+)?e-\d+)"
PASSAGE = r"(Parcels leave our depot at noon|Refunds reach your card within five days)\."
TEAM = "(billing|shipping)"

# Patterns for the output of each page's Python examples, in page order.
EXPECTED_OUTPUT = {
    "docs/http-api.md": [PROBABILITY, r"(True|False) \d+"],
    "docs/structured-output.md": [
        rf"team='{TEAM}' refund=(True|False) urgency=[1-3]\n{PROBABILITY}",
        TEAM,
        TEAM,
    ],
    "docs/python-api.md": [
        "a refund|a new password",
        rf" +text +amount +team\n0 +I was charged twice\. +19\.9 +{TEAM}\n1 +Where is my parcel\? +NaN +{TEAM}",
        r"photo\.png (a receipt|a parcel)\nabsent\.png states\.1\.images\.0: .+",
        rf"\[{PROBABILITY}, {PROBABILITY}\]",
    ],
}

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def describe_structure(value):
    """Replace each scalar in a JSON value with its type, preserving keys and structure."""
    if isinstance(value, dict):
        return {key: describe_structure(item) for key, item in value.items()}
    if isinstance(value, list):
        return [describe_structure(item) for item in value]
    return type(value)


@needs_curl
def test_readme_request_returns_documented_response_structure(run_example):
    (request,) = [code for code in extract_code_blocks("README.md", "sh") if code.startswith("curl")]
    (documented,) = extract_code_blocks("README.md", "json")
    assert describe_structure(json.loads(run_example(["bash"], request))) == describe_structure(json.loads(documented))


@needs_curl
def test_http_api_examples_return_documented_fields(run_example):
    system_one, upload, chat, rerank = (
        json.loads(run_example(["bash"], code)) for code in extract_code_blocks("docs/http-api.md", "sh")
    )

    def describe_choice(*names):
        return {"type": str, "choice": str, "probabilities": dict.fromkeys(names, float), "confidence": float}

    assert describe_structure(system_one["answers"]) == {
        "risk": {"type": str, "noul": float},
        "who": describe_choice("repair", "kitchen"),
        "when": {
            "type": str,
            "score": float,
            "legend": dict.fromkeys("012", str),
            "probabilities": dict.fromkeys("012", float),
            "confidence": float,
        },
    }
    assert describe_structure(upload["answers"]) == {"kind": describe_choice("a receipt", "a parcel")}
    assert chat["choices"][0]["message"]["content"] == ["paper", "glass"][chat["verdict"]["choice"]]
    assert describe_structure(rerank["results"]) == [{"index": int, "relevance_score": float}]


def test_error_response_matches_documented_body(server):
    (documented,) = map(json.loads, extract_code_blocks("docs/http-api.md", "json"))
    error_body = server.client.post("/v1/systemone", json={"state": "parcel " * 100_000, "questions": NOUL}).json()
    assert describe_structure(error_body) == describe_structure(documented)
    assert error_body["error"] | {"message": "state: ..."} == documented["error"]


def iter_python_examples():
    for page, output_patterns in EXPECTED_OUTPUT.items():
        examples = zip(extract_code_blocks(page, "python"), output_patterns, strict=True)
        for number, (code, expected_output) in enumerate(examples, 1):
            yield pytest.param(code, expected_output, id=f"{Path(page).stem}-{number}")


@pytest.mark.parametrize(("code", "expected_output"), list(iter_python_examples()))
@pytest.mark.slow
def test_python_examples_print_their_answers(run_example, code, expected_output):
    assert re.fullmatch(expected_output, run_example([sys.executable], code).rstrip("\n"))


def test_cohere_example_prints_passage_and_score(run_example):
    """Cohere is the only client in docs/clients.md that the dev extra installs."""
    (code,) = [code for code in extract_code_blocks("docs/clients.md", "python") if "import cohere" in code]
    assert re.fullmatch(rf"{PASSAGE} {PROBABILITY}\n", run_example([sys.executable], code))


@pytest.mark.slow
def test_ask_examples_print_bars_and_json(run_example):
    choice, score, noul = (
        run_example(["bash"], line) for line in extract_code_blocks("docs/cli.md", "sh")[0].splitlines()
    )
    bar = r" +[█░#.]{30} +\d+\.\d%\n"
    assert re.fullmatch(rf"a refund{bar}to reset a password{bar}confidence \d\.\d\d\n", choice)
    assert json.loads(score)["answers"]["answer"]["legend"] == {"0": "new", "1": "used", "2": "broken"}
    assert re.fullmatch(f"yes{bar}no{bar}", noul)


def test_fit_example_prints_documented_output(run_example):
    (example,) = extract_code_blocks("docs/deployment.md", "console")
    command, documented = example.removeprefix("$ ").split("\n", 1)
    assert run_example(["bash"], command) == documented


def test_format_file_example_loads(model_dir, tmp_path):
    path = tmp_path / "format.yaml"
    path.write_text(extract_code_blocks("docs/formats.md", "yaml")[0])
    with Decider(model_dir, threads=1, format=path) as decider:
        prompt = decider.decide("late", NOUL, debug=True)["x_jev"]["prompts"]["q"]
    assert "late\nIs it so?\nA) true \nB) false" in prompt


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_documented(name):
    assert re.search(rf"`{name}\b", read_text("docs/cli.md"))
    command = importlib.import_module(f"jev_gguf.cli.{name}").command
    flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    documented = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", read_text(page))}
    assert flags - documented == set()


def test_every_error_code_is_documented():
    source = "".join(map(read_text, REPOSITORY_ROOT.glob("jev_gguf/**/*.py")))
    codes = set(re.findall(r'\bcode="(\w+)"', source))
    assert "max_tokens_exceeded" in codes
    assert codes - set(re.findall(r"`(\w+)`", read_text("docs/http-api.md"))) == set()


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_doc_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_text(page)):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_text(target_path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
