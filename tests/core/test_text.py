import pytest

from agentteam.core.text import decode

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("text", ["£5 a day", "garçon", "Größe?", "½ cup of naïve œuvre", "plain text"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_short_text_in_the_encodings_of_common_editors(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text", ["", "\x1b[31mFAILED\x1b[0m", "%PDF is a format", "1 +AGE- ~{x~}", "x" * 300_000 + "é"], ids=len
)
def test_utf8_is_never_taken_for_something_else(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("# 计算所有订单的总金额\ndef total(): ...\n", "gbk"),
        ("這是一個測試檔案，請閱讀。", "big5"),  # noqa: RUF001
        ("これはテストです。", "shift_jis"),
        ("안녕하세요 세계", "cp949"),
        ("Привет, мир! Это тест.", "cp1251"),
    ],
)
def test_text_in_the_code_pages_of_other_languages(text, encoding):
    assert decode(text.encode(encoding)) == text
