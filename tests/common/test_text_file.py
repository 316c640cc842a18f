import pytest

from jev_gguf.errors import JevError
from tests.offline.inputs.helpers import read_input_rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Er sagte „Gruß“ und ging zurück, für immer", "cp1252"),
        ("Le NESCAFÉ® a été livré très tard à côté", "cp1252"),
        ("Il a dit «\xa0c’est cassé\xa0» et il est parti très fâché", "cp1252"),
        ("ATÉ AMANHÃ… não há devolução", "cp1252"),
        ("It’s £5 – and the señor at the café won’t refund it", "cp1252"),
        ("Très bien", "cp1252"),
        ("£5", "cp1252"),
        ("déjà vu", "cp1252"),
        ("España", "cp1252"),
        ("Paczka nie dotarła, proszę o zwrot pieniędzy", "cp1250"),
        ("Siparişim gelmedi, lütfen ödememi iade edin", "cp1254"),
        ("Prašau grąžinti pinigus už užsakymą", "cp1257"),
        ("Посылка опоздала, верните деньги", "cp1251"),
        ("Το δέμα άργησε πολύ", "cp1253"),
        ("荷物が届きません", "shift_jis"),
        ("我的包裹还没有到，请退款", "gbk"),
    ],
)
def test_legacy_encoding_is_detected_and_logged(tmp_path, caplog, text, encoding):
    assert read_input_rows(tmp_path / "t.csv", f'text\nplain\n"{text}"\n'.encode(encoding)) == [(1, "plain"), (2, text)]
    assert "is not UTF-8; reading it as" in caplog.text


@pytest.mark.parametrize("text", ["a +AGkAbQBw- b", "\x1b[31mERR\x1b[0m\x07", "<meta charset=koi8-r> é", "GIF89a"])
def test_utf_8_is_not_misdetected(tmp_path, caplog, text):
    assert read_input_rows(tmp_path / "t.txt", text, as_text=True) == [("t.txt", text)]
    assert "not UTF-8" not in caplog.text


@pytest.mark.parametrize("valid_row_count", [1, 10, 60])
@pytest.mark.parametrize("word", ["café", "荷物"])
def test_invalid_byte_raises_with_line_number_unless_encoding_is_specified(tmp_path, caplog, word, valid_row_count):
    valid_prefix = ("text\n" + f"{word}\n" * valid_row_count).encode()
    message = f"line {valid_row_count + 2} is not utf-8"
    with pytest.raises(JevError, match=f"{message}.*--encoding"):
        read_input_rows(tmp_path / "t.csv", valid_prefix + b"caf\xe9\n")
    texts = [text for _, text in read_input_rows(tmp_path / "t.csv", encoding="utf-8")]
    assert texts == [word] * valid_row_count + ["caf\ufffd"]
    assert caplog.text.count(message) == 1


def test_table_with_nul_bytes_is_read_as_text(tmp_path):
    assert read_input_rows(tmp_path / "t.csv", "id,text\n1,here\n2,there\0\n\0\0\0") == [("1", "here"), ("2", "there")]
