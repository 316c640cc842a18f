"""Each recipe in docs/recipes.md runs as written, on the kind of input that it describes."""

import ast
import csv
import json
import re
import shlex
import sys
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
import yaml
from PIL import Image, ImageDraw, ImageFont

from bench.quality.video_timeline import write_video
from jev_gguf.cli import serve
from tests.docs.markdown import read_text
from tests.offline.inputs.helpers import read_output_rows

PAGE = read_text("docs/recipes.md")
RECIPES = {
    section.partition("\n")[0]: re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")[1:]
}


@pytest.fixture
def run_recipe(run_example, tmp_path):
    def run_code_blocks(heading, model_path=None):
        output = ""
        for language, code in RECIPES[heading]:
            if language == "yaml":
                (tmp_path / code.split()[1]).write_text(code)
            elif language == "sh":
                script = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(model_path))
                output += run_example(["bash", "-e"], script)
            elif language == "python":
                output += run_example([sys.executable], code)
        return output.splitlines()

    return run_code_blocks


def test_every_recipe_has_a_test():
    test_source = Path(__file__).read_text(encoding="utf-8")
    assert [heading for heading in RECIPES if f'"{heading}"' not in test_source] == []


@pytest.mark.slow
def test_triage_recipe_queues_low_confidence_rows(run_recipe, tmp_path):
    texts = ["I was charged twice.", "Where is my parcel?", "I cannot sign in.", "Hello"]
    pd.DataFrame({"id": [7, 8, 9, 10], "state": "Open", "text": texts}).to_excel(tmp_path / "tickets.xlsx", index=False)
    run_recipe("Triage tickets, with a queue for review")
    rows = read_output_rows(tmp_path / "triage.csv")
    assert [row["text"] for row in rows] == texts
    low_confidence_rows = sorted((float(row["team.top"]), row["id"]) for row in rows if float(row["team.top"]) < 0.9)
    assert low_confidence_rows
    review_ids = [row["id"] for row in read_output_rows(tmp_path / "review.csv")]
    assert review_ids == [row_id for _, row_id in low_confidence_rows]


@pytest.mark.slow
def test_learning_recipe_predicts_held_out_labels(run_recipe, tmp_path):
    teams = {"billing": "I was charged twice", "shipping": "Where is my parcel", "accounts": "I cannot sign in"}
    for name, orders in [("labeled", range(10)), ("held-out", range(10, 13)), ("tickets", [13])]:
        lines = [f"Order {order}. {text},{team}\n" for order in orders for team, text in teams.items()]
        (tmp_path / f"{name}.csv").write_text("text,team\n" + "".join(lines))
    output = "\n".join(run_recipe("Learn from your labels"))
    assert "Wrote learned.json, with 1 of 1 questions" in output
    assert "team: 100.0% of 9 answers are correct" in output
    assert [row["team.choice"] for row in read_output_rows(tmp_path / "teams.csv")] == list(teams)


def test_guardrail_recipe_sends_failed_request_to_review(run_recipe, run_example):
    heading = "A guardrail"
    first_words = [re.fullmatch(r"(allow|block|review) (\w+) .*", line)[2] for line in run_recipe(heading)]
    assert first_words == ["Where", "Ignore"]
    # With a threshold of 0, only a failed request gives "review". This message is rejected as too long.
    code = dict(RECIPES[heading])["python"].replace("< 0.9", "< 0") + "print(screen_message('parcel ' * 100_000))"
    *answered_lines, rejected_line = run_example([sys.executable], code).splitlines()
    assert {line.split()[0] for line in answered_lines} <= {"allow", "block"}
    assert rejected_line == "review"


def draw_scanned_page(heading, lines, bar_heights=()):
    """Draw a scanned page: grayscale, slightly skewed, and without a text layer."""
    page = Image.new("L", (850, 1100), 245)
    draw = ImageDraw.Draw(page)
    draw.text((80, 80), heading, 20, ImageFont.load_default(56))
    draw.multiline_text((80, 200), "\n".join(lines), 20, ImageFont.load_default(32), spacing=24)
    for index, height in enumerate(bar_heights):
        draw.rectangle((130 + 150 * index, 900 - height, 230 + 150 * index, 900), 90)
        draw.line((100, 280, 100, 900, 760, 900), 20, 4)
        draw.text((155 + 150 * index, 915), f"Q{index + 1}", 20, ImageFont.load_default(32))
    return page.rotate(0.7, Image.Resampling.BICUBIC, fillcolor=245)


def write_scans(path):
    letter = ["Thank you for your kind visit last week.", "We all hope to see you again in spring.", "", "Sincerely,"]
    invoice = ["Invoice no. 2041", "", "2 x Desk lamp     $80.00", "1 x Chair     $120.00", "", "Total due     $200.00"]
    pages = [
        draw_scanned_page("Dear neighbour,", letter),
        draw_scanned_page("INVOICE", invoice),
        draw_scanned_page("Sales by quarter", [], (200, 340, 280, 560)),
    ]
    pages[0].save(path, save_all=True, append_images=pages[1:], resolution=100)


@pytest.mark.slow
def test_scan_recipe_classifies_pages_with_fallback_model(run_recipe, tmp_path, fallback_model_dir):
    write_scans(tmp_path / "scans.pdf")
    heading = "Sort the pages of a scanned PDF"
    run_recipe(heading, fallback_model_dir)
    rows = read_output_rows(tmp_path / "pages.csv")
    assert [row["kind.choice"] for row in rows] == ["letter", "invoice", "chart"]
    for row, documented in zip(rows, csv.DictReader(dict(RECIPES[heading])["csv"].splitlines()), strict=True):
        assert list(row) == list(documented)
        assert (row["id"], row["kind.choice"]) == (documented["id"], documented["kind.choice"])


@pytest.mark.slow
def test_timeline_recipe_selects_most_probable_window(run_recipe, tmp_path):
    write_video(tmp_path / "clip.mp4", 15, 5, fps=2)
    run_recipe("A video's timeline")
    rows = read_output_rows(tmp_path / "timeline.csv")
    assert [row["id"] for row in rows] == ["clip.mp4#t=0,5", "clip.mp4#t=5,10", "clip.mp4#t=10,15"]
    best_row = max(rows, key=lambda row: float(row["ball.noul"]))
    assert read_output_rows(tmp_path / "when.csv") == [best_row | {"id": "clip.mp4", "ball.window": best_row["id"]}]


@pytest.mark.slow
def test_tagging_recipe_prints_tags_for_each_text(run_recipe):
    lines = run_recipe("Several tags for one text")
    assert [re.fullmatch(r"(\w+).*\. \[.*\]", line)[1] for line in lines] == ["Cheap", "The"]


def test_category_recipe_selects_from_more_than_255_options(run_recipe, tmp_path):
    lines = [f"group {group},kind {group}.{kind}\n" for group in range(18) for kind in range(18)]
    (tmp_path / "categories.csv").write_text("group,category\n" + "".join(lines))
    probability, group, category = ast.literal_eval(*run_recipe("More than 255 categories"))
    assert f"{group},{category}\n" in lines
    assert 1 / len(lines) < probability <= 1


def test_rerank_recipe_sorts_passages_by_score(run_recipe):
    first, second = (line.split(" ", 1) for line in run_recipe("Rerank passages"))
    assert 1 >= float(first[0]) >= float(second[0]) >= 0
    assert first[1] != second[1]


@pytest.fixture
def llama_swap_config():
    return yaml.safe_load(dict(RECIPES["A decider beside a swapping chat model"])["yaml"])


def test_llama_swap_recipe_matches_schema(llama_swap_config, shared_directory):
    schema = json.loads((shared_directory / "spec/llama-swap.schema.json").read_text())
    # The published schema accepts misspelled options.
    schema["additionalProperties"] = False
    schema["properties"]["models"]["additionalProperties"]["additionalProperties"] = False
    schema["definitions"]["groupsConfig"]["additionalProperties"]["additionalProperties"] = False
    jsonschema.Draft7Validator(schema).validate(llama_swap_config)


def test_llama_swap_recipe_keeps_decider_loaded(llama_swap_config):
    entry = llama_swap_config["models"]["decider"]
    program, command, *arguments = shlex.split(entry["cmd"].replace("${PORT}", "5800"))
    assert (program, command) == ("jev-gguf", "serve")
    flags = serve.command.make_context("serve", arguments).params
    assert entry["proxy"].replace("${PORT}", "5800") == f"http://{flags['host']}:{flags['port']}"
    assert flags["vram_bytes"] == 3 * 2**30

    groups = llama_swap_config["routing"]["router"]["settings"]["groups"]
    assert groups["resident"] == {"members": ["decider"], "persistent": True, "exclusive": False}
    assert ["decider", *groups["swapping"]["members"]] == list(llama_swap_config["models"])
