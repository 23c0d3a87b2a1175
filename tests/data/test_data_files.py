import bz2

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

import eigengossip as eg

X = np.random.default_rng(0).normal(size=(15, 3)).round(3)
Y = np.arange(15) % 3
NAMES = np.array(["red oak", "ash", "elm"])


@pytest.fixture
def load(tmp_path):
    def load_text(text, **options):
        (tmp_path / "data.csv").write_text(text, encoding="utf-8")
        return eg.load_data(tmp_path / "data.csv", **options)

    return load_text


def lines(template):
    rows = zip(X.tolist(), Y, strict=True)
    return "".join(
        template.format(*x, y=y, name=NAMES[y], row=row) + "\n" for row, (x, y) in enumerate(rows)
    )


def assert_holds(dataset, x, y):
    features = np.concatenate([dataset.train.features(float), dataset.test.features(float)])
    targets = np.concatenate([dataset.train.targets, dataset.test.targets])
    labels = np.array(dataset.classes)[targets] if dataset.classes else targets[:, 0]
    found = zip(features.tolist(), labels.astype(y.dtype).tolist(), strict=True)
    assert sorted(found) == sorted(zip(x.tolist(), y.tolist(), strict=True))


TABLES = {
    "no header": lines("{},{},{},{y}"),
    "header": "a,b,c,d\n" + lines("{},{},{},{y}"),
    "label first": "Label,a,b,c\n" + lines("{y},{},{},{}"),
    "y in the middle": "a\ty\tb\tc\n" + lines("{}\t{y}\t{}\t{}"),
    "coordinates": "x,y,z,class\n" + lines("{},{},{},{y}"),
    "row numbers": ",a,b,c,target\n" + lines("{row},{},{},{},{y}"),
    "unheaded row numbers": '"a" "b" "c" "label"\n' + lines('"{row}" {} {} {} {y}'),
    "row names": "ID,a,b,c,target\n" + lines("r{row},{},{},{},{y}"),
    "numbered header": "0,1,2,3\n" + lines("{},{},{},{y}"),
    "numbered features": ",0,1,2,label\n" + lines("{row},{},{},{},{y}"),
    "decimal commas": "a;b;c;label\n" + lines("{};{};{};{y}").replace(".", ","),
    "title": "\ufeffTrees,,,\n,,,\na,b,c,label\n" + lines("{},{},{},{y}\n,,,"),
    "savetxt": "# target a b c\n" + lines("{y:e} {:e} {:e} {:e}"),
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("ending", ["", "# A comment needs the reader that goes row by row.\n"])
def test_a_table_is_the_same_in_any_layout(load, text, ending):
    dataset = load(text + ending)
    assert_holds(dataset, X, Y)
    assert dataset.classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("header", "template"),
    [("", "{},{},{},{name}"), ("", "{name},{},{},{}"), ("x,y,tree,z\n", "{},{},{name},{}")],
)
def test_a_column_of_text_is_the_label(load, header, template):
    dataset = load(header + lines(template))
    assert_holds(dataset, X, NAMES[Y])
    assert "was taken as the label" in dataset.notes[0]


def test_a_class_may_be_called_target(load):
    text = lines("{},{},{},{name}").replace("red oak", "target")
    assert_holds(load(text), X, np.array(["target", "ash", "elm"])[Y])


def test_labels_that_differ_in_case_are_joined_with_a_notice(load):
    dataset = load(lines("{},{},{},{name}").replace("ash", "ASH", 1))
    assert_holds(dataset, X, NAMES[Y])
    assert "'ASH' as 'ash'" in dataset.notes[1]


@pytest.mark.parametrize("label", ["B", 1, "1", -3])
def test_the_label_is_chosen_by_name_or_number(load, label):
    dataset = load("a,b,c,label\n" + lines("{},{},{},{y}"), label=label)
    assert_holds(dataset, np.column_stack([X[:, [0, 2]], Y]), X[:, 1])
    assert dataset.classes is None


def test_true_and_false_are_one_and_zero(load):
    dataset = load("a,b,kind\nTrue,0.5,0\nFALSE,1.5,1\ntrue,2.5,1\n")
    assert_holds(dataset, np.array([[1, 0.5], [0, 1.5], [1, 2.5]]), np.array([0, 1, 1]))


def test_a_table_of_pixels_is_scaled(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (15, 64))
    np.savetxt(tmp_path / "data.csv.gz", np.column_stack([Y, pixels]), "%d", ",")
    assert_holds(eg.load_data(tmp_path / "data.csv.gz", label=0), pixels / 255, Y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines("{y},{},{},{}"), "Either the first or the last column"),
        (lines("{},{},{},{y}") + "1,nan,2,0\n", "line 16: a feature is NaN"),
        (lines("{},{},{},{y}") + "1,,2,0\n", "line 16: a value is missing"),
        (lines("{},{},{},{y}") + "1,?,2,0\n", r"line 16: '\?' is not a number"),
        (lines("{},{},{},{y}") + "1,2,0,\n", "line 16: the row has 3 values, not 4"),
        (lines("{},{},{},{y}") + "1,2,0,nan\n", "targets hold NaN"),
        ("#NUM!,1,2,0\n" + lines("{},{},{},{y}"), "line 1: '#NUM!' is not a number"),
        ("a,b,c,label\n" + lines("{},{},{},"), "line 2: the row has 3 values, not 4"),
        ("a,b,c,tree\n" + lines("{},{},{},"), "line 2: the row has 3 values, not 4"),
        ("a,tree,label\n" + lines("{},{name},{y}"), "text in column 'tree'"),
        ("a,b,label\n", "no rows below its header"),
        (lines("{}"), "one column"),
        (lines("{},{},1"), "1 distinct"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_table_is_refused_with_its_cause(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_an_unknown_label_column_lists_the_columns(load):
    with pytest.raises(ValueError, match="choose from a, b, c, d or 0 to 3"):
        load(TABLES["header"], label="e")


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("name", ["a9a", "data.txt", "a9a.bz2"])
def test_libsvm_is_known_by_its_rows(tmp_path, name, zero_based):
    x, y = np.maximum(X, 0), np.where(Y, 1, -1)
    with (bz2.open if name.endswith(".bz2") else open)(tmp_path / name, "wb") as file:
        dump_svmlight_file(x, y, file, zero_based=zero_based, comment="trees")
    assert_holds(eg.load_data(tmp_path / name), x, y)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("1 1:2\n0 1:x\n", ValueError, "not valid LIBSVM"),
        ("1 1:2\n0 1:nan\n", ValueError, "features hold NaN"),
        ("1 2000000000:1\n0 1:1\n" * 500, MemoryError, "use fewer features"),
    ],
    ids=["text", "nan", "huge"],
)
def test_bad_libsvm_is_refused(load, text, error, message):
    with pytest.raises(error, match=message):
        load(text)


@pytest.mark.parametrize(
    "keys", ["x y", "X Y", "data target", "features labels", "arr_0 arr_1", "X_train y_train"]
)
def test_an_archive_may_use_any_usual_names(tmp_path, keys):
    np.savez(tmp_path / "data.npz", **dict(zip(keys.split(), (X, Y), strict=True)))
    assert_holds(eg.load_data(tmp_path / "data.npz"), X, Y)


def test_an_archive_keeps_its_own_test_split(tmp_path, images, check_images):
    x, y, x_test, y_test = images
    np.savez(tmp_path / "data.npz", x_test=x_test, x_train=x, y_train=y, y_test=y_test)
    check_images(eg.load_data(tmp_path / "data.npz"), images)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "holds x; save x and y"),
        ({"x": X, "y": Y, "x_test": X}, "save x and y"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        eg.load_data(tmp_path / "data.npz")


def test_a_workbook_is_refused_with_the_formats_that_are_read(tmp_path):
    (tmp_path / "data.xlsx").touch()
    with pytest.raises(ValueError, match="save the data as CSV"):
        eg.load_data(tmp_path / "data.xlsx")
