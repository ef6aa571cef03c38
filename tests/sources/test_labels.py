import csv
import io
import os
import random

import pytest

from stoker.sources.labels import read_labels, spellings

ROWS = [("a/1.jpg", 3), ("my photo 2.jpg", 0), ("one, two.jpg", 12), ("café.jpg", 3), ("#5.jpg", 100)]
KEYS, VALUES = (list(column) for column in zip(*ROWS, strict=True))


def read(tmp_path, content, keys=KEYS):
    (tmp_path / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    labels = read_labels(str(tmp_path / "labels.txt"), lambda key: bool({*spellings(key)} & {*keys}), "the store")
    found = [next((each for each in spellings(key) if each in keys), key) for key in labels.keys]
    return found, labels.values.tolist(), labels.classes


def lines(form, end="\n"):
    return "".join(form.format(key, label, at) + end for at, (key, label) in enumerate(ROWS))


FORMS = {
    "spaces": lines("{} {}"),
    "tabs": lines("{}\t{}"),
    "commas": lines("{},{}"),
    "semicolons": lines("{};{}"),
    "pipes": lines("{} | {}"),
    "quoted": lines('"{}","{}"'),
    "quoted with spaces": lines('"{}" {}'),
    "padded": lines("  {}   {} \t"),
    "spare columns": lines("{},{},,") + ",,,\n",
    "CRLF": lines("{} {}", "\r\n"),
    "CR": lines("{} {}", "\r"),
    "no last newline": lines("{} {}").rstrip(),
    "blank lines": "\n \n" + lines("{} {}", "\n\n"),
    "comments": "# made by hand\n" + lines("{} {}") + "# version 2\n",
    "BOM": lines("{},{}", "\r\n").encode("utf-8-sig"),
    "UTF-16": lines("{}\t{}", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lines("{}\t{}").encode("utf-16-le"),
    "big-endian UTF-16 without a BOM": lines("{}\t{}").encode("utf-16-be"),
    "UTF-32": lines("{} {}").encode("utf-32"),
    "single quotes": lines("'{}' {}"),
    "a tab after the last quote": lines('"{}" "{}"\t'),
    "more columns between spaces": "Labels of 2024\nfile name  label  split\n" + lines('"{}"  {}  train'),
    "line breaks in cells": 'file,label,"a\nnote"\n' + lines('"{}",{},"one\n\n# two\na/1.jpg,9\n"'),
    "a quote in a comment": '# say, "cheese\n' + lines('"{}",{}'),
    "a # in another column": "patient,label,file\n" + lines('#N/A,{1},"{0}"'),
    "a last column with no heading": "file,label,split,\n" + lines('"{}",{},train,check'),
    "the keys as pandas' index": ",label,split\n" + lines('"{}",{},train'),
    "a long cell": "file,label,mask\n" + lines('"{}",{},"' + "1, " * 50_000 + '"'),
    "bytes that Windows-1252 lacks": b"file,label,note\n" + lines('"{}",{},\x9d').encode("latin-1"),
    "Windows-1252": lines("{};{}").encode("cp1252"),
    "header": "key label\n" + lines("{} {}"),
    "title and header": "sep=;\nLabels of 2024\n\nFile name;Kind\n" + lines("{};{}"),
    "label first": lines("{1} {0}"),
    "label first with a header": "Label\tPath\n" + lines("{1}\t{0}"),
    "pandas index": ",file,label\n" + lines('{2},"{0}",{1}'),
    "more columns": "id;class_id;width;image\n" + lines("{2};{1};500;{0}"),
    "floats": lines("{} {}.0"),
    "zeros in front": lines("{} {:04}"),
    "mixed separators": "a/1.jpg 3\nmy photo 2.jpg\t0\none, two.jpg,12\ncafé.jpg; 3\n#5.jpg 100\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == (KEYS, VALUES, [])


def test_joined_files_may_repeat_their_header_and_change_their_separator(tmp_path):
    text = "\ufeffkey,label\n" + lines("{},{}") * 20 + "\ufeffkey,label\n" + lines("{}\t{}")
    assert read(tmp_path, text) == (KEYS * 21, VALUES * 21, [])


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_class_names_are_numbered_in_sorted_order(tmp_path, separator):
    text = "file:label\nx:tabby cat\ny:dog\nz:tabby cat\nx:007\ny:7\n".replace(":", separator)
    assert read(tmp_path, text, ["x", "y", "z"]) == (list("xyzxy"), [3, 2, 3, 0, 1], ["007", "7", "dog", "tabby cat"])


@pytest.mark.parametrize("form", ["{} {}\n", "{},{}\r\n", "{1}\t{0}\n"])
def test_a_long_file_keeps_every_row_and_its_line_numbers(tmp_path, form):
    keys, values = [str(at) for at in range(10, 30_000)], [at % 7 for at in range(10, 30_000)]
    keys[15_000] = "with a space"
    text = form.format("key", "label") + "".join(map(form.format, keys, values))
    (tmp_path / "labels").write_text(text)
    labels = read_labels(str(tmp_path / "labels"), set(keys).__contains__, "the store")
    assert (labels.keys, labels.values.tolist()) == (keys, values)
    with pytest.raises(ValueError, match=f"Line {len(keys) + 2} "):
        read(tmp_path, text + form.format("10", "NA"), keys[:100])


def test_class_names_that_look_alike_are_one_class(tmp_path):
    assert read(tmp_path, "x,\xe9 a\ny,e\u0301\xa0a\nx,z\n", ["x", "y"])[1:] == ([1, 1, 0], ["z", "\xe9 a"])


def test_numeric_keys_are_not_taken_for_labels(tmp_path):
    keys = [str(at) for at in range(6)]
    assert read(tmp_path, "9 1\n3 0\n4 2\n5 -1\n2 3\n", keys) == (list("93452"), [1, 0, 2, -1, 3], [])
    assert read(tmp_path, "row,key,label\n0,2,5\n1,0,4\n2,1,3\n", keys) == (list("201"), [5, 4, 3], [])


@pytest.mark.parametrize("label", ["4", "cat"])
def test_a_first_row_whose_key_is_missing_is_not_taken_for_a_header(tmp_path, label):
    assert read(tmp_path, f"gone.jpg {label}\na/1.jpg {label}\n")[0] == ["gone.jpg", "a/1.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "is empty"),
        (b"PK\x03\x04\0\0\0\0", "is not text"),
        ("a/1.jpg 1\n".encode("utf-16")[:-1], "labels.txt is damaged"),
        ("other.jpg 1\n", r"'other\.jpg', for one, is not there"),
        ("a/1.jpg\n", "has no label"),
        ("a/1.jpg,3,500\n", "a header must call one of them `label`"),
        ("a/1.jpg\towl\t500\n", "a header must call one of them `label`"),
        ("file,label,width\na/1.jpg,3,500\na/1.jpg,,500\n", "Line 3 .* lacks its key or its label"),
        ("file,width,label\na/1.jpg,500,3\na/1.jpg,500\n", "Line 3 .* lacks its key or its label"),
        ("a/1.jpg\n" + lines("{} {}"), r"Line 1 .*a/1\.jpg.* lacks its key or its label"),
        (lines("{},{}") + "\na/1.jpg,\n", r"Line 7 .*a/1\.jpg.* lacks its key or its label"),
        (lines("{} {}") + "a/1.jpg NA\n", "Line 6 .* label 'NA'"),
        ("a/1.jpg 3x\n" + lines("{} {}"), "Line 1 .* label '3x'"),
        ("a/1.jpg 0.5\n", "Line 1 .* label '0.5'"),
        ("a/1.jpg;1.000\n", "Line 1 .* label '1.000'"),
        ("a/1.jpg 3 train\ncafé.jpg 4 test\n", "Line 1 .* label '3 train'.* header"),
        ("file kind split\na/1.jpg owl train\n", "Line 2 .* label 'owl train'.* header"),
        ("file label split\na/1.jpg owl train\na/1.jpg tabby cat train\n", "Line 3 .* extra cells"),
        ("file,note,label\na/1.jpg,x,3\na/1.jpg,1,5,3\n", "Line 3 .* extra cells"),
        ("file,label,split\none, two.jpg,1,train\na/1.jpg,3,train\n", "Line 2 .* extra cells"),
        ('file,label,note\na/1.jpg,3,"x\ny"\na/1.jpg,NA,z\na/1.jpg,3,\n', "Line 4 .* label 'NA'"),
        ('a/1.jpg,"owl\ncafé.jpg,cat\n', "Line 1 .* opens a quote"),
        ('a/1.jpg,cat\na/1.jpg,"owl\ncafé.jpg,"cat"\n', "Line 2 .* opens a quote"),
        ("a/1.jpg,cat\n" * 100 + 'a/1.jpg,"owl', "Line 101 .* opens a quote"),
        ("a/1.jpg,cat\n" * 100 + "Total,all\ncafé.jpg,dog\n", "Line 101 .* label 'all', but no key"),
        ("gone.jpg ant\nlost.jpg ant\na/1.jpg cat\n", "Line 1 .* label 'ant', but no key"),
        ("a/1.jpg cat\na/1.jpg dog\nTotal 2\n", "Line 3 .* label '2', but no key"),
        ("a/1.jpg élan\n".encode("cp1252") + "a/1.jpg élan\n".encode(), "in another encoding"),
        ("a/1.jpg,3\ncafé.jpg,4\nTotal,7\n", "Line 3 .* label '7', but no key"),
        ("file,label,split\na/1.jpg,,train\n", "Line 2 .* lacks its key or its label"),
        ("a/1.jpg -1 train\ncafé.jpg 1.0 test\n", "Line 1 .* label '-1 train'"),
        ("a/1.jpg 0\na/1.jpg 1 train\ncafé.jpg 2 test\n", "Line 2 .* label '1 train'"),
        ("filename class label\na/1.jpg red fox\ncafé.jpg grey fox\n", "Line 2 .* label 'red fox'"),
        ("id class split\nmy photo 2.jpg owl train\n", "Line 2 .* label 'owl train'"),
        ("a/1.jpg 3 17\n", "Line 1 .* label '3 17'"),
        (f"a/1.jpg {1 << 70}\n", "Line 1 .* not a plain integer"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("header", ["file,x,y,class", "file,label_name,x,label", "file,class name,x,class_id"])
def test_of_several_likely_columns_the_label_is_the_numbered_class(tmp_path, header):
    assert read(tmp_path, f"{header}\na/1.jpg,owl,40,7\n") == (["a/1.jpg"], [7], [])


@pytest.mark.parametrize("header", ["row,key,label,bytes", "row,image_id,label,id", "row,id,label,bytes"])
def test_of_several_columns_of_existing_keys_the_header_names_the_key(tmp_path, header):
    rows = "\n0,5,1,8\n1,99,0,7\n2,3,1,6\n"
    assert read(tmp_path, header + rows, list("0123456789")) == (["5", "99", "3"], [1, 0, 1], [])


def test_numbers_that_are_keys_only_when_swapped_are_not_guessed_at(tmp_path):
    with pytest.raises(ValueError, match="another collection"):
        read(tmp_path, "5000 1\n5001 0\n5002 2\n", list("0123"))


def test_spaces_in_class_names_and_keys_may_first_come_late(tmp_path):
    late = "a/1.jpg tabby cat\nmy photo 2.jpg Boeing 747\n"
    keys, values, classes = read(tmp_path, "a/1.jpg dog\n" * 100 + late)
    assert (keys[-2:], values[-3:], classes) == (KEYS[:2], [1, 2, 0], ["Boeing 747", "dog", "tabby cat"])


def test_a_header_names_the_label_among_columns_between_spaces(tmp_path):
    assert read(tmp_path, "file label split\n0.jpg 3 train\n", ["0.jpg"]) == (["0.jpg"], [3], [])


def test_a_class_needs_only_one_key_that_exists(tmp_path):
    text = "a/1.jpg cat\n" + "gone.jpg owl\n" * 100 + "café.jpg owl\n"
    assert read(tmp_path, text)[1:] == ([0] + [1] * 101, ["cat", "owl"])


@pytest.mark.parametrize("seed", range(30))
def test_what_csv_writes_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    keys = [f"{rng.choice(['a', 'b c', 'd,e', 'f;g', 'é', '#'])}{at}.jpg" for at in range(rng.choice([1, 5, 100]))]
    names = rng.choices(["cat", "tench, Tinca", '12" pizza', "sea\nlion", "a|b"], k=len(keys))
    notes = rng.choices(["x", 'said "no"', "one\r\ntwo", f"\n{keys[0]},dog\n"], k=len(keys))
    order, text = rng.sample(range(3), 3), io.StringIO()
    writer = csv.writer(text, delimiter=rng.choice(",;\t| "), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    for row in [("file", "label", "note"), *zip(keys, names, notes, strict=True)]:
        writer.writerow([row[at] for at in order])
    found, values, classes = read(tmp_path, text.getvalue(), keys)
    assert (found, [classes[value] for value in values]) == (keys, [name.replace("\n", " ") for name in names])


@pytest.mark.parametrize("before", [0, 1, 65_536 // 6, 200_000])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [("猫", "utf-8"), ("ÉTÉ", "utf-8"), ("ÉTÉ", "cp1252"), ("niño", "cp1252"), ("猫", "utf-16-le")],
)
def test_the_only_accent_may_be_in_a_tiny_file_or_come_late(tmp_path, name, encoding, before):
    _, values, classes = read(tmp_path, ("x,cat\n" * before + f"x,{name}\n").encode(encoding), ["x"])
    assert (len(values), classes[values[-1]]) == (before + 1, name)


def test_a_latin_1_name_is_found_from_either_spelling(tmp_path):
    on_disk = os.fsdecode(b"caf\xe9.jpg")
    assert read(tmp_path, b"caf\xe9.jpg 1\nth\xc3\xa9.jpg 2\n", [on_disk, "thé.jpg"])[0] == [on_disk, "thé.jpg"]
    assert "café.jpg" in spellings(on_disk)


def test_ten_thousand_columns_are_read(tmp_path):
    header, row = "".join(f"c{at}," for at in range(10_000)), "0," * 10_000
    assert read(tmp_path, f"{header}photo,label\n" + f"{row}a/1.jpg,7\n" * 20)[:2] == (["a/1.jpg"] * 20, [7] * 20)


@pytest.mark.parametrize("top", ["file category name", "Pets of 2024"])
def test_class_names_of_two_words_stay_whole_under_three_words(tmp_path, top):
    assert read(tmp_path, f"{top}\na/1.jpg red fox\ncafé.jpg grey fox\n")[1:] == ([1, 0], ["grey fox", "red fox"])


def test_a_class_name_may_be_numbers_with_a_dash(tmp_path):
    assert read(tmp_path, "a/1.jpg 707-320\ncafé.jpg DC-3\n")[2] == ["707-320", "DC-3"]


def test_a_labelled_row_under_a_header_is_data_whatever_its_key(tmp_path):
    assert read(tmp_path, "file,label\n0,1\na/1.jpg,1\n")[0] == ["0", "a/1.jpg"]


def test_windows_1252_is_preferred_to_latin_1(tmp_path):
    assert read(tmp_path, "x,œuf €\n".encode("cp1252"), ["x"])[2] == ["œuf €"]
