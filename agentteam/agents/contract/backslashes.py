r"""LaTeX in JSON, written with single backslashes. `\sqrt` is no escape at all, and `\frac` reads as a form feed."""

import re

_NO_ESCAPE = re.compile(r'(\\\\)|\\(?=[^"/bfnrtu]|u(?![0-9a-fA-F]{4}))')
_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\r": "r", "\t": "t", "\n": "n"}
# Real text has line breaks and tabs too, so those count only before the rest of a known command.
_MEANT_AS_LATEX = re.compile(
    r"[\a\b\f\v](?=[a-z]{2})|\r(?=(?:ight\w*|ho|floor|ceil|angle|m|vert|brace)(?![a-z]))"
    r"|\t(?=ext(?:bf|it|rm|tt)?\{|(?:frac|binom|imes|heta|herefore|riangle|ilde)(?![a-z]))"
    r"|(?<![\n\t])\t(?=(?:o|anh?|au|op)(?![A-Za-z]))"
    r"|\n(?=(?:eq|abla|otin|mid|leq|geq)(?![A-Za-z])|e ?[-\d\\]|ot ?[\\=]|eg [A-Z(\\])"
    r"|(?:^|(?<=[$({=]))\n(?=[eu](?![A-Za-z.]))|(?<=\w )\n(?=[eu](?: |\Z))"
)


def escaped(json_text: str) -> str:
    """With every backslash doubled that starts no escape."""
    return _NO_ESCAPE.sub(lambda match: match[1] or "\\\\", json_text)


def restored(text: str) -> str:
    """A decoded string, with a backslash again where a command was read as a control character."""
    return _MEANT_AS_LATEX.sub(lambda match: "\\" + _LETTERS[match[0]], text)
