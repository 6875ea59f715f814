"""What `--text` reads, however the file was saved."""

import csv
import io
import json
from types import SimpleNamespace

import pytest
from text_models import word_tokenizer

from fxquant.cli.corpus import read_corpus
from fxquant.errors import ConfigError, DataError

TEXTS = ["Déjà vu, again; and again", 'She said "no" to\nthe second line', "one more text of words", "3 is a crowd too"]
PLAIN = SimpleNamespace(chat_template=None)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }} . {% endfor %}"


@pytest.fixture
def corpus(tmp_path):
    def read(name, content, *columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_corpus(tmp_path / name, columns)

    return read


def table(rows, **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def rows(name="text"):
    return [["id", name, "label"], *([index, text, "good"] for index, text in enumerate(TEXTS))]


def jsonl(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


FILES = {
    "plain.csv": table(rows()),
    "bom-crlf.CSV": "\ufeff" + table(rows()).replace("\n", "\r\n"),
    "semicolons.csv": table(rows(), delimiter=";"),
    "hint.csv": "sep=;\n" + table(rows("Review text"), delimiter=";"),
    "padded.csv": table([[" id", " Text ", "label "], *rows()[1:]]),
    "blank-rows.csv": table([["", "", ""], *rows()[:3], [], ["", "", ""], *rows()[3:]]),
    "title.csv": table([["Reviews of the year 2024", "", ""], [], *rows("review")]),
    "no-header.csv": table(rows()[1:]),
    "one-column.csv": table([row[1:2] for row in rows()], delimiter=";"),
    "all-quoted.csv": table(rows("body"), quoting=csv.QUOTE_ALL),
    "index.csv": table([["", "review"], *(row[:2] for row in rows()[1:])]),
    "tabs.Tsv": table(rows(), delimiter="\t"),
    "records.JSONL": "\ufeff\n" + jsonl({"id": 1, "title": "a b", "text": text} for text in [*TEXTS, None]),
    "other-key.ndjson": jsonl({"url": "x.org/a", "content": text} for text in TEXTS).replace("\n", "\r\n\r\n"),
    "labels.jsonl": jsonl({"input": text, "target": "good"} for text in TEXTS),
    "strings.jsonl": jsonl(TEXTS),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
}


@pytest.mark.parametrize("name", FILES)
def test_each_way_to_save_gives_the_same_texts(name, corpus):
    found = corpus(name, FILES[name])
    assert found.lines(PLAIN) == TEXTS and found.prose(PLAIN) == "\n".join(TEXTS) and not found.has_pairs


def test_two_columns_of_text_need_a_choice(corpus):
    content = table([["title", "Body", "stars"], *([f"on {index}", text, 5] for index, text in enumerate(TEXTS))])
    with pytest.raises(ConfigError, match=r"`title`, `body`.*--column"):
        corpus("a.csv", content).lines(PLAIN)
    assert corpus("a.csv", content, "BODY").lines(PLAIN) == corpus("a.csv", content, "2").lines(PLAIN) == TEXTS
    assert corpus("a.csv", content, "body", "title").rows(PLAIN)[0] == (TEXTS[0], "on 0")
    for columns, message in [(["bdy"], "no column `bdy`.*`stars`"), (["stars"], "no text"), (["1"] * 3, "twice")]:
        with pytest.raises((ConfigError, DataError), match=message):
            corpus("a.csv", content, *columns)
    with pytest.raises(ConfigError, match="plain text"):
        corpus("a.txt", content, "body")


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.txt", 'who\t"the one" that it was\n', []),
        ("a.tsv", '7\twho\t"the one" that it was\n', []),
        ("a.csv", 'passage,query\n"""the one"" that it was",who\n', []),
        ("a.jsonl", jsonl([{"target": '"the one" that it was', "source": "who"}]), []),
        ("a.jsonl", jsonl([{"translation": {"de": '"the one" that it was', "en": "who"}}]), ["translation.en", "1"]),
    ],
)
def test_pairs_keep_their_order(name, content, columns, corpus):
    found = corpus(name, content, *columns)
    assert found.has_pairs and found.rows(PLAIN) == [("who", '"the one" that it was')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a b"}\n\n{"text": "c', "line 3: it is not JSON"),
        ("a.jsonl", '{"text": "a b"}\n{"text": 5}', "line 2: `text` is 5"),
        ("a.jsonl", "[" * 100_000, "line 1"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}, {"says": "b"}]}', "line 1: turn 2"),
        ("a.jsonl", '{"id": 1}', "no column of text.*`id`"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,a comma, unquoted\n', "line 4: it has 3 cells"),
        ("a.csv", 'id,text\n1,a b\n2,"never closed\n3,c d\n', "line 3: a quoted cell"),
        ("a.csv", "id,text\r\n1,a b\r\n2,déjà\r\n".encode("cp1252"), "line 3: it is not UTF-8"),
        ("a.csv", "id,text\n", "holds no text"),
    ],
    ids=range(9),
)
def test_a_fault_is_named_with_its_line(name, content, message, corpus):
    with pytest.raises(DataError, match=message):
        corpus(name, content).lines(PLAIN)


def test_a_lone_record_may_be_indented_and_an_archive_is_refused_as_such(corpus):
    assert corpus("one.json", json.dumps({"id": 1, "text": TEXTS[0]}, indent=2)).lines(PLAIN) == TEXTS[:1]
    with pytest.raises(DataError, match="compressed"):
        corpus("a.jsonl.gz", b"\x1f\x8b")


def test_chats_go_through_the_template(corpus):
    tokenizer = word_tokenizer(single="Z $A", bos_token="Z", chat_template=TEMPLATE)
    openai = [{"role": "user", "content": [{"type": "text", "text": "a b"}]}, {"role": "assistant", "content": "c"}]
    share_gpt = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]
    chat = "user a b . assistant c . "
    for name, content in [
        ("a.jsonl", jsonl([{"id": "x y", "messages": openai}] * 2)),
        ("a.json", json.dumps([{"conversations": share_gpt}] * 2)),
        ("a.csv", table([["messages"], *[[json.dumps(openai)]] * 2])),
        ("pandas.csv", table([["messages"], *[[repr(openai)]] * 2])),
        ("pandas.json", json.dumps({"messages": {"0": openai, "1": openai}}, indent=1)),
        ("turns.jsonl", jsonl(openai * 2)),
    ]:
        found = corpus(name, content)
        assert found.prose(tokenizer) == f"{chat}Z{chat}" and found.lines(tokenizer) == [chat] * 2
        assert found.rows(tokenizer) == [("a b", "c")] * 2
    with pytest.warns(UserWarning, match="no chat template"):
        assert found.prose(PLAIN) == "a b\nc\na b\nc"
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(DataError, match=r"turns.jsonl`, line 1.*roles must alternate"):
        found.prose(tokenizer)


def test_a_long_file_is_sampled_evenly_and_a_huge_one_refused(corpus, tmp_path):
    lines = corpus("a.csv", "text\n" + "".join(f"line {index}\n" for index in range(40_000))).lines(PLAIN)
    assert lines == [f"line {index}" for index in range(0, 40_000, 4)]
    assert len(corpus("a.csv", "text\n" + "long cell " * 20_000).lines(PLAIN)[0]) == 199_999
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(DataError, match="larger than 1 GiB"):
        read_corpus(tmp_path / "huge.jsonl")
