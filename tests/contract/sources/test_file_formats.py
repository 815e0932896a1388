import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import agnostic_data as ad
from helpers import run_python, texts, write_jsonl

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PAIR = ad.Pair(prompt="{input}|", response="output")
ROWS = [("007", "NA"), ('say "hi", ok; yes', "two\nlines"), ("猫\u2028é", " spaced\t")]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def as_records(rows):
    return [{"input": prompt, "output": response} for prompt, response in rows]


def table(rows, header=("input", "output"), **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([header, *rows] if header else rows)
    return text.getvalue()


def columnar(write):
    def as_bytes(rows):
        sink = io.BytesIO()
        write(pyarrow.Table.from_pylist(as_records(rows)), sink)
        return sink.getvalue()

    return as_bytes


def arrow_stream(data, sink):
    with pyarrow.ipc.new_stream(sink, data.schema) as writer:
        writer.write_table(data, max_chunksize=1)


TEXT_FORMATS = {
    "lines.jsonl": lambda rows: "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in as_records(rows)),
    "lines.json": lambda rows: "".join(json.dumps(one) + "\n" for one in as_records(rows)),
    "array.json": lambda rows: json.dumps(as_records(rows), indent=1, ensure_ascii=False) + "\n",
    "array.jsonl": lambda rows: json.dumps(as_records(rows)) + "\n",
    "by_id.json": lambda rows: json.dumps({f"id{at}": one for at, one in enumerate(as_records(rows))}, indent=1) + "\n",
    "commas.csv": table,
    "semicolons.csv": lambda rows: table(rows, delimiter=";"),
    "quoted.tsv": lambda rows: table(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
}
BINARY_FORMATS = {
    "rows.parquet": columnar(lambda data, sink: pyarrow.parquet.write_table(data, sink, row_group_size=2)),
    "file.arrow": columnar(pyarrow.feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "keys": lambda text: text.replace("input", " Input").replace("output", "OUTPUT ").encode(),
}


def content(name, rows=ROWS):
    return BINARY_FORMATS[name](rows) if name in BINARY_FORMATS else TEXT_FORMATS[name](rows).encode()


def read(folder, name, data, **options):
    path = Path(folder) / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return ad.tokenize(path, "bytes", **options)


def joined(rows=ROWS):
    return [f"{prompt}|{response}" for prompt, response in rows]


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_a_file_as_it_is_really_saved_gives_the_clean_corpus(tmp_path, name, saved):
    assert texts(read(tmp_path, name, SAVED_AS[saved](TEXT_FORMATS[name](ROWS)), schema=PAIR)) == joined()


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", [*TEXT_FORMATS, *BINARY_FORMATS])
def test_any_format_may_be_compressed_whatever_its_name(tmp_path, name, compression):
    for called in (f"{name}.{compression}", name):
        assert texts(read(tmp_path, called, COMPRESSORS[compression](content(name)), schema=PAIR)) == joined()


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", *BINARY_FORMATS])
def test_content_wins_over_a_misleading_name(tmp_path, name):
    for called in ("data.txt", "data", "data.csv"):
        assert texts(read(tmp_path, called, content(name), schema=PAIR)) == joined()


@pytest.mark.parametrize("cell", ["\n\t", "a\nb\tc", 'a"\nb\tc'])
def test_a_quoted_tsv_cell_may_look_like_the_end_of_one_row_and_the_start_of_another(tmp_path, cell):
    rows = [("x", cell)]
    assert texts(read(tmp_path, "a.tsv", content("quoted.tsv", rows), schema=PAIR)) == joined(rows)


def test_a_separator_splits_text_and_lines_stay_right(tmp_path):
    corpus = read(tmp_path, "a.txt", "one\n<s>\ntwo\nmore\n<s>\n<s>\nthree", schema=ad.Text(separator="<s>"))
    assert texts(corpus) == ["one", "two\nmore", "three"]
    assert [corpus.origin(at).line for at in range(3)] == [1, 3, 7]


def test_a_byte_order_mark_is_not_part_of_the_text(tmp_path):
    assert texts(read(tmp_path, "a.jsonl", b'\xef\xbb\xbf{"text":"a"}')) == ["a"]
    assert texts(read(tmp_path, "a.txt", b"\xef\xbb\xbfa")) == ["a"]


def test_only_real_newlines_end_a_record(tmp_path):
    text = "a\u2028b\u2029c\x85d"
    as_json = read(tmp_path, "a.jsonl", f'{{"text":"{text}"}}\n{{"text":"z"}}')
    for corpus in (as_json, read(tmp_path, "a.txt", f"{text}\nz", schema=ad.Text(per="line"))):
        assert (texts(corpus), corpus.origin(1).line) == ([text, "z"], 2)


def test_types_may_vary_except_in_the_field_that_is_used(tmp_path, cache):
    lines = '{"text":"a","m":null}\n{"text":"b","m":[1,"x",NaN]}\n{"text":null}\n{"text":7}\n'
    with pytest.raises(ad.DataError, match=f"^{tmp_path}/a.jsonl:3: the field 'text' is null.*on_error"):
        read(tmp_path, "a.jsonl", lines)
    for _ in ("built", "from the cache"):
        corpus = read(tmp_path, "a.jsonl", lines, on_error="skip")
        assert texts(corpus) == ["a", "b"]
        assert [(one.line, one.reason[:24]) for one in corpus.skipped] == [
            (3, "the field 'text' is null"),
            (4, "the field 'text' is 7, n"),
        ]
    with pytest.raises(ad.DataError, match="a.jsonl:3: "):
        read(tmp_path, "a.jsonl", lines)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text":"a"}\n\n{"text": "b\n', "a.jsonl:3: this line is not valid JSON.*Fix it"),
        ("a.jsonl", '{"text":"a"}\n{"txt":"b"}', "a.jsonl:2: this record has no field 'text'.*'txt'.*schema="),
        ("a.jsonl", '{"text":"a"}\n{"text":"\\ud800"}', "a.jsonl:2: .*half of a surrogate pair"),
        ("a.jsonl", '{"text":"a"}\n' + "[" * 100_000, "a.jsonl:2: .*nested too deeply"),
        ("a.json", '[{"text":"a"},\n{"text":"b"}', "a.json:2: this is not valid JSON"),
        ("a.jsonl", '{"text":"a"}\n{"text":"b"}{"text":"c"}\n{"text":"d"}\n', "a.jsonl:2: .*Extra data"),
        ("a.jsonl", "", "a.jsonl: the corpus is empty"),
        ("a.txt", "", "a.txt: the corpus is empty"),
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt:2: byte 0xe9 .*encoding="),
        ("a.txt", "no mark".encode("utf-16-le"), "a.txt:1: .*utf-16-le"),
        ("a.csv", "input,output\na,b\nc,d,e\n", "a.csv:3: this row has 3 cells"),
        ("a.csv", 'input,output\n"a,b\nc,d\n', "a.csv:2: .*quote marks"),
        ("a.csv", "input,output,input\na,b,c\n", "a.csv:1: two columns are named"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gives_the_place_the_cause_and_the_remedy(tmp_path, name, data, message):
    with pytest.raises(ad.DataError, match=message):
        read(tmp_path, name, data)


def test_a_missing_file_is_named():
    with pytest.raises(ad.DataError, match="nowhere.jsonl: no such file or folder. Check the path"):
        ad.tokenize("nowhere.jsonl", "bytes")


def test_the_argument_that_an_error_names_settles_it(tmp_path):
    assert texts(read(tmp_path, "a.txt", "café".encode("cp1252"), encoding="cp1252")) == ["café"]
    by_number = ad.Pair(prompt=0, response=1)
    with pytest.raises(ad.DataError, match="Pass delimiter="):
        read(tmp_path, "a.csv", "1,2;3\n4,5;6\n", schema=by_number)
    assert texts(read(tmp_path, "a.csv", "1,2;3\n4,5;6\n", schema=by_number, delimiter=";")) == ["1,23", "4,56"]
    data = "english,french\nYes!,Oui !\nNo!,Non !\n"
    with pytest.raises(ad.DataError, match="Pass header=True or header=False"):
        read(tmp_path, "a.csv", data, schema=by_number)
    assert [len(read(tmp_path, "a.csv", data, schema=by_number, header=one)) for one in (True, False)] == [2, 3]


def test_a_space_after_every_delimiter_is_no_text(tmp_path):
    assert texts(read(tmp_path, "a.csv", 'input, output\na, b\nc, "d, e"\n', schema=PAIR)) == ["a|b", "c|d, e"]
    assert texts(read(tmp_path, "a.csv", "input,output\na, b\n", schema=PAIR)) == ["a| b"]
    assert texts(read(tmp_path, "a.csv", "input, output\na, b\nc,d\n", schema=PAIR)) == ["a| b", "c|d"]


def test_a_title_above_a_table_with_no_header_is_not_taken_for_a_record(tmp_path):
    with pytest.raises(ad.DataError, match="a.tsv:1: .*may be a title"):
        read(tmp_path, "a.tsv", "My report!\t\nYes!\tOui !\nNo!\tNon !\n", schema=ad.Pair(prompt=0, response=1))


def test_a_title_above_the_header_is_passed_over(tmp_path):
    corpus = read(tmp_path, "a.csv", "Exported pairs\n\n" + table(ROWS), schema=PAIR)
    assert (texts(corpus), [corpus.origin(at).line for at in range(3)]) == (joined(), [4, 5, 7])


@pytest.mark.parametrize("name", [*(f"lines.jsonl.{one}" for one in COMPRESSORS), *BINARY_FORMATS, "array.json"])
def test_a_cut_file_is_an_error_and_never_a_shorter_corpus(tmp_path, name):
    base, _, ending = name.rpartition(".")
    data = COMPRESSORS[ending](content(base)) if ending in COMPRESSORS else content(name).rstrip(b"\n")
    for size in {*range(1, len(data), len(data) // 25), len(data) - 1, len(data) - 4, len(data) - 8}:
        with pytest.raises(ad.DataError, match=name):
            read(tmp_path, name, data[:size], schema=PAIR, on_error="skip")


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst"])
def test_a_huge_record_is_refused_while_decompressing_in_little_memory(tmp_path, name):
    start = {"a.jsonl.zst": b'{"text":"a"}\n{"text":"', "a.json.zst": b'[{"text":"a"},\n{"text":"'}.get(name, b"text\n")
    (tmp_path / name).write_bytes(zstd.compress(start) + zstd.compress(b"a" * 2**26) * 64)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        ad.tokenize(sys.argv[1], "bytes")
    """
    error = run_python(code, tmp_path / name, check=False).stderr.splitlines()[-1]
    assert (
        f"{name}:2: this record is larger than 67,108,864 bytes. If that is as meant, raise max_record_bytes" in error
    )


def test_the_record_limit_is_adjustable_and_a_large_record_can_be_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b" * 100}, {"text": "c"}])
    corpus = ad.tokenize(path, "bytes", max_record_bytes=50, on_error="skip")
    assert (texts(corpus), corpus.skipped[0].line, corpus.origin(1).line) == (["a", "c"], 2, 3)


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path):
    files = {"b.txt": b"b", "a/z.txt": b"az", ".hidden": b"h", ".git/x": b"g", "README.md": b"r", "c.png": b"\x89PNG\0"}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert texts(ad.tokenize(tmp_path, "bytes")) == ["az", "b"]
    assert texts(ad.tokenize(f"{tmp_path}/**/*.txt", "bytes")) == ["az", "b"]
    assert texts(ad.tokenize([tmp_path / "b.txt", tmp_path / "a"], "bytes")) == ["b", "az"]


def test_limit_counts_records_across_files_and_stops_an_endless_iterable(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{number}"} for number in range(3)])
    corpus = ad.tokenize(tmp_path, "bytes", limit=4)
    assert (texts(corpus), corpus.record(3)) == (["a0", "a1", "a2", "b0"], {"text": "b0"})
    assert texts(ad.tokenize(iter(lambda: {"text": "x"}, None), "bytes", limit=2)) == ["x", "x"]


def test_a_token_deep_in_a_long_text_leads_back_to_its_line(tmp_path):
    corpus = read(tmp_path, "a.txt", "".join(f"line {number:06}\n" for number in range(1, 120_001)))
    assert [corpus.origin(0, token).line for token in (0, 11, 12, 12 * 99_999 + 3)] == [1, 1, 2, 100_000]
    assert corpus.chunk(120).origin(7000).line == 70_001


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_joined_archives_are_read_whole_and_a_damaged_later_one_is_an_error(tmp_path, compression):
    first, second = (COMPRESSORS[compression](line) for line in (b'{"text":"a"}\n', b'{"text":"b"}\n'))
    assert texts(read(tmp_path, "a.jsonl", first + bytes(4) + second + bytes(512))) == ["a", "b"]
    with pytest.raises(ad.DataError, match="b.jsonl: this .* archive is cut short or damaged"):
        read(tmp_path, "b.jsonl", first + b"X" + second[1:], on_error="skip")


@pytest.mark.parametrize(
    ("name", "start", "line", "schema"),
    [
        ("a.jsonl", b"", b'{"text":"%s"}\r\n', None),
        ("a.txt", b"", b"%s\r", ad.Text(per="line")),
        ("a.csv", b"text\n", b"%s\n", None),
    ],
)
def test_a_byte_that_is_not_utf8_spoils_only_its_own_record(tmp_path, name, start, line, schema):
    data = start + line % b"ok" * 5000 + line % b"caf\xe9" + line % b"last"
    corpus = read(tmp_path, name, data, schema=schema, on_error="skip")
    assert texts(corpus) == ["ok"] * 5000 + ["last"]
    assert corpus.skipped[0].line == 5001 + start.count(b"\n")
