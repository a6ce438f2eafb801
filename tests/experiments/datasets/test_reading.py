import codecs
import datetime
import gzip
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from agentteam.core.errors import UsageError
from agentteam.experiments import datasets
from agentteam.experiments.datasets import documents, tables

pytestmark = pytest.mark.quick

CSV = 'id,question,answer\n007,"Café, or ""thé""?",2.50\nb,"Two\nlines; 5 €",016\n'
JSONL = (
    '{"id": "007", "question": "Café, or \\"thé\\"?", "answer": 2.50}\n'
    '{"id": "b", "question": "Two\\nlines; 5 €", "answer": "016"}\n'
)
ARRAY = "[" + JSONL.strip().replace("}\n", "},\n") + "]"
YAML = '- id: 007\n  question: Café, or "thé"?\n  answer: 2.50\n'
YAML += "- id: b\n  question: |\n    Two\n    lines; 5 €\n  answer: 016\n"
CLEAN = {"a.csv": CSV, "a.jsonl": JSONL, "a.json": ARRAY, "a.yaml": YAML}
ROWS = [
    ("007", {"question": 'Café, or "thé"?', "answer": "2.50"}),
    ("b", {"question": "Two\nlines; 5 €", "answer": "016"}),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, **options):
    if content is not None:
        with open(name, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
    usual = {"columns": {}, "required": ["question", "answer"], "optional": ["image"], "sample": None, "seed": 1}
    return datasets.read(name, **usual | options)


def rows(*arguments, **options):
    return [(row.id, row.values) for row in read(*arguments, **options)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_name_with_dots_is_a_part_of_an_object(name):
    nested = [{"question": {"Stem": "Why?", "key": {"text": "So."}}, "level": "easy"}] * 2
    parquet.write_table(pyarrow.Table.from_pylist(nested), "a.parquet")
    content = json.dumps(nested) if name == "a.jsonl" else None
    columns = {"question": "question.stem", "answer": "question.key.text"}
    assert rows(name, content, columns=columns)[1] == ("2", {"question": "Why?", "answer": "So."})
    with pytest.raises(UsageError, match=r"Its columns are: .*question\.key\.text"):
        rows(name)


def test_a_table_without_a_header_is_told_to_get_one():
    with pytest.raises(UsageError, match=r"(?s)has no header.*--column question=NAME --column answer=NAME"):
        rows("a.csv", "Capital of Peru?,Lima\nCapital of Chile?,Santiago\n")


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    ("encoding", "line_end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("cp1252", "\r")],
)
def test_every_format_in_every_encoding(name, encoding, line_end):
    assert rows(name, CLEAN[name].replace("\n", line_end).encode(encoding)) == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'sep=;\nID;Question ;ANSWER;\n007;"Café, or ""thé""?";2.50;\n;;;\n\nb;"Two\nlines; 5 €";016;\n;;;\n'),
        ("a.csv", f"Question\nExported, with care, today\n\n{CSV}"),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", CSV.replace("b,", "id,question,answer\nb,")),
        ("a.CSV", CSV.replace("é", "e\u0301").replace("5 €", "5\xa0€").replace(",2.50", ", 2.50 ")),
        ("a.tsv", 'id\tquestion\tanswer\n007\tCafé, or "thé"?\t2.50\nb\t"Two\nlines; 5 €"\t016\n'),
        ("a.jsonl", ARRAY),
        ("a.jsonl", "// mine\n" + JSONL.replace("}\n", "}\n\n{}\n\ufeff")),
        ("a.json", JSONL),
        ("a.json", ARRAY.replace("]", ",]")),
        ("a.json", f'{{"name": "Quiz", "questions": {ARRAY}}}'),
        ("a.json", json.dumps(dict(ROWS))),
        ("a.json", json.dumps({"id": ["007", "b"], **{key: [row[key] for _, row in ROWS] for key in ROWS[0][1]}})),
        ("a.json", json.dumps({key: {id: {"id": id, **row}[key] for id, row in ROWS} for key in ("id", *ROWS[0][1])})),
        ("a.yml", f"rows:\n{YAML}"),
    ],
)
def test_files_as_people_save_them(name, content):
    assert rows(name, content) == ROWS


def test_windows_punctuation_is_not_taken_for_another_code_page():
    question = "“A” “B” — which is 2³ m²… Größe, maçã?"
    assert rows("a.tsv", f"question\tanswer\n{question}\t1".encode("cp1252"))[0][1]["question"] == question


@pytest.mark.parametrize(
    ("question", "encoding", "named"),
    [
        ("Is £5 a lot?", "utf-8-sig", None),
        ("Is £5 a lot?", "cp1252", "Windows-1252"),
        ("Is £5 a lot?", "utf-16", "UTF-16"),
        ("Где ключи от дома?", "cp1251", "Windows-1251"),
        ("いくつですか", "cp932", "CP932"),
    ],
)
def test_an_encoding_other_than_utf8_is_named_with_some_text(question, encoding, named):
    notes = []
    found = rows("a.csv", f"question,answer\n{question},1\n".encode(encoding), warn=notes.append)
    assert found[0][1]["question"] == question
    expected = f"a.csv is read as {named}. If '{question},1' looks wrong, save the file as UTF-8."
    assert notes == ([expected] if named else [])


@pytest.mark.parametrize(
    "content", ["question,answer\nGröße,1\n".encode("mac-roman"), CSV.encode() + "c,é,1\n".encode("cp1252")]
)
def test_a_misread_file_shows_in_the_note(content):
    notes = []
    read("a.csv", content, warn=notes.append)
    assert "looks wrong" in notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(encoding):
    content = "question,answer\n" + f"{'long ' * 50_000},1\n" * 5 + "Café?,2\n"
    assert rows("a.csv", content.encode(encoding))[-1][1]["question"] == "Café?"


@pytest.mark.parametrize("name", CLEAN)
def test_gzipped_files(name):
    assert rows(f"{name}.gz", gzip.compress(CLEAN[name].encode("utf-16"))) == ROWS
    assert rows(f"{name}.gz", CLEAN[name]) == ROWS  # a browser has unpacked it


def test_a_workbook_is_read_as_it_was_typed():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me", "first", "of", "all"])
    sheet = workbook.create_sheet("Quiz")
    answers = [18.0, 0.1 + 0.2, 0.25, True, datetime.datetime(1969, 7, 20), "2.50"]
    for row in (["A title"], [], ["ID", "Question", "Answer"], *([n, "Why?", it] for n, it in enumerate(answers, 7))):
        sheet.append(row)
    sheet["A4"].number_format, sheet["C6"].number_format = "000", "0%"
    sheet["F5"] = "a remark in the margin"
    workbook.save("a.xlsx")
    found = {id: values["answer"] for id, values in rows("a.xlsx")}
    assert found == {"007": "18", "8": "0.3", "9": "25%", "10": "true", "11": "1969-07-20", "12": "2.50"}
    sheet["C5"] = "#DIV/0!"
    workbook.save("a.xlsx")
    with pytest.raises(UsageError, match=r"a.xlsx:5: 'answer' has no value"):
        read("a.xlsx")


@pytest.mark.parametrize(
    ("name", "header", "row"), [("a.csv", "question,answer\n", "q,\n"), ("a.jsonl", "", '{"a":1}\n')]
)
def test_too_many_rows_are_refused_before_any_is_checked(name, header, row):
    with pytest.raises(UsageError, match=rf"^{name} has more rows than the limit of 1,000,000"):
        read(name, header + row * 1_000_001)


def test_a_tsv_without_quoting_keeps_its_quotation_marks():
    assert rows("a.tsv", 'question\tanswer\n"Hi" means?\thello\n')[0][1]["question"] == '"Hi" means?'


def test_rows_without_ids_are_numbered_and_know_their_line():
    found = list(read("a.csv", 'Title\nquestion,answer,image\n"a\nb",1,\n\n,,\nc,0,c.png\n'))
    assert [(row.id, row.where, row.values.get("image")) for row in found] == [
        ("1", "a.csv:3", None),
        ("2", "a.csv:7", "c.png"),
    ]


def test_columns_are_mapped_unless_the_file_already_has_our_names():
    columns = {"id": "idx", "question": "problem", "answer": "expected_answer"}
    theirs = "idx,question,Problem,Expected Answer,secret\n5,no,yes,1,x\n"
    assert rows("a.csv", theirs, columns=columns) == [("5", {"question": "yes", "answer": "1"})]
    assert rows("a.csv", CSV, columns=columns) == ROWS


def test_nested_values_become_json_and_code_keeps_its_indentation():
    line = '{"question": "    a\\n    b\\n", "answer": [1.10, {"é": null}, false], "image": NaN}'
    assert rows("a.jsonl", line) == [("1", {"question": "    a\n    b", "answer": '[1.10, {"é": null}, false]'})]


@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_json_may_break_off_anywhere_between_two_reads(chunk, monkeypatch):
    monkeypatch.setattr(documents, "_CHUNK", chunk)
    found = read("a.json", "```json\n// a comment\n" + ARRAY.replace("€", "\\u20ac") + "\n```")
    assert [(row.where, row.values) for row in found] == [("a.json:3", ROWS[0][1]), ("a.json:4", ROWS[1][1])]


def test_only_a_closing_line_is_taken_for_a_sum():
    assert [row.id for row in read("a.csv", "id,question,answer\ntotal,a,1\nTotal of x,Total,2\n")] == [
        "total",
        "Total of x",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "007,again,1\n", r"a.csv:5: duplicate id '007', first used at a.csv:2"),
        ("a.csv", CSV + ",no id,1\n", r"a.csv:5: this row has no id"),
        ("a.csv", CSV + "c,,1\nd,why,\n", r"a.csv:5: 'question' has no value.*\na.csv:6: 'answer' has no value"),
        ("a.csv", "Title\nquestoin,answer\na,1\n", r"a.csv:2: there is no column 'question'. Did you mean 'questoin'"),
        ("a.csv", "question,answer,Answer\na,1,2\n", r"a.csv:1: two columns are called 'answer'"),
        ("a.csv", CSV + "c,So, why?,1\n", r"a.csv:5: this row has 4 cells"),
        ("a.csv", "question,answer,image\na,1,\nSo, why?,1,\n", r"a.csv:3: this row has 4 cells"),
        ("a.csv", CSV + 'c,"open,1\nd,e,2\n', r"a.csv:5: the quotes in this row don't pair up"),
        ("a.csv", "question,answer\n", r"a.csv has no rows"),
        ("a.csv", "question,answer\na,1\nb,2\nTotal,3\n\n", r"a.csv:4: .*'Total'.*Remove it"),
        ("a.csv", "question;answer\na;1\nGrand total:;1\n", r"a.csv:3: .*'Grand total:'"),
        ("a.csv", b"PK\x03\x04...", r"not a text file"),
        ("a.csv", codecs.BOM_UTF8 + b"question,answer\n\xe9?,1\n", r"read as Windows-1252. .*save the file as UTF-8"),
        pytest.param(
            "a.csv", f"{CSV}c,{'x' * 2**20},1\n".encode() + b"d,\xe9?,1\n", r"a.csv:6: this line is not in", id="late"
        ),
        ("a.jsonl", JSONL + '{"id": "c", "question": "cut\n' + JSONL, r"a.jsonl:3: this row is not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "\\sqrt 2"}', r"a.jsonl:3: .*Write each backslash twice"),
        ("a.jsonl", JSONL + "hello\n", r"a.jsonl:3: expected a row"),
        ("a.jsonl", '{"question": "a", "answer": 1, "answer": 2}', r"a.jsonl:1: the key 'answer' stands twice"),
        ("a.jsonl", '{"question": ' + "[" * 100_000, r"a.jsonl:1: this row nests too deeply"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", r"Git LFS pointer"),
        ("a.json", ARRAY[:-1], r"a.json:1: the list that opens here is never closed"),
        ("a.yaml", YAML + "  answer: 3\n", r"a.yaml:9: duplicate key 'answer'"),
        ("a.yaml", YAML + "- question: a: b\n", r"a.yaml:9: .*quote text"),
        ("a.yaml", "- &a {question: *a}", r"nests too deeply"),
        ("a.parquet", "question,answer\n", r"a.parquet can't be read as Parquet"),
        ("a.xlsx", "", r"a.xlsx can't be read as an Excel workbook"),
        ("a.xls", "", r"Save it as .jsonl"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], r"Can't read a.csv.gz: .*again"),
        ("a.jsonl.gz", b"\x1f\x8b\x08" + bytes(range(60)), r"Can't read a.jsonl.gz: .*again"),
        ("a.yaml", '- question: "\\U99999999"', r"a.yaml:1: .*names no character"),
        ("gone.csv", None, r"Can't read the dataset gone.csv: No such file"),
    ],
)
def test_a_mistake_is_named_before_any_row_is_given(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content, sample=1)


def test_a_sample_depends_on_seed_and_id_alone():
    def ids(order, sample, seed=1):
        content = "id,question,answer\n" + "".join(f"{number},q,a\n" for number in order)
        return [int(id) for id, _ in rows("a.csv", content, sample=sample, seed=seed)]

    small, large = ids(range(100), 5), ids(range(100), 30)
    assert (len(small), len(large)) == (5, 30)
    assert set(small) < set(large)
    assert ids(reversed(range(100)), 30) == sorted(large, reverse=True)
    assert ids(range(100), 30, seed=2) != large
    assert len(ids(range(100), 500)) == 100


def test_parquet_with_images_as_data_uris_and_as_bytes():
    table = {
        "id": [7, 8],
        "question": ["One?", "Two?"],
        "answer": pyarrow.array([0.1, 18], "float32"),
        "image": ["data:image/png;base64,AAAA", ""],
        "image_preview": [{"bytes": b"\x89PNG", "path": None}, None],
    }
    parquet.write_table(pyarrow.table(table), "a.parquet")
    assert rows("a.parquet") == [
        ("7", {"question": "One?", "answer": "0.1", "image": "data:image/png;base64,AAAA"}),
        ("8", {"question": "Two?", "answer": "18"}),
    ]
    assert rows("a.parquet", columns={"image": "image_preview"})[0][1]["image"] == b"\x89PNG"
    with pytest.raises(UsageError, match="there is no column 'truth'"):
        read("a.parquet", required=["truth"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_rows_are_not_all_held_at_once(name):
    many = [{"question": "?", "answer": "1", "image": f"{number:05}" * 20_000} for number in range(300)]
    if name == "a.parquet":
        parquet.write_table(pyarrow.Table.from_pylist(many), name)
    else:
        read(name, json.dumps(many) if name == "a.json" else "\n".join(map(json.dumps, many)))
    tracemalloc.start()
    try:
        total = sum(len(row.values["image"]) for row in read(name))
        assert tracemalloc.get_traced_memory()[1] < total / 3
    finally:
        tracemalloc.stop()


def workbook_of(answers):
    workbook = openpyxl.Workbook()
    for row in (["question", "answer"], *(["Why?", answer] for answer in answers)):
        workbook.active.append(row)
    return workbook


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (datetime.datetime(2024, 3, 1), "mmmm\\ yyyy", "March 2024"),
        (datetime.datetime(2024, 3, 1), "[$-409]d\\-mmm\\-yy;@", "1-Mar-24"),
        (datetime.datetime(2024, 3, 1, 9, 5), "DD.MM.YYYY hh:mm", "01.03.2024 09:05"),
        (datetime.datetime(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.time(14, 30), "h:mm", "14:30"),
        (datetime.time(14, 30), "h:mm AM/PM", "2:30 PM"),
        (datetime.time(0, 3, 7, 500_000), "mm:ss.0", "03:07.5"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        (100 / 3, "0.00", "33.33"),
        (2.5, "0", "3"),
        (2.5, "0.0##", "2.5"),
        (1 / 3, "0.0%", "33.3%"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (1200, "#,##0\\ [$€-407]", "1,200 €"),
        (-500, "#,##0_);[Red](#,##0)", "-500"),
        (-1200, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"_);_(@_)', "-$1,200"),
        (2_500_000, '0.0,," million"', "2.5 million"),
        (1.75, "# ?/?", "1 3/4"),
        (5551234, "000\\-0000", "555-1234"),
        (6.022e23, "0.00E+00", "6.022e+23"),
    ],
)
def test_a_cell_is_what_excel_shows(value, code, shown):
    workbook = workbook_of([value])
    workbook.active["B2"].number_format = code
    workbook.save("a.xlsx")
    assert rows("a.xlsx")[0][1]["answer"] == shown


def test_hidden_rows_and_other_sheets_are_left_out_and_named():
    workbook, notes = workbook_of(["seen", "hidden", "also seen"]), []
    workbook.active.row_dimensions[3].hidden = True
    workbook.create_sheet("Part two").append(["question", "answer"])
    workbook.save("a.xlsx")
    assert [values["answer"] for _, values in rows("a.xlsx", warn=notes.append)] == ["seen", "also seen"]
    assert "Part two" in notes[0]
    assert "1 hidden row" in notes[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('<row r="2000000000"><c><v>1</v></c></row>', "1,048,576 rows"),
        (f"<row>{'<c/>' * 20_000}</row>", "16,384 cells"),
    ],
    ids=["rows", "cells"],
)
def test_a_sheet_larger_than_excel_allows_is_refused(row, message):
    workbook_of([1]).save("sound.xlsx")
    with zipfile.ZipFile("sound.xlsx") as sound, zipfile.ZipFile("a.xlsx", "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, sound.read(name).replace(b"</sheetData>", f"{row}</sheetData>".encode()))
    with pytest.raises(UsageError, match=f"limit of {message}"):
        read("a.xlsx")


@pytest.mark.parametrize("cell", ["x" * 2000, '"' + "x\n" * 1000 + '"', "x," * 1000], ids=["line", "lines", "cells"])
def test_a_csv_row_over_the_limit_is_refused(cell, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CSV_ROW_CHARACTERS", 1000)
    with pytest.raises(UsageError, match=r"a.csv.gz:302: this row is over the limit of 1,000 characters"):
        read("a.csv.gz", gzip.compress(("question,answer\n" + "short,1\n" * 300 + f"{cell},1\n").encode()))
