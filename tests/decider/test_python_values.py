"""A Python, numpy or pandas value produces the same prompt as its JSON equivalent."""

import collections
import dataclasses
import datetime
import enum
import types
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pydantic
import pytest
import typesafe_sdk as sdk

from jev_gguf import RequestError
from jev_gguf.decider.python_values import to_json_value
from jev_gguf.schema import limits
from tests.helpers import NOUL, encode_image, make_test_image

Point = collections.namedtuple("Point", "x y")
Team = enum.Enum("Team", {"BILLING": "billing", "SHIPPING": "shipping"})
Level = enum.IntEnum("Level", {"HIGH": 2})
Color = enum.Enum("Color", {"RED": "red"}, type=str)
NOON = datetime.datetime(2024, 5, 6, 12, 30)


@dataclasses.dataclass
class Order:
    team: Team
    lines: Any


class Ticket(pydantic.BaseModel):
    opened: datetime.datetime | None = None
    extra: Any = None
    password: str = pydantic.Field("secret", exclude=True)


TABLE = pd.DataFrame({"n": [1, 2], "share of": np.float32([0.1, np.nan]), 2024: pd.array([None, 3], "Int64")})
ROWS = [{"n": 1, "share of": 0.1, "2024": None}, {"n": 2, "share of": None, "2024": 3}]
EQUIVALENTS = {
    "numpy scalars": (
        [np.int8(-3), np.uint64(2**63), np.float16(0.1), np.float32(0.1), np.float64(1e-7), np.True_, np.str_("a")],
        [-3, 2**63, 0.1, 0.1, 1e-7, True, "a"],
    ),
    "numpy arrays": (
        [np.float32([[0.1, 2]]), np.array(5), np.ma.array([1, 2], mask=[0, 1]), np.array([(1, "a")], "i4,U1")],
        [[[0.1, 2.0]], 5, [1, None], [{"f0": 1, "f1": "a"}]],
    ),
    "missing": (
        [float("nan"), np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns"), np.timedelta64("NaT", "s")],
        [None] * 6,
    ),
    "missing state": (float("nan"), None),
    "times": (
        [NOON, pd.Timestamp(NOON), np.datetime64(NOON, "ns"), np.datetime64(NOON, "m"), pd.Timestamp(NOON, tz="CET")],
        [*["2024-05-06T12:30:00"] * 4, "2024-05-06T12:30:00+02:00"],
    ),
    "dates": ([NOON.date(), np.datetime64("2024-05-06"), NOON.time()], ["2024-05-06", "2024-05-06", "12:30:00"]),
    "durations": (
        [datetime.timedelta(hours=26), pd.Timedelta(hours=26), np.timedelta64(26 * 3600 * 10**9, "ns")],
        ["P1DT2H"] * 3,
    ),
    "spans": ([pd.Period("2024-05"), pd.Interval(0, 5)], ["2024-05", "(0, 5]"]),
    "standard library": (
        [Decimal("1.10"), Decimal("NaN"), uuid.UUID(int=1), Team.BILLING, range(2), types.MappingProxyType({"a": 1})],
        ["1.10", None, "00000000-0000-0000-0000-000000000001", "billing", [0, 1], {"a": 1}],
    ),
    "as json writes them": ([Point(1, 2), (3,), Level.HIGH, Color.RED, -0.0], [[1, 2], [3], 2, "red", -0.0]),
    "dataclass": (Order(Team.SHIPPING, [np.int64(1)]), {"team": "shipping", "lines": [1]}),
    "pydantic": (
        Ticket(opened=NOON, extra=[np.float32(0.1), pd.NA, float("nan"), Ticket()]),
        {"opened": "2024-05-06T12:30:00", "extra": [0.1, None, None, {"opened": None, "extra": None}]},
    ),
    "pydantic from a row": (Ticket(opened=pd.NaT, extra=pd.NaT), {"opened": None, "extra": None}),
    "keys": (
        {1: 0, np.float32(0.1): 0, None: 0, Team.BILLING: 0, NOON.date(): 0, ("é", 1): 0},
        dict.fromkeys(["1", "0.1", "null", "billing", "2024-05-06", '["é", 1]'], 0),
    ),
    "table": (TABLE, ROWS),
    "row": (TABLE.iloc[0:1, 1:2].iloc[0], {"share of": 0.1}),
    "tuple row": (next(TABLE[["n"]].itertuples()), {"Index": 0, "n": 1}),
    "columns": (
        [pd.array([0.1, None], "Float32"), pd.Categorical(["a", None]), TABLE.columns],
        [[0.1, None], ["a", None], ["n", "share of", 2024]],
    ),
    "repeated reference": ([shared_list := [1], shared_list], [[1], [1]]),
}


def get_prompts(decider, state, questions):
    return decider.decide(state, questions, debug=True)["x_jev"]["prompts"]


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_python_state_matches_http_prompt(decider, server, name):
    value, json_value = EQUIVALENTS[name]
    response = server.post_decision({"state": json_value, "questions": NOUL}, debug=1)
    assert get_prompts(decider, value, NOUL) == response["x_jev"]["prompts"]


def test_submit_accepts_series_as_body(decider):
    row = pd.Series({"state": {"n": np.int64(1)}, "questions": NOUL})
    assert decider.submit(row).result() == decider.decide({"n": 1}, NOUL)


TEAMS = pd.Series(["billing", "shipping", "billing"])


@pytest.mark.parametrize(
    "criteria, json_value",
    [
        (TEAMS.unique(), ["billing", "shipping"]),
        (TEAMS.astype("category").unique(), ["billing", "shipping"]),
        (TEAMS.drop_duplicates(), ["billing", "shipping"]),
        (Team, ["billing", "shipping"]),
        (pd.Series([3, 1, 3]).unique(), ["3", "1"]),
        (pd.Series({"billing": "Money", "shipping": None}), {"billing": "Money", "shipping": None}),
        ({Team.BILLING: "Money", 7: None}, {"billing": "Money", "7": None}),
    ],
)
def test_criteria_accept_column_or_enum(decider, criteria, json_value):
    python_questions, json_questions = (
        {"q": {"type": "choice", "criteria": value}} for value in (criteria, json_value)
    )
    assert get_prompts(decider, "late", python_questions) == get_prompts(decider, "late", json_questions)


def test_typesafe_sdk_questions_match_their_json(decider):
    questions = {
        "late": sdk.Noul(instructions="Is it late?"),
        "sure": sdk.Noul(criteria={"true": "It is"}),
        "team": sdk.Choice(instructions={"task": "Who?"}, criteria={"billing": "Money", "shipping": None}),
        "mood": sdk.Score(criteria=("calm", {"level": "angry"})),
    }
    json_questions = {id: question.model_dump(mode="json") for id, question in questions.items()}
    assert get_prompts(decider, "late", questions) == get_prompts(decider, "late", json_questions)


def make_nested_list(depth, width=1):
    value = 0
    for _ in range(depth):
        value = [value] * width
    return value


def test_conversion_allows_max_depth():
    assert to_json_value(make_nested_list(limits.MAX_DEPTH), "state") == make_nested_list(limits.MAX_DEPTH)


def test_conversion_rejects_self_referential_model():
    ticket = Ticket()
    ticket.extra = [ticket]
    with pytest.raises(RequestError, match=r"^state\.extra.*cycle"):
        to_json_value(ticket, "state")


CYCLE = {"a": []}
CYCLE["a"].append(CYCLE)
INVALID_STATES = {
    "unknown": ({"a": [0, 1j]}, "state.a.1", "complex"),
    "set": ({"a": {1}}, "state.a", "sort it"),
    "path": (Order(Team.BILLING, Path("a.png")), "state.lines", "an image in images"),
    "image": ([make_test_image(1)], "state.0", "an image in images"),
    "unknown in a model": (Ticket(extra=object()), "state.extra", "object"),
    "months": (np.timedelta64(1, "M"), "state", "timedelta64"),
    "cycle": (CYCLE, "state.a.0", "cycle"),
    "keys": ({"a": {1: 0, "1": 0}}, "state.a", "both convert to '1'"),
    "labels": (pd.Series([1, 2], ["a", "a"]), "state", "both convert to 'a'"),
    "columns": ({"a": pd.DataFrame([[1, 2]], columns=["b", "b"])}, "state.a", "both convert to 'b'"),
    "deep": (make_nested_list(5000), "state", "levels deep"),
    "too many values": (make_nested_list(40, width=100), "state", "JSON values"),
}


@pytest.mark.parametrize("name", INVALID_STATES)
def test_conversion_error_names_invalid_state_field(decider, name):
    state, param, expected_message = INVALID_STATES[name]
    with pytest.raises(RequestError, match=expected_message) as error_info:
        decider.decide(state, NOUL)
    assert error_info.value.param == param


@pytest.mark.parametrize(
    "question, param, expected_message",
    [
        ({"type": "choice", "criteria": pd.Series(["a", None]).unique()}, "criteria", "dropna"),
        (sdk.Noul(instructions=["Like", sdk.Image(encode_image(make_test_image(1)))]), "instructions.1.data", "assets"),
        (sdk.Box(instructions="The dog"), "type", "not supported"),
    ],
)
def test_conversion_error_names_invalid_question_field(decider, question, param, expected_message):
    with pytest.raises(RequestError, match=expected_message) as error_info:
        decider.decide("", {"q": question})
    assert error_info.value.param == f"questions.q.{param}"


def test_http_rejects_nan(server):
    content = '{"state": [NaN], "questions": {"q": {"type": "noul"}}}'
    assert server.client.post("/v1/systemone", content=content).is_client_error
