import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import indexed, jsonl, numbered, samples_of, texts_of, write

from stepfeed.errors import DataError, SettingError
from stepfeed.readers import blocks

TEXTS = ["Café, s'il vous plaît.", 'She said "no"; he left.\nThe end', "plain\twords", "日本語 🙂"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table_text(records, delimiter=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, records[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def parquet(records, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(records, new=pa.ipc.new_file, **options):
    table, sink = pa.Table.from_pylist(records), pa.BufferOutputStream()
    with new(sink, table.schema, **options) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


TEXT_FORMATS = {
    "a.jsonl": jsonl,
    "minified.json": json.dumps,
    "indented.json": lambda records: json.dumps(records, indent=2, ensure_ascii=False),
    "joined.json": lambda records: "\n".join(json.dumps(r, indent=1) for r in records),
    "a.csv": table_text,
    "semicolons.csv": lambda records: table_text(records, ";"),
    "quoted.csv": lambda records: table_text(records, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda records: table_text(records, "\t"),
}
BINARY_FORMATS = {
    "a.parquet": parquet,
    "groups.parquet": lambda records: parquet(records, row_group_size=len(records) // 20 + 1),
    "a.arrow": arrow,
    "stream.arrow": lambda records: arrow(records, pa.ipc.new_stream),
    "a.feather": lambda records: arrow(records, options=pa.ipc.IpcWriteOptions(compression="lz4")),
}
FORMATS = TEXT_FORMATS | BINARY_FORMATS
SAVED_AS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in two members": lambda t: gzip.compress(t[:9].encode()) + gzip.compress(t[9:].encode()),
    "zstd in two frames": lambda text: zstd(text[:9].encode()) + zstd(text[9:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "all at once": lambda text: zstd(text.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_file_gives_the_same_samples_however_it_was_saved(tmp_path, saved_as):
    save = SAVED_AS[saved_as]
    for name, render in TEXT_FORMATS.items():
        path = write(tmp_path / name, save(f"\n{render(RECORDS)}\n  \n"))
        assert texts_of(indexed(path)) == TEXTS, name
    path = write(tmp_path / "a.txt", save("one\ntwo, é\n\n \nthree\n"))
    assert texts_of(indexed(path)) == ["one\ntwo, é\n\n \nthree\n"]
    assert texts_of(indexed(path, document="line")) == ["one", "two, é", "three"]
    assert texts_of(indexed(path, document="paragraph")) == ["one\ntwo, é", "three"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("misnomer", ["data", "data.txt"])
def test_the_format_is_found_from_the_bytes(tmp_path, name, misnomer):
    assert texts_of(indexed(write(tmp_path / misnomer, FORMATS[name](RECORDS)))) == TEXTS


@pytest.mark.parametrize(
    "prose",
    ["Read the text, then stop.\nGo on, now.\n", '{"title": "notes"}\nand so on', "[1] A note"],
)
def test_prose_is_not_mistaken_for_records(tmp_path, prose):
    assert texts_of(indexed(write(tmp_path / "a.txt", prose))) == [prose]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", FORMATS)
def test_a_large_file_is_split_and_keeps_its_order(tmp_path, name):
    texts = numbered(400)
    path = write(tmp_path / name, FORMATS[name]([{"id": 1, "text": text} for text in texts]))
    store = indexed(path, cache=tmp_path / "cache")
    assert texts_of(store) == texts
    assert len(list(tmp_path.glob("cache/shards/*.arrow"))) > 2
    places = {"a.jsonl": "line 400", "minified.json": "item 400", "indented.json": "line 1598"}
    places |= {"joined.json": "line 1597"} | dict.fromkeys(BINARY_FORMATS, "row 399")
    assert store.origin(399) == f"{path}, {places.get(name, 'line 401')}"


@pytest.mark.parametrize(
    "content",
    [
        "Export of May\n\nid,text\n1,a\n2,b\n",
        "Text,\n,\nid,text\n1,a\n2,b\n",
        "Title\r\r\nid,text\r\r\n1,a\r\r\n2,b\r\r\n",
        "sep=;\nid;text\n1,5;a\n2,5;b\n",
        "ID| Text \n1|a\n2|b\n",
        'id, text\n1, a\n2, "b"\n',
        ",text,\n0,a,\n,,\n1,b\n",
        "id,text\n1,a\nid,text\n2,b\n\x1a",
        "TEXT\na\nb",
        "Reviews, May\nid,text\nx,a\ny,b\n",
        "Exported,2024-05-01\nid,text\nx,a\ny,b\n",
        "Author,Ann\n\nid,text\nx,a\ny,b\n",
        "Author,Ann\nid,text\n1,a\n2,b\n",
        '\ufeff"id","text"\n1,a\n\ufeff"id","text"\n2,b\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert texts_of(indexed(write(tmp_path / "a.csv", content))) == ["a", "b"]


@pytest.mark.parametrize(
    "content",
    [
        "body,kind\nhello,text\nthere,image\n",
        "id,body,kind\n1,a,image\n\n2,b,text\n3,c,image\n",
        "id, body\n1, text\n2, b\n",
        "body\none\ntwo\nthree\ntext\nfive\n",
    ],
)
def test_a_value_that_is_the_fields_name_does_not_make_a_header(tmp_path, content):
    with pytest.raises(DataError, match=r"no field 'text' .*'body'"):
        indexed(write(tmp_path / "a.csv", content))


def test_a_csv_column_of_any_name_may_hold_tokens(tmp_path):
    path = write(tmp_path / "a.csv", 'ids,note\n"[5, 6]",see\n[7],"[1, 2]"\n"[8,9]",this\n')
    rows = [sample["input_ids"].tolist() for sample in samples_of(indexed(path, field="ids"))]
    assert rows == [[5, 6], [7], [8, 9]]
    assert texts_of(indexed(path, field="note")) == ["see", "[1, 2]", "this"]


def test_lines_of_joined_files_lose_their_byte_order_marks(tmp_path):
    path = write(tmp_path / "a.txt", "\ufeffa\n\ufeffb\n")
    assert texts_of(indexed(path, document="line")) == ["a", "b"]


def test_strings_as_polars_saves_them(tmp_path):
    kind = pa.struct({"parts": pa.large_list(pa.string_view())})
    table = pa.table({"doc": pa.array([{"parts": [text]} for text in (None, *TEXTS)], kind)})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    assert texts_of(indexed(tmp_path / "a.arrow", field="doc.parts.0", bad_records="skip")) == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_misspelt_measure_is_not_blamed_on_the_records(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name](RECORDS))
    with pytest.raises(DataError, match=r"are 'id', 'text'.*did you mean the built-in 'tokens'"):
        indexed(path, columns=("token",), bad_records="skip")


def test_a_table_under_a_title_is_found_in_a_txt_but_not_in_markdown(tmp_path):
    content = "Report\n\nid|text\n1|a\n2|b\n"
    assert texts_of(indexed(write(tmp_path / "a.txt", content))) == ["a", "b"]
    assert texts_of(indexed(write(tmp_path / "a.md", content))) == [content]


def test_quotes_in_a_tsv_are_text_when_it_cannot_be_a_quoted_one(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"Yes"\n2\t"Go on\n3\tnow," he said\n')
    assert texts_of(indexed(path)) == ['"Yes"', '"Go on', 'now," he said']


def test_stray_quotes_in_a_tsv_do_not_merge_its_rows(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\ta\n\n2\t"Go on\n3\tb\n4\tnow"\n')
    with pytest.raises(DataError, match=r"line 4: a quote may open a cell .* CSV or JSONL"):
        indexed(path, bad_records="skip")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\ttext\n1\t"a\nb"\n', ["a\nb"]),
        ('id\ttext\n1\t"a\n\n"\n2\tb\n', ["a\n\n", "b"]),
        ('text\n"a\nb"\nc\n', ["a\nb", "c"]),
    ],
)
def test_a_quoted_cell_of_a_tsv_may_have_several_lines(tmp_path, content, texts):
    assert texts_of(indexed(write(tmp_path / "a.tsv", content))) == texts


@pytest.mark.parametrize("name", ["a.jsonl", "minified.json", "a.parquet"])
def test_dotted_fields_in_any_case(tmp_path, name):
    records = [{"Doc": {"Parts": ["head", text]}} for text in TEXTS]
    path = write(tmp_path / name, FORMATS[name](records))
    assert texts_of(indexed(path, field="doc.parts.1")) == TEXTS
    with pytest.raises(DataError, match=r"no field 'doc.body' \(the fields are 'Doc.Parts'\)"):
        indexed(path, field="doc.body")


@pytest.mark.parametrize("name", FORMATS)
def test_a_missing_field_lists_those_that_exist(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name](RECORDS))
    with pytest.raises(DataError, match=r"no field 'body' \(the fields are 'id', 'text'\)"):
        indexed(path, field="body", bad_records="skip")


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": ""}', "the field 'text' is empty"),
        (b'{"text": null}', "the field 'text' is null, not text"),
        (b'{"text": 42}', "the field 'text' is 42, not text"),
        (b'{"body": "a"}', r"there is no field 'text' \(the fields are 'body'\)"),
        (b'{"TEXT": "a", "Text": "b"}', "'text' could be any of the fields"),
        (b'{"text": "cut sho', "it is not valid JSON"),
        (b'{"text": "\\ud800"}', "the field 'text' holds half of a surrogate pair"),
        (b'{"text": "caf\xe9"}', "the byte 0xE9 is not UTF-8"),
        (b"7", "the record is 7, not an object"),
        pytest.param(b"[" * 100_000, "it nests deeper than the limit of 200", id="deep"),
    ],
)
def test_a_bad_record_late_in_a_file_is_named_or_counted(tmp_path, line, reason):
    texts = numbered(200)
    path = write(tmp_path / "a.jsonl", jsonl(texts).encode() + b"\n" + line + b'\n{"text": "z"}')
    fix = "convert it" if "UTF-8" in reason else "`bad_records`"
    with pytest.raises(DataError, match=f"a.jsonl, line 202: {reason}.*{fix}"):
        indexed(path)
    store = indexed(path, bad_records="skip")
    assert texts_of(store) == [*texts, "z"]
    assert store.losses() == {"bad_records": 1}
    assert store.origin(200) == f"{path}, line 203"
    with pytest.raises(DataError, match="line 202"):  # the index made by skipping does not hide it
        indexed(path)


@pytest.mark.parametrize(
    ("name", "content", "message", "skipped"),
    [
        ("a.csv", 'id,text\n1,a\n2,b,c\n3\n4,"d"e\n', "line 3: the row has 3 cells and the", 3),
        ("a.csv", 'text\na\n""\n', "line 3: the field 'text' is empty", 1),
        ("a.csv", b"id,text\n1,a\n2,caf\xe9\n", "line 3: the byte 0xE9 is not UTF-8", 1),
        ("a.json", '[\n{"text": "a"},\n1, 2,\n3]', "line 3: the record is 1", 3),
        ("a.parquet", parquet([{"text": "a"}, {"text": None}]), "row 1: the field 'text' is n", 1),
        ("a.txt", b"a\ncaf\xe9\n", "line 2: the byte 0xE9 is not UTF-8", 1),
    ],
    ids=range(6),
)
def test_bad_records_in_other_formats(tmp_path, name, content, message, skipped):
    path = write(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}, {message}"):
        indexed(path, document="line")
    store = indexed(path, document="line", bad_records="skip")
    assert (texts_of(store), store.losses()) == (["a"], {"bad_records": skipped})


def workbook():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("sheet.xml", "text")
    return out.getvalue()


UNREADABLE = {
    "cut.jsonl.gz": (gzip.compress(jsonl(numbered(99)).encode())[:-30], "damaged or cut short"),
    "cut.jsonl.zst": (zstd(jsonl(numbered(99)).encode())[:-30], "damaged or cut short"),
    "cut.parquet": (parquet(RECORDS)[:-30], "is damaged, or is not Parquet"),
    "cut.arrow": (arrow(RECORDS, pa.ipc.new_stream)[:-8], "it is cut short"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "line 17: this is not valid JSON"),
    "deep.json": ("[" * 100_000, "nests deeper than the limit"),
    "open.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is not closed"),
    "twice.csv": ("text,text\na,b\n", "two columns are named 'text'"),
    "latin.csv": (b"Gr\xf6\xdfe,text\n1,a\n", "line 1: the byte 0xF6 is not UTF-8"),
    "odd.txt": ("text".encode("utf-16") + b"!", "begins as UTF-16"),
    "a.xlsx": (workbook(), "is a zip archive or a workbook"),
    "lfs.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "noise.dat": (np.random.default_rng(0).bytes(500), "in none of the formats"),
    "lfs.tar": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "a.npy": (b"\x93NUMPY\1\0" + bytes(300), "damaged header"),
    "a.parquet.gz": (gzip.compress(parquet(RECORDS)), "compressed whole"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_damage_that_hides_records_is_never_skipped(tmp_path, name):
    content, message = UNREADABLE[name]
    with pytest.raises(DataError, match=f"{re.escape(name)}.*{message}"):
        indexed(write(tmp_path / name, content), bad_records="skip")


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", ""), ("a.jsonl", "\n\n"), ("a.json", "[]"), ("a.csv", "text\n"), ("a.txt", " ")],
)
def test_a_file_with_no_records(tmp_path, name, content, caplog):
    path = write(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name}: the file has no records"):
        indexed(path)
    with pytest.raises(DataError, match="source 'web' has no records that can be used"):
        indexed(path, bad_records="skip")
    store = indexed([path, write(tmp_path / "b.txt", "b")])
    assert (texts_of(store), store.losses()) == (["b"], {})
    assert f"{name}: the file has no records" in caplog.text


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", [*FORMATS, "a.txt"])
def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 1 << 20)
    content = FORMATS.get(name, str)([{"id": 1, "text": "x" * (3 << 20)}])
    with pytest.raises(DataError, match="over the limit of 1 MiB"):
        indexed(write(tmp_path / name, content))


def test_whole_records_keep_their_types(tmp_path):
    rich = [{"image": b"\xff\0", "box": {"atoms": 3 + number}} for number in range(300)]
    plain = [{"box": {"atoms": 7}, "tags": ["a", None], "energy": float("inf")}]
    paths = [write(tmp_path / "a.arrow", arrow(rich)), write(tmp_path / "b.jsonl", jsonl(plain))]
    store = indexed(paths, sizes="box.atoms")
    assert samples_of(store) == rich + plain
    assert store.column("box.atoms")[np.array([300, 0, 299])].tolist() == [7, 3, 302]
    assert store.column("energy") is None
    with pytest.raises(DataError, match="no row 301"):
        store.read(np.array([301]))


def test_a_numeric_column_lies_beside_the_tokens_of_the_records_that_are_kept(tmp_path):
    path = write(tmp_path / "a.csv", "text,score\na,1.5\nb,n/a\n,3\nd,4\n")
    with pytest.raises(DataError, match="line 3: the field 'score' is 'n/a', not a number"):
        indexed(path, columns=("score",))
    store = indexed(path, columns=("score",), keep_text=True, bad_records="skip")
    assert store.column("score")[np.arange(2)].tolist() == [1.5, 4]
    assert [sample["text"] for sample in samples_of(store)] == texts_of(store) == ["a", "d"]


def test_text_needs_a_tokenizer(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(RECORDS))
    with pytest.raises(SettingError, match="holds text, but the recipe has no tokenizer"):
        indexed(path, tokenizer=None)
    assert samples_of(indexed(path, tokenizer=None, field=None)) == RECORDS
