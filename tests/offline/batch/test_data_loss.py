"""An update or a resume never loses an answer, and never reuses a stale one."""

import logging
import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from jev_gguf.errors import JevError, UnavailableError
from jev_gguf.offline.inputs.rows import Windowing
from tests.helpers import NOUL, generate_text, make_test_image
from tests.offline.inputs.helpers import read_output_rows

OUTPUT_FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])


@pytest.fixture
def image_batch(batch, backend, tmp_path):
    """Run a batch whose model resolves image paths under `root`, as with --media-root."""
    submit = backend.submit

    def run_image_batch(source, output_path, root, **options):
        def resolve_images(body):
            return body | {"images": [root / body["images"][0]]} if root and "images" in body else body

        backend.submit = lambda body, **flags: submit(resolve_images(body), **flags)
        return batch(source, output_path, **{"questions": NOUL, "media_root": root} | options)

    return run_image_batch


def write_images(directory, *seeds):
    directory.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        make_test_image(seed, (32, 32)).save(directory / f"{number}.png")
    return directory


def write_table(path, rows, header="id,text"):
    path.write_text("\n".join([header, *rows]) + "\n")
    return path


def write_image_table(tmp_path, row_count):
    return write_table(tmp_path / "in.csv", [f"c{n},{n}.png" for n in range(row_count)], "id,images")


@OUTPUT_FORMATS
@pytest.mark.parametrize("scenario", ["no root", "empty root", "one image missing"])
def test_update_rejects_replacing_answer_with_error(tmp_path, image_batch, name, scenario):
    source, output_path = write_image_table(tmp_path, 3), tmp_path / name
    root = write_images(tmp_path / "photos", 1, 2, 3)
    image_batch(source, output_path, root)
    previous_content = output_path.read_bytes()
    other_root = {
        "no root": None,
        "empty root": write_images(tmp_path / "empty"),
        "one image missing": write_images(tmp_path / "two", 1, 2),
    }[scenario]
    with pytest.raises(JevError, match=r"errors would replace \d of the existing answers, as in row c\d.*--allow-loss"):
        image_batch(source, output_path, other_root, updating=True)
    assert output_path.read_bytes() == previous_content
    assert image_batch(source, output_path, root, updating=True) == (3, 0)


@pytest.mark.parametrize(
    ("header", "old_rows", "new_rows"),
    [
        ("id,text", [f"j{n},january {n}" for n in range(3)], ["f1,february"]),
        ("id,text", [f"j{n},january {n}" for n in range(3)], [f"f{n},february {n}" for n in range(4)]),
        ("text", [f"january {n}" for n in range(3)], ["february"]),
        ("text", [f"january {n}" for n in range(10)], [f"february {n}" for n in range(10)]),
    ],
)
def test_update_rejects_wrong_input_without_allow_loss(tmp_path, batch, backend, header, old_rows, new_rows):
    batch(write_table(tmp_path / "jan.csv", old_rows, header), output_path := tmp_path / "out.csv", questions=NOUL)
    previous_content = output_path.read_bytes()
    wrong_input = write_table(tmp_path / "feb.csv", new_rows, header)
    with pytest.raises(JevError, match=f"of the {len(old_rows)} answers are for rows that are not in the input"):
        batch(wrong_input, output_path, questions=NOUL, updating=True)
    assert output_path.read_bytes() == previous_content
    assert batch(wrong_input, output_path, questions=NOUL, updating=True, allow_loss=True) == (len(new_rows), 0)
    assert backend.requests == []  # the answers from the rejected update were reused


def test_update_logs_kept_replaced_and_removed_counts(tmp_path, batch, caplog):
    caplog.set_level(logging.INFO, "jev_gguf")
    source = write_table(tmp_path / "in.csv", ["a,late", "b,lost", "c,paid", "d,gone"])
    batch(source, output_path := tmp_path / "out.csv")
    batch(write_table(source, ["a,late", "b,found", "e,new", "c,paid"]), output_path, updating=True)
    assert "Of 4 answers: 2 kept, 1 replaced, 1 removed." in caplog.text


def test_update_accepts_edit_that_shifts_every_window(tmp_path, batch):
    options = {"windows": Windowing(tokens=30), "questions": NOUL}
    (source := tmp_path / "a.txt").write_text(text := generate_text(1, 150))
    batch(source, output_path := tmp_path / "out.csv", **options)
    source.write_text("A new start. " + text)
    assert batch(source, output_path, updating=True, **options)[1] == 0


def test_update_backs_up_output_without_digests(tmp_path, batch):
    source = write_table(tmp_path / "in.csv", ["a,late", "b,lost"])
    batch(source, output_path := tmp_path / "out.csv", questions=NOUL)
    output_path.write_bytes(edited_content := output_path.read_bytes().replace(b'"a",0.', b'"a",1.0'))
    for backup_name in ("out.csv.backup", "out.csv.backup1"):
        Path(f"{output_path}.digests").unlink()
        batch(write_table(source, ["a,late", "b,lost", f"c,{backup_name}"]), output_path, questions=NOUL, updating=True)
        assert (tmp_path / backup_name).exists()
    assert (tmp_path / "out.csv.backup").read_bytes() == edited_content


def test_update_recomputes_image_readable_only_by_backend(tmp_path, image_batch, caplog):
    caplog.set_level(logging.INFO, "jev_gguf")
    source, output_path = write_image_table(tmp_path, 2), tmp_path / "out.csv"
    root = write_images(tmp_path / "photos", 1, 2)
    image_batch(source, output_path, root, media_root=None)
    previous_rows = read_output_rows(output_path)
    image_batch(source, output_path, write_images(root, 1, 9), media_root=None, updating=True)
    assert "Of 2 answers: 0 kept, 2 replaced, 0 removed." in caplog.text
    row_pairs = zip(read_output_rows(output_path), previous_rows, strict=True)
    assert [row == previous_row for row, previous_row in row_pairs] == [True, False]


@pytest.mark.parametrize("seeds", [None, (), (7, 8, 9)])
def test_resume_rejects_changed_images(tmp_path, image_batch, seeds):
    source, output_path = write_image_table(tmp_path, 3), tmp_path / "out.jsonl"
    image_batch(source, output_path, write_images(tmp_path / "photos", 1, 2, 3))
    output_path.write_bytes(first_line := output_path.read_bytes().splitlines(keepends=True)[0])
    with pytest.raises(JevError, match=r"row c0 differs from the row that was answered.*--update"):
        image_batch(source, output_path, None if seeds is None else write_images(tmp_path / "other", *seeds))
    assert output_path.read_bytes() == first_line


@OUTPUT_FORMATS
@pytest.mark.parametrize("seed", range(3))
def test_update_matches_fresh_run_after_random_edits_and_interruptions(tmp_path, image_batch, backend, name, seed):
    rng = random.Random(f"{name}{seed}")
    source, output_path, root = tmp_path / "in.csv", tmp_path / name, write_images(tmp_path / "photos", 0, 1)
    rows = {f"r{n}": f"{generate_text(n, 3)},{f'{n}.png' if n < 2 else ''}" for n in range(5)}

    def run_current_input(output_path, **options):
        write_table(source, [f"{row_id},{cells}" for row_id, cells in rows.items()], "id,text,images")
        return image_batch(source, output_path, root, media_allowed=True, **options)

    def read_answered_ids(path):
        return {row["id"] for row in read_output_rows(path) if not row.get("error")}

    def truncate_randomly(path):
        path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])

    changes = [
        lambda: rows.update({f"n{rng.random()}": f"{generate_text(rng.random(), 3)},"}),
        lambda: rows.update({rng.choice([*rows]): f"{generate_text(rng.random(), 3)},"}),
        lambda: rows.update({rng.choice([*rows]): ","}),
        lambda: rows.pop(rng.choice([*rows])) if len(rows) > 3 else None,
        lambda: rows.update({(moved_id := rng.choice([*rows])): rows.pop(moved_id)}),
        lambda: write_images(root, rng.random(), 1),
        lambda: (root / "1.png").unlink(missing_ok=True),
        lambda: Path(f"{output_path}.digests").unlink(missing_ok=True),
    ]
    run_current_input(output_path)
    for _ in range(8):
        if rng.random() < 0.3:  # simulate a killed run, then resume it
            complete_content = output_path.read_bytes()
            truncate_randomly(output_path)
            run_current_input(output_path)
            assert output_path.read_bytes() == complete_content
        for apply_change in rng.sample(changes, 2):
            apply_change()
        previous_content, answered_ids = output_path.read_bytes(), read_answered_ids(output_path)
        backend.fail_after = rng.choice([None, 0, 1])
        try:
            with suppress(UnavailableError):
                run_current_input(output_path, updating=True)
            backend.fail_after = None
            run_current_input(output_path, updating=True)
        except JevError as error:
            assert "--allow-loss" in str(error)
            assert output_path.read_bytes() == previous_content
            backend.fail_after = None
            run_current_input(output_path, updating=True, allow_loss=True)
        else:
            assert answered_ids & rows.keys() <= read_answered_ids(output_path)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        run_current_input(fresh_path := tmp_path / "fresh" / name)
        assert output_path.read_bytes() == fresh_path.read_bytes()


def test_update_accepts_numbered_rows_moving_past_error_row(tmp_path, batch):
    source = write_table(tmp_path / "in.csv", ["a,1", ",2", "b,3", "c,4"], "text,n")
    batch(source, output_path := tmp_path / "out.csv")
    assert batch(write_table(source, [",2", "b,3", "c,4", "d,5"], "text,n"), output_path, updating=True) == (4, 1)


def test_update_accepts_moved_combined_numbered_rows(tmp_path, batch):
    options = {"windows": Windowing(tokens=50), "combine": "any", "questions": NOUL}
    rows = [f"row {n}" for n in range(12)]
    batch(source := write_table(tmp_path / "in.csv", rows, "text"), output_path := tmp_path / "out.csv", **options)
    assert batch(write_table(source, ["new", *rows], "text"), output_path, updating=True, **options) == (13, 0)


def test_update_rejects_moved_numbered_row_with_missing_image(tmp_path, image_batch):
    source, output_path, root = tmp_path / "in.csv", tmp_path / "out.csv", write_images(tmp_path / "photos", 1, 2, 3)
    image_batch(write_table(source, ["0.png", "1.png"], "images"), output_path, root)
    (root / "1.png").unlink()
    with pytest.raises(JevError, match="errors would replace 1"):
        image_batch(write_table(source, ["2.png", "0.png", "1.png"], "images"), output_path, root, updating=True)


def test_resume_without_digests_is_idempotent(tmp_path, image_batch):
    source, output_path = write_image_table(tmp_path, 2), tmp_path / "out.csv"
    root = write_images(tmp_path / "photos", 1, 2)
    image_batch(source, output_path, root)
    Path(f"{output_path}.digests").unlink()
    assert image_batch(source, output_path, root) == image_batch(source, output_path, root) == (2, 0)
