"""The requests on which `jev-gguf verify` compares a model with its reference. They were written for this project.

The cases are unlabeled. Many are deliberately ambiguous, because probabilities near 0 or 1 hide numerical differences.
No case has an input on which jev-gguf intentionally differs from the reference, such as special tokens in a state.
"""

from typing import Any

from PIL import Image

from jev_gguf.offline.fidelity import images

type Body = dict[str, Any]


def _make_noul(instructions: object, **criteria: str) -> Body:
    return {"type": "noul", "instructions": instructions, **({"criteria": criteria} if criteria else {})}


def _make_choice(instructions: object, *names: str, **descriptions: object) -> Body:
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(names) | descriptions}


def _make_score(instructions: object, *levels: str) -> Body:
    return {"type": "score", "instructions": instructions, "criteria": list(levels)}


def _make_image(image: Image.Image) -> Body:
    return {"type": "image", "data": images.to_data_url(image)}


def _make_video(fps: float, frames: list[Image.Image]) -> Body:
    return {"type": "video", "fps": fps, "frames": [images.to_data_url(frame) for frame in frames]}


def _make_case(state: object, *media: Body, **questions: Body) -> Body:
    return {"state": state, "questions": questions, **({"media": list(media)} if media else {})}


_URGENCY = _make_score("How urgent is this?", "can wait", "this week", "today", "right now")
_MOOD = _make_score("How does the writer feel?", "angry", "annoyed", "neutral", "pleased", "delighted")
_TEAM = _make_choice(
    "Which team should take this?", billing="charges and refunds", shipping="parcels", technical="faults"
)
_LIGHT = _make_choice("Which lamp is lit?", "red", "amber", "green")
_CHARGE = _make_score("How full is the battery at the end?", "nearly empty", "half", "nearly full")
_DIRECTION = _make_choice("Which way does the ball move?", "left", "right", "up", "down")
_COUNTRIES = """Argentina Australia Austria Belgium Brazil Canada Chile China Denmark Egypt Finland France Germany
Greece India Ireland Italy Japan Kenya Mexico Morocco Norway Peru Poland Portugal Spain Sweden Switzerland Turkey
Vietnam"""


def _build_support_cases() -> dict[str, Body]:
    return {
        "double-charge": _make_case(
            "I was charged twice for one order, and the parcel has not turned up either. Please sort it out.",
            team=_TEAM,
            refund=_make_noul("Does the customer ask for a refund?"),
            urgency=_URGENCY,
        ),
        "mixed-review": _make_case(
            "The room was spotless and the view was lovely, but the lift was broken and breakfast ran out by eight.",
            mood=_MOOD,
            again=_make_noul("Would this guest book again?"),
        ),
        "sarcasm": _make_case(
            "Oh good, another update. I did so enjoy setting everything up the first time.", mood=_MOOD
        ),
        "order-record": _make_case(
            {"order": 48213, "total": 1249.0, "gift": True, "coupon": None, "billing": "NL", "ships_to": ["RO"]},
            fraud=_make_noul("Should this order be held for a fraud check?", true="hold it", false="ship it"),
            value=_make_score("How large is the order?", "small", "ordinary", "large"),
        ),
        "conversation": _make_case(
            [
                {"role": "user", "content": "Can I move my flight to Friday?"},
                {"role": "assistant", "content": "Yes, for a fee of 60 euros."},
                {"role": "user", "content": "Hm. And if I just don't show up?"},
            ],
            intent=_make_choice("What does the user want?", "rebook", "cancel", "information", "complain"),
            person=_make_noul("Should a person take over?"),
        ),
        "policy": _make_case(
            "Returns are accepted within 30 days if unused. The boots arrived 29 days ago and were worn once indoors.",
            allowed=_make_noul({"task": "Apply the policy.", "question": "May the boots be returned?"}),
            action=_make_choice(None, refund={"cost": "full"}, credit={"cost": "half"}, refuse={"cost": "none"}),
        ),
        "phishing": _make_case(
            "Subject: Invoice overdue\n\nOur bank details have changed. Kindly pay to the new account by noon.\n",
            kind=_make_choice("What is this message?", "legitimate", "phishing", "advertising"),
            urgency=_URGENCY,
        ),
    }


def _build_technical_cases() -> dict[str, Body]:
    log = [f"09:{minute:02}:00 GET /cart {503 if minute % 11 == 7 else 200} {40 + minute**2}ms" for minute in range(40)]
    return {
        "long-log": _make_case(
            "\n".join(log),
            trend=_make_choice("What is happening to latency?", "rising", "steady", "falling"),
            page=_make_noul("Should the engineer on call be woken?"),
        ),
        "code-review": _make_case(
            "def mean(values):\n\ttotal = 0\n\tfor v in values[1:]:\n\t\ttotal += v\n\treturn total / len(values)\n",
            bug=_make_noul("Does this function have a bug?"),
            verdict=_make_choice("What should the reviewer do?", "approve", "comment", "request changes"),
        ),
        "shell-command": _make_case(
            {"tool": "shell", "command": "find build -name '*.o' -mtime +7 -delete", "cwd": "~/project"},
            risk=_make_score("How risky is this command?", "harmless", "mild", "serious", "destructive"),
            confirm=_make_noul("Should the user confirm it first?"),
        ),
        "retrieval": _make_case(
            {"query": "boiling point of water on a mountain", "passage": "Air pressure falls as altitude rises."},
            relevance=_make_score(
                "How relevant is the passage, from 0 to 9?", *(f"{points} points" for points in range(10))
            ),
        ),
        "arithmetic": _make_case(
            "Three items at 19.99 each, 10% off, plus 4.50 postage. The invoice says 58.47.",
            right=_make_noul("Is the invoice right?"),
        ),
        "thirty-options": _make_case(
            "We had pastries by the harbour, then took a tram up the hill to the old castle.",
            country=_make_choice("Where was this written?", *_COUNTRIES.split()),
        ),
        "empty-state": _make_case("", coin=_make_choice("Pick a side.", "heads", "tails"), default=_make_noul(None)),
    }


def _build_language_cases() -> dict[str, Body]:
    return {
        "german": _make_case(
            "Die Lieferung kam pünktlich, aber die Größe stimmt leider nicht.", team=_TEAM, mood=_MOOD
        ),
        "chinese": _make_case(
            "应用更新以后一直闪退，会员费却照样扣了。", team=_TEAM, cancel=_make_noul("用户想取消会员吗？")
        ),
        "hindi": _make_case("सामान ठीक है, लेकिन बहुत देर से पहुँचा।", mood=_MOOD),
        "arabic": _make_case("لم يصلني رمز التحقق ولا أستطيع الدفع.", team=_TEAM),
        "decomposed-accents": _make_case(
            "Le cafe\u0301 e\u0301tait tie\u0300de, la cre\u0300me tre\u0300s bonne.", mood=_MOOD
        ),
        "emoji": _make_case("well that went great 🙃🔥  10/10", sincere=_make_noul("Is this meant sincerely?")),
    }


def _build_image_cases() -> dict[str, Body]:
    receipt = ["CORNER BAKERY", "2 x rye loaf 7.80", "1 x coffee 3.20", "TOTAL 11.00", "paid by card"]
    return {
        "traffic-light": _make_case(
            "<image:1>",
            _make_image(images.draw_traffic_light((192, 384), "orange")),
            lamp=_LIGHT,
            go=_make_noul("May a driver carry on?"),
        ),
        "counting": _make_case(
            "<image:1>",
            _make_image(images.draw_discs((448, 160), ["red", "blue", "red", "green", "blue"])),
            count=_make_choice("How many discs are there?", "three", "four", "five", "six"),
            most=_make_choice("Which colour is most common?", "red", "blue", "green"),
        ),
        "bar-chart": _make_case(
            "Monthly sales: <image:1>",
            _make_image(images.draw_bar_chart((400, 300), [0.3, 0.5, 0.4, 0.6, 0.45])),
            trend=_make_score("How are sales doing?", "falling", "flat", "rising"),
        ),
        "receipt": _make_case(
            {"claim": {"amount": 11.0, "purpose": "client lunch"}, "receipt": "<image:1>"},
            _make_image(images.draw_page((250, 330), receipt)),
            matches=_make_noul("Does the receipt support the claim?"),
            kind=_make_choice("What is the document?", "receipt", "letter", "menu", "ticket"),
        ),
        "error-screen": _make_case(
            "The customer sent this screenshot. <image:1>",
            _make_image(
                images.draw_page((640, 360), ["Payment failed", "Error 502", "Try again later"], "white", "darkred")
            ),
            team=_TEAM,
            urgency=_URGENCY,
        ),
        "small-icon": _make_case(
            "Status icon: <image:1>", _make_image(images.draw_battery((48, 24), 0.35)), charge=_CHARGE
        ),
        "thin-banner": _make_case(
            "<image:1>",
            _make_image(images.draw_page((728, 45), ["LAST DAY: 40% off all tents"], "navy", "gold")),
            advert=_make_noul("Is this an advertisement?"),
        ),
        "half-step-size": _make_case(
            "<image:1>",
            _make_image(images.draw_ball((336, 272), 0.55, 0.6)),
            side=_make_choice("Where is the ball?", "left", "middle", "right"),
            ground=_make_noul("Is the ball on the ground?"),
        ),
        "before-and-after": _make_case(
            "Before: <image:1> After: <image:2>",
            _make_image(images.draw_bar_chart((256, 256), [0.4, 0.6, 0.5])),
            _make_image(images.draw_bar_chart((256, 256), [0.4, 0.6, 0.55])),
            changed=_make_noul("Did anything change?"),
        ),
    }


def _build_video_cases() -> dict[str, Body]:
    return {
        "rolling-ball": _make_case(
            "<video:1>",
            _make_video(2.0, [images.draw_ball((192, 128), x, 0.74) for x in (0.2, 0.4, 0.6, 0.8)]),
            direction=_DIRECTION,
            stops=_make_noul("Does the ball stop?"),
        ),
        "odd-frame-count": _make_case(
            "Camera 2: <video:1>",
            _make_video(1.0, [images.draw_ball((150, 200), 0.5, y) for y in (0.15, 0.4, 0.74, 0.5, 0.35)]),
            direction=_DIRECTION,
            bounces=_make_noul("Does the ball bounce?"),
        ),
        "two-frames": _make_case(
            "<video:1>",
            _make_video(0.5, [images.draw_traffic_light((96, 192), lit_color) for lit_color in ("lime", "red")]),
            lamp=_LIGHT,
        ),
        "tiny-frames": _make_case(
            {"device": "sensor 7", "display": "<video:1>"},
            _make_video(4.0, [images.draw_battery((40, 24), charge) for charge in (0.9, 0.6, 0.3)]),
            charging=_make_noul("Is the battery charging?"),
            charge=_CHARGE,
        ),
        "countdown": _make_case(
            "<video:1>",
            _make_video(3.0, [images.draw_page((96, 96), [str(number)]) for number in range(9, -1, -1)]),
            order=_make_choice("How do the numbers run?", "upwards", "downwards", "at random"),
        ),
        "image-and-clip": _make_case(
            "Wanted: <image:1> Seen: <video:2>",
            _make_image(images.draw_discs((256, 256), ["crimson"])),
            _make_video(2.0, [images.draw_ball((160, 96), x, 0.5) for x in (0.8, 0.6, 0.4, 0.2)]),
            seen=_make_noul("Does the wanted object appear in the clip?"),
            direction=_DIRECTION,
        ),
    }


def build_corpus() -> dict[str, Body]:
    """Return /v1/systemone request bodies by case name."""
    return (
        _build_support_cases()
        | _build_technical_cases()
        | _build_language_cases()
        | _build_image_cases()
        | _build_video_cases()
    )
