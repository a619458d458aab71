"""A labels file reads like a clean one, or the error names the line and the cause."""

import pytest

from skconv.datasets import read_classes, read_labels, read_table


@pytest.fixture
def read_text_labels(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for name in ("a.png", "b b.JPG", "e\u0301.png"):
        (directory / name).touch()

    def read_text_labels(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        paths, labels = read_labels(tmp_path / "labels.csv", directory, **options)
        assert [path.name[0] for path in paths] == ["a", "b", "e"]
        return labels.tolist()

    return read_text_labels


def format_table(labels, delimiter=";"):
    rows = zip(["a.png", "b b.JPG", "é.png"], labels.split("|"), strict=True)
    return "".join(f"{name}{delimiter}{label}\n" for name, label in rows)


@pytest.mark.parametrize(
    "text",
    [
        "a.png,cat\nb b.JPG,dog\né.png,cat",
        "\ufeffa.png,cat\r\nb b.JPG,dog\r\né.png,cat\r\n",
        "file;label\r\n;\r\né.png;cat;\r\n\r\na.png;cat;\r\nb b.JPG;dog;\r\n;;\r\n",
        "My photos, 2024\n\nfile\tlabel\na.png\tcat\nb b.JPG\tdog\né.png\tcat\n",
        ' a.png , cat \n"b b.JPG", "dog"\ne\u0301.png,cat\xa0\n',
        ",label,file\n,cat,a.png\n,dog,b b.JPG\n,cat,é.png\n",
        ",file,label\n0,a.png,cat\n1,b b.JPG,dog\n2,é.png,cat\n",
        "id,label\na,cat\nb b,dog\né,cat\n",
        "./a.png,cat\r.\\b b.JPG,dog\ré.png,cat\r",
    ],
)
def test_spreadsheet_forms_read_like_a_clean_file(read_text_labels, text):
    assert read_text_labels(text) == ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (format_table("1.5|-2|3E-2", ","), [1.5, -2, 0.03]),
        (format_table("1,5|-2|1,234"), [1.5, -2, 1.234]),
        (format_table('"1,5"|2|3', ","), [1.5, 2, 3]),
        (format_table("1.234|2.345|3", ","), [1.234, 2.345, 3]),
        (format_table("1|A|10-20"), ["1", "A", "10-20"]),
        (format_table("cat, big|dog|cat"), ["cat, big", "dog", "cat"]),
    ],
)
def test_decimals_are_targets_and_text_is_classes(read_text_labels, text, expected):
    assert read_text_labels(text) == expected


def test_a_heading_chooses_among_several_columns(read_text_labels):
    text = ",file,age,note\n0,a.png,1.5,x\n1,b b.JPG,2,\n2,é.png,3,y\n"
    assert (
        read_text_labels(text, column="age") == read_text_labels(text, column="Age") == [1.5, 2, 3]
    )
    with pytest.raises(ValueError, match=r"headed 'size'; the header is .*'age'"):
        read_text_labels(text, column="size")
    with pytest.raises(ValueError, match="line 2 has 5 columns"):
        read_text_labels(text.replace("1.5", "1,5"), column="age")


def test_whole_numbers_are_classes_with_a_notice_unless_stated(read_text_labels, caplog):
    assert read_text_labels(format_table("1|02|3"), kind="numbers") == [1.0, 2.0, 3.0]
    assert read_text_labels(format_table("1.5|NA|3"), kind="classes") == ["1.5", "NA", "3"]
    assert not caplog.messages
    assert read_text_labels(format_table("1|02|3")) == ["1", "02", "3"]
    assert "taken as classes" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names an image"),
        ("file,age,sex\na.png,3,\n", "Set column"),
        ("a,é\nb b,a\né,b b\n", "columns 1 and 2 could both"),
        ("z.png;cat\n" + format_table("x|y|z"), "line 1 names 'z.png', which is not an image"),
        (format_table("x|y|z") + "\na;x\n", "lines 1 and 5 both name a.png"),
        (format_table("||"), "no line has a label"),
        (format_table("1,5|2|3", ","), "line 1 has 3 columns"),
        (format_table('x|"y|z'), "line 2 spans lines"),
        (format_table("1|#N/A|3"), "line 2 .* missing value"),
        (format_table("cat|####|dog"), "line 2 .* missing value"),
        (format_table("cat|#NV|dog"), "line 2 .* missing value"),
        (format_table("cat|#¡VALOR!|dog"), "line 2 .* missing value"),
        ("file,label\na.png,cat\né.png,,blurry\n", "line 3 has 3 columns"),
        (format_table("1.5|tall|3"), "line 2 has 'tall', which is not a plain number"),
        (format_table("10%|20%|30%"), "line 1 has '10%', which is not a plain number"),
        (format_table("1.5|1e999|3"), "line 2 .* not a plain number"),
        (format_table("1.5|2,5|3"), "line 1 has '1.5' but line 2 has '2,5'"),
        (format_table("900|1,234|3"), "line 2 .* decimals or thousands"),
        (format_table("900|1.234|3"), "line 2 .* decimals or thousands"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(read_text_labels, text, message):
    with pytest.raises(ValueError, match=f"labels.csv: .*{message}"):
        read_text_labels(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_rejected(read_text_labels, encoding):
    with pytest.raises(ValueError, match="Save it as 'CSV UTF-8'"):
        read_text_labels(format_table("x|y|z"), encoding)


def test_a_name_without_extension_must_be_unambiguous(read_text_labels, tmp_path):
    (tmp_path / "images" / "a.jpg").touch()
    with pytest.raises(ValueError, match="line 2 names 'a'"):
        read_text_labels("b b,x\na,y\né,z\n")


@pytest.fixture
def read_train_table(tmp_path):
    for name in ("image1.png", "image2.png", "image3.png", "sub/moss.png"):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).touch()

    def read_train_table(text, file="labels.csv", **options):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
        return read_table(tmp_path / file, tmp_path / "train", **options)

    return read_train_table


def get_stems(paths):
    return [path.stem for path in paths]


@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("labels.csv", "{root}/train/"),
        ("labels.csv", "{root}/link/"),
        ("labels.csv", "train/"),
        ("labels.csv", ".\\train\\"),
        ("notes/labels.csv", "../train/"),
        ("train/labels.csv", ""),
    ],
)
def test_names_are_absolute_or_start_from_the_file(read_train_table, tmp_path, file, prefix):
    (tmp_path / "link").symlink_to(tmp_path / "train")
    prefix = prefix.format(root=tmp_path)
    result = read_train_table(f"path,label\n{prefix}sub/moss.png,x\n{prefix}image2,y\n", file)
    assert result.paths == [tmp_path / "train/image2.png", tmp_path / "train/sub/moss.png"]
    assert result.labels.tolist() == ["y", "x"]


def test_the_same_name_in_another_directory_is_not_an_image_of_this_one(read_train_table, tmp_path):
    with pytest.raises(ValueError, match=r"line 2 names 'test/image2\.png', which is not an image"):
        read_train_table("train/image1.png,x\ntest/image2.png,y\n")


@pytest.mark.parametrize("header", ["", "image,label\n", "My photos, 2024\nid,size\n", "Photos\n"])
def test_images_without_a_label_are_listed_and_counted(read_train_table, caplog, header):
    result = read_train_table(header + "image3,1.5\nimage2,\nsub/moss,2\n")
    assert (get_stems(result.paths), result.labels.tolist()) == (["image3", "moss"], [1.5, 2])
    assert get_stems(result.unlabelled) == ["image1", "image2"]
    assert result.groups is result.weights is None
    assert "2 of the 4 images have no label" in caplog.text


@pytest.mark.parametrize("header", ["", "file,label\n"])
@pytest.mark.parametrize(
    "row", ["image9.png,z", "image1.pgn,z", "imgae1,z", "sub/mos,z", "photo,x", "photo,3"]
)
def test_a_mistyped_first_name_is_reported(read_train_table, caplog, header, row):
    text = f"{header}{row}\nimage2,x\nimage3,y\n"
    if ".png" in row:
        with pytest.raises(ValueError, match=f"line {1 + bool(header)} names 'image9.png'"):
            read_train_table(text)
    else:
        assert get_stems(read_train_table(text).unlabelled) == ["image1", "moss"]
        assert "2 of the 4 images have no label" in caplog.text
        assert ("taken as the header" in caplog.text) == row.startswith("photo")


def test_groups_and_weights_follow_the_order_of_the_paths(read_train_table):
    text = "slide;file;label;w\nB;sub/moss;x;0,5\n;image2;;\n07;image1;y;2\n"
    result = read_train_table(text, groups="slide", weights="w")
    assert get_stems(result.paths) == ["image1", "moss"]
    assert [column.tolist() for column in result[1:4]] == [["y", "x"], ["07", "B"], [2, 0.5]]
    with pytest.raises(ValueError, match="Set column"):
        read_train_table(text, groups="slide")
    assert read_train_table(text, groups="slide", column="label").labels.tolist() == ["y", "x"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("image2,x,,1", "line 3 has a label but no group"),
        ("image2,x,A", "line 3 has a label but no weight"),
        ("image2,x,#N/A,1", "line 3 .* missing value"),
        ("image2,x,A,-1", "line 3 has the weight -1"),
        ("image2,x,A,high", "line 3 has 'high', which is not a plain number"),
        ("image2,x,A,1,5", "line 3 has 5 columns"),
        ('image2,,"A,1\nimage3,y,B,1', "line 3 spans lines"),
    ],
)
def test_a_bad_group_or_weight_names_its_line(read_train_table, row, message):
    with pytest.raises(ValueError, match=message):
        read_train_table(f"file,label,slide,w\nimage1,y,A,1\n{row}\n", groups="slide", weights="w")


def test_colours_and_tags_are_not_errors_of_a_spreadsheet(read_text_labels):
    assert read_text_labels(format_table("#FFAABB|#WT|#A1")) == ["#FFAABB", "#WT", "#A1"]


def test_whole_numbers_with_decimals_are_numbers_with_a_notice(read_text_labels, caplog):
    assert read_text_labels(format_table("1.0|2.0|10.0", ",")) == [1, 2, 10]
    assert "kind='classes'" in caplog.text


def test_row_numbers_are_not_taken_for_the_names_of_numbered_images(tmp_path):
    for name in "01":
        (tmp_path / f"{name}.png").touch()
    (tmp_path / "labels.csv").write_text(",file,label\n0,1.png,cat\n1,0.png,dog\n")
    assert read_labels(tmp_path / "labels.csv", tmp_path)[1].tolist() == ["dog", "cat"]


def test_text_among_measured_whole_numbers_is_not_a_class(tmp_path):
    def read_text_labels(labels):
        for i in range(len(labels)):
            (tmp_path / f"{i}.png").touch()
        (tmp_path / "labels.csv").write_text(
            "".join(f"{i}.png,{x}\n" for i, x in enumerate(labels))
        )
        return read_labels(tmp_path / "labels.csv", tmp_path)[1]

    with pytest.raises(ValueError, match="line 21 has '<5'"):
        read_text_labels([*range(20), "<5"])
    assert len(set(read_text_labels([*range(20), "other"] * 3))) == 21


def read_numbered_labels(directory, lines, **options):
    for i in range(1, 31):
        (directory / f"{i}.png").touch()
    (directory / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_labels(directory / "labels.csv", directory, **options)[1].tolist()


@pytest.mark.parametrize(
    ("suffix", "typo", "message"),
    [
        (".png", "26.pgn", "line 6 names '26.pgn'"),
        (".png", "27.png", "lines 5 and 6 both name"),
        ("", "2b", "could both name"),
    ],
)
def test_a_typo_in_one_name_does_not_let_row_numbers_name_the_images(
    suffix, typo, message, tmp_path
):
    rows = [f"{i};{typo if i == 5 else f'{31 - i}{suffix}'};x{i % 2}" for i in range(1, 31)]
    with pytest.raises(ValueError, match=message):
        read_numbered_labels(tmp_path, ["No;File;Label", *rows], column="Label")


def test_a_wrong_extension_on_all_names_does_not_let_row_numbers_name_the_images(tmp_path):
    rows = [f"{i};{31 - i}.jpg;x{i % 2}" for i in range(1, 31)]
    with pytest.raises(ValueError, match=r"no line names an image.*'9\.png'"):
        read_numbered_labels(tmp_path, ["No;File;Label", *rows], column="Label")


def test_a_few_file_names_in_a_remark_do_not_outrank_names_without_extensions(tmp_path):
    rows = [f"{i};x{i % 2};{'1.png' * (i == 30)}" for i in range(1, 31)]
    assert len(read_numbered_labels(tmp_path, ["Name;Label;Copy of", *rows], column="Label")) == 30


@pytest.mark.parametrize("label", ["0,{} µm", "{}.5°", "{}mm", ".{} mm", "{}e3 mm"])
def test_many_numbers_with_a_unit_are_not_classes_but_a_few_doses_are(label, tmp_path):
    def format_rows(count):
        return [f"{i};{label.format(i % count)}" for i in range(1, 31)]

    with pytest.raises(ValueError, match="not a plain number"):
        read_numbered_labels(tmp_path, format_rows(20))
    assert len(set(read_numbered_labels(tmp_path, format_rows(20), kind="classes"))) == 20
    assert len(set(read_numbered_labels(tmp_path, format_rows(6)))) == 6


def test_many_ordinals_are_classes(tmp_path):
    assert (
        len(set(read_numbered_labels(tmp_path, [f"{i};{i % 13}. Klasse" for i in range(1, 31)])))
        == 13
    )


def test_a_row_of_units_does_not_hide_the_headings(read_text_labels):
    text = "File;Ra;Rz\n;um;um\n" + format_table("0.5;9|1.5;9|2.5;9")
    assert read_text_labels(text, column="Ra") == [0.5, 1.5, 2.5]


def test_a_placeholder_among_targets_is_logged(read_text_labels, caplog):
    assert read_text_labels(format_table("1.5|-9999.0|8000", ",")) == [1.5, -9999, 8000]
    assert "Line 2 has '-9999.0'" in caplog.text
    assert read_text_labels(format_table("-400.5|-999|12", ",")) == [-400.5, -999, 12]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("+|-", "Line 2 has '-'"),
        ("EU|NA|SA", "Line 2 has 'NA'"),
        ("cat|dog|Cat", "'cat' and 'Cat' count as two classes"),
        ("big cat|big\xa0 cat", "count as two classes"),
        ("AA|Aa|aa", "count as two classes"),
        ("0.5|2.5|control", "taken as classes"),
        ("10%|20%|50%", "taken as classes"),
        ("1-|1+", "taken as classes"),
        ("0|1+|2+|3+", ""),
        ("A+|A-|None", ""),
        ("1.1.1|1.1.2|2.1.1", ""),
    ],
)
def test_unusual_classes_are_read_as_written(classes, message, tmp_path, caplog):
    expected = (classes.split("|") * 15)[:30]
    rows = [f"{index}.png,{label}" for index, label in enumerate(expected, 1)]
    labels = read_numbered_labels(tmp_path, rows)
    assert labels == [row.partition(",")[2] for row in sorted(rows)]
    assert message in caplog.text
    assert not [text for text in caplog.messages if not message and "Ignored" not in text]


@pytest.mark.parametrize(("value_count", "is_logged"), [(2, True), (15, True), (30, False)])
def test_decimals_that_repeat_are_logged(value_count, is_logged, tmp_path, caplog):
    rows = [f"{index},{index % value_count}.1" for index in range(1, 31)]
    assert 1.1 in read_numbered_labels(tmp_path, rows)
    assert ("kind='classes'" in caplog.text) == is_logged
    assert "1.1" in read_numbered_labels(tmp_path, rows, kind="classes")


def test_unusual_groups_are_read_as_written(read_train_table, caplog):
    result = read_train_table("file,y,g\nimage1,x,A\nimage2,x,a\nimage3,y,NA\n", groups="g")
    assert result.groups.tolist() == ["A", "a", "NA"]
    assert "'A' and 'a' count as two groups" in caplog.text
    assert "Line 4 has 'NA'" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_logged"),
    [("a/0.png", True), ("a/0_mask.png", True), ("a/1_mask.png", False), ("b/0.png", False)],
)
def test_a_file_with_the_stem_of_another_is_logged(name, is_logged, tmp_path, caplog):
    for path in (tmp_path / "a/0.jpg", tmp_path / name):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert len(read_classes(tmp_path)[0]) == 2
    assert (f"{tmp_path / name} beside 0.jpg" in caplog.text) == is_logged


def test_whole_numbers_that_seldom_repeat_need_their_kind_and_groups_lose_no_decimals(tmp_path):
    groups = ["3", "3.0", "3.1", "3.10"] * 3
    rows = [f"{i}.png,{100 + 7 * i},{group}\n" for i, group in enumerate(groups, 10)]
    (file := tmp_path / "labels.csv").write_text("file,yield,plot\n" + "".join(rows))
    for i in range(10, 22):
        (tmp_path / f"{i}.png").touch()
    with pytest.raises(ValueError, match="12 different whole numbers"):
        read_table(file, tmp_path, groups="plot")
    result = read_table(file, tmp_path, groups="plot", kind="numbers").groups
    assert result.tolist() == ["3", "3", "3.1", "3.10"] * 3
