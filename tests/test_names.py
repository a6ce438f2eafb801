import re
from collections import Counter
from pathlib import Path

import agentteam


def test_no_class_name_is_defined_twice():
    sources = (path.read_text() for path in Path(agentteam.__file__).parent.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
