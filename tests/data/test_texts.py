import csv
import io
import json

import pytest

from jitquant import CalibrationError, ConfigError, JitquantWarning
from jitquant.data.texts import read_texts

TEXTS = [
    "The café was lovely, and the crème brûlée even better.",
    '"Never again", he said; we stayed.',
    "It\u2019s a naïve film, but an honest one.",
    "Would buy again for £20 or less",
]
SAMPLES = [(text,) for text in TEXTS]
HEADER = ["id", "date", "review", "label"]
ROWS = [[f"r{i}", f"2024-03-1{i}", text, "not at all good"] for i, text in enumerate(TEXTS)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_texts(tmp_path / name, columns, **options)

    return read


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n \n"])
def test_lines_read_alike_however_they_were_saved(read, encoding, end):
    assert read("a.txt", end.join(TEXTS).encode(encoding)) == SAMPLES


@pytest.mark.parametrize("text", ["Nuno 👨\u200d🔬 ✅", "a\u2028b\x0cc", "é", "a +AGE- b ~{ c~}"])
def test_utf_8_is_never_taken_for_something_else(read, text):
    assert read("a.raw", text) == [(text,)]


def test_a_limit_takes_samples_from_all_over_the_file(read):
    assert read("a.txt", "\n".join("abcdef"), limit=3) == [("a",), ("c",), ("e",)]
    assert read("a.txt", "a\nb", limit=3) == [("a",), ("b",)]
    with pytest.raises(ConfigError, match="at least 1"):
        read("a.txt", "a", limit=0)


@pytest.mark.parametrize("name", ["a.CSV", "a.tsv"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_the_column_of_text_is_found_in_any_dialect(read, name, delimiter, quoting):
    assert read(name, table([HEADER, *ROWS], delimiter=delimiter, quoting=quoting)) == SAMPLES


@pytest.mark.parametrize(
    "above",
    [
        [["sep=,"]],
        [["Our reviews", "", "", ""], []],
        [["Exported", "today"]],
        [["Key", "Details", "Details", "Values"]],
        [["Details", "", "", "Values"]],
    ],
)
def test_titles_above_the_header_are_passed_over(read, above):
    content = table([*above, HEADER, *ROWS, ["", "", "", ""], ["Total"]])
    assert read("a.csv", content) == read("a.csv", content, "Review") == SAMPLES


def test_a_table_without_a_header_keeps_its_first_row(read):
    assert read("a.csv", table(ROWS)) == read("a.csv", table(ROWS), "3") == SAMPLES
    assert read("a.csv", table(SAMPLES)) == read("a.csv", table([["text"], *SAMPLES])) == SAMPLES


@pytest.mark.parametrize("above", ["", "sep=;\n"])
def test_a_single_column_keeps_commas_that_are_not_quoted(read, above):
    assert read("a.csv", above + table([["text"], *SAMPLES], delimiter=";")) == SAMPLES


def test_a_question_may_name_a_column(read):
    question = "What did you think of it?"
    assert read("a.csv", table([[question], *SAMPLES]), question) == SAMPLES
    assert read("a.csv", table([["", question], *enumerate(TEXTS)])) == SAMPLES


@pytest.mark.parametrize(
    "texts",
    [
        ['" opens and never closes', "the next row", "the last row"],
        ['" opens on this row', "the next row", 'closes on this row "'],
        ['"Stop" he said to me', 'he said "" twice', "the last row"],
    ],
)
def test_quotes_are_plain_characters_in_a_glue_file(read, texts):
    content = "label\tsentence\n" + "".join(f"1\t{text}\n" for text in texts)
    assert read("a.tsv", content) == [(text,) for text in texts]


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_cell_may_hold_anything(read, delimiter):
    texts = ['two\nlines, a\ttab and "quotes"', "long " * 40_000 + "text", *TEXTS]
    content = table([["id", "text"], *enumerate(texts)], delimiter=delimiter)
    assert read("a.tsv", content) == [(text,) for text in texts]


def test_pairs_come_in_the_order_asked_for_and_whole(read):
    assert read("a.csv", "q,a\nwho,me\nwhy,\nhow,so\n", "a", "q") == [("me", "who"), ("so", "how")]


def test_text_without_spaces_is_text(read):
    assert read("a.csv", "id,text,label\n1,这部电影非常好看,好\n") == [("这部电影非常好看",)]


def test_json_lines_may_hold_objects_nested_objects_or_strings(read):
    records = [{"id": i, "url": f"a/b/{i}", "body": {"en": text}} for i, text in enumerate([*TEXTS, None])]
    content = "\n\n".join(map(json.dumps, records))
    assert read("a.jsonl", content) == read("a.ndjson", content, "body.en") == SAMPLES
    assert read("a.jsonl", "\n".join(map(json.dumps, TEXTS))) == SAMPLES


def test_json_strings_are_kept_whole(read):
    texts = [" indented\n", "<|im_start|>assistant\n"]
    records = [{"text": text} for text in [*texts, " \n"]]
    expected = [(text,) for text in texts]
    assert (
        read("a.jsonl", "\n".join(map(json.dumps, records)))
        == read("a.json", json.dumps(records))
        == expected
    )


MESSAGES = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]


@pytest.mark.parametrize(
    "record",
    [
        {"source": "the crawl of last week", "messages": MESSAGES},
        MESSAGES,
        {"conversations": [{"from": "human", "value": TEXTS[0]}, {"from": "gpt", "value": TEXTS[1]}]},
        {"dialog": [{"speaker": "Ann", "text": TEXTS[0]}, {"speaker": "Bob", "text": TEXTS[1]}]},
        {
            "messages": [
                each | {"content": [{"type": "image"}, {"text": each["content"]}]} for each in MESSAGES
            ]
        },
        {"topic": "films", "tags": ["old", "new", "long", "short"], "turns": TEXTS[:2]},
        {"history": [TEXTS[:2]]},
    ],
    ids=["messages", "bare", "ShareGPT", "speakers", "parts", "turns", "pairs"],
)
def test_a_conversation_is_one_sample(read, record):
    for name, content in (("a.jsonl", record), ("a.json", [record])):
        ((chat,),) = read(name, json.dumps(content))
        assert chat.messages == MESSAGES and chat == "\n".join(TEXTS[:2])


def test_a_cell_may_hold_a_conversation_as_json(read):
    ((chat,),) = read("a.csv", table([["id", "log"], [1, json.dumps(MESSAGES)]]))
    assert chat.messages == MESSAGES


@pytest.mark.parametrize("header", [[], ["text"], ["opinion"]])
@pytest.mark.parametrize(
    "texts",
    [
        [f"<|user|> what is the capital of country {index} <|end|>" for index in range(4)],
        ["It was good; I liked it", "No mark is in this one", "Left | right, and so on", "Yes, yes; no | no"],
    ],
)
def test_a_single_column_keeps_its_bars_and_semicolons(read, header, texts):
    assert read("a.csv", "\n".join(header + texts)) == [(text,) for text in texts]


@pytest.mark.parametrize("mark", ["; ", " | ", ", "])
def test_a_name_above_prose_makes_it_one_column(read, mark):
    texts = [f"Good film{mark}bad end", f"It was slow at first{mark}then it got better"]
    assert read("a.csv", "\n".join(["opinion", *texts])) == [(text,) for text in texts]


def test_a_title_above_cells_does_not_make_them_one_column(read):
    rows = "".join(f"{text};joy\n" for text in ("i feel very good today", "i am so glad"))
    assert (
        read("a.csv", rows)
        == read("a.csv", f"Export\n{rows}")
        == [("i feel very good today",), ("i am so glad",)]
    )


@pytest.mark.parametrize(
    "above",
    [
        "Reviews exported on 1 March 2026\n\nopinion",
        "Reviews\ntext",
        'Product reviews\n""\nopinion',
        "# Exported: 2021\n# By: us\nopinion",
        "Films, 2026\nBy the shop\n,\nReview text",
    ],
)
def test_titles_above_a_single_column_are_passed_over(read, above):
    assert read("a.csv", f"{above}\n{table(SAMPLES)}") == SAMPLES


def test_labels_that_were_asked_for_get_a_warning(read):
    for name, content, columns in (("a.csv", table([HEADER, *ROWS]), ["label"]), ("a.txt", "a\nb\n" * 2, [])):
        with pytest.warns(JitquantWarning, match="look like labels"):
            assert len(read(name, content, *columns)) == 4


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.txt", "", [], "is empty"),
        ("a.csv", " \n\n", [], "is empty"),
        ("a.csv", "id,text\n", [], "no rows"),
        ("a.csv", "id,q,a\n1,who are you,it is me\n", [], "hold text: 'q', 'a'. Choose one with --column"),
        ("a.csv", "id,label\n1,good\n", [], "no column looks like text.*'id', 'label'"),
        ("a.csv", "id,text\n1,a\n", ["txet"], "no column 'txet'.*'id', 'text'"),
        ("a.csv", "a,a\nb,c\n", ["a"], "several columns are named 'a'.*1 or 2"),
        ("a.csv", "id,text\n1,\n", ["text"], "no row has text in 'text'"),
        ("a.csv", "id,text\n1,a\n2,b\n3,c, d\n", [], "line 4 has 3 cells"),
        ("a.csv", "Export\nid;text\n1;a\n2;c;d;e\n3;f;g\n", [], "line 4 has 4 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', [], "quotes in the row on line 3"),
        ("a.txt", "a", ["text"], "Leave out --column"),
        ("a.txt", "some text\n" * 50 + "a\0b", [], "line 51 holds a NUL"),
        ("a.txt", "crème brûlée, café".encode()[:-1], [], "cut short"),
        ("a.bin", bytes(range(256)), [], "binary data"),
        ("a.json", '{"a": "b"}', [], "no list of samples"),
        ("a.json", '{"a": "b"}\n{"a": "c"}', [], "end its name in .jsonl"),
        ("a.parquet", "a", [], "not read from .parquet files"),
        ("a.csv", "label\n" + "good\nbad\n" * 4, [], "no column looks like text"),
        ("a.csv", "id,topic\n" + "1,a question about the history of the old world\n" * 8, [], "like ids"),
        ("a.csv", "It was good; I liked it a lot\nIt was bad; we left early\n", [], "';' on line 1 may part"),
        ("a.csv", "Our export\nopinion\nIt was very good\nIt was not good\n", [], "'opinion' on line 2"),
        ("a.jsonl", '{"a": "b"}\n{"a": ', [], "line 2 is not JSON"),
        ("a.jsonl", '{"ids": [1, 2]}', [], "no key holds text"),
        ("a.jsonl", '{"title": "the first film", "parts": [{"body": "it was good"}]}', [], "'parts.body'"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, name, content, columns, message):
    with pytest.raises(CalibrationError, match=f"{name} .*{message}"):
        read(name, content, *columns)


def test_half_an_emoji_does_not_reach_the_tokenizer(read):
    assert read("a.jsonl", '{"text": "cut \\ud83d"}') == [("cut ?",)]


def test_json_lines_with_ever_new_keys_are_refused(read):
    with pytest.raises(CalibrationError, match="10,001 keys make more than"):
        read("a.jsonl", "\n".join(json.dumps({key: "a"}) for key in range(10_001)))


def test_folders_missing_files_and_huge_files_are_refused(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(256_000_001)
    for name, message in [("", "is a folder"), ("missing.txt", "No such file"), ("huge.txt", "256 MB")]:
        with pytest.raises(CalibrationError, match=message):
            read_texts(tmp_path / name)
