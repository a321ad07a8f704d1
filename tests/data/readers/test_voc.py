import pytest

from assignkit.data import Kind, read_dataset
from tests.data.files import (
    format_object_element,
    get_boxes,
    get_file_names,
    get_read_error,
    write_patch_image,
    write_text,
    write_voc_elements,
)


@pytest.fixture
def file(tmp_path):
    write_patch_image(tmp_path / "JPEGImages" / "a.1.JPG")
    return tmp_path / "Annotations" / "a.1.xml"


def write_and_read(file, *elements):
    return read_dataset(write_voc_elements(file, *elements).parents[1])


def write_devkit(root, stems, **lists):
    for stem in stems:
        write_patch_image(root / "JPEGImages" / f"{stem}.jpg")
        write_voc_elements(root / "Annotations" / f"{stem}.xml")
    for name, listed in lists.items():
        write_text(root / "ImageSets" / "Main" / f"{name}.txt", "\ufeff" + "\r\n\r\n".join(listed))


def test_pixels_count_from_one(file):
    written = [(1, 1, 10, 10), (0, 12.6, 10, 20), (5, 5, 5, 5), (91, 1, 120, 10)]
    dataset = write_and_read(file, *map(format_object_element, written))
    assert get_boxes(dataset.split("all")) == [
        [0, 0, 10, 10],
        [0, 11.6, 10, 20],
        [4, 4, 5, 5],
        [90, 0, 100, 10],
    ]
    assert (dataset.format, dataset.counts) == ("voc", {"clipped": 1})


def test_tag_order_is_free_and_parts_are_skipped(file):
    part = format_object_element((1, 1, 2, 2), "hand").replace("object>", "part>")
    corners = "<ymax>30</ymax><xmax>40</xmax><ymin>21</ymin><xmin> 11 </xmin>"
    last = f"<object><bndbox>{corners}</bndbox>{part}<difficult>1</difficult><name>äffe</name></object>"
    dataset = write_and_read(file, last, format_object_element(extra=part))
    split = dataset.split("all")
    assert (dataset.classes, split.labels.tolist()) == (["cat", "äffe"], [1, 0])
    assert get_boxes(split) == [[10, 20, 40, 30]] * 2
    assert split.kinds.tolist() == [Kind.DIFFICULT, Kind.OBJECT]


def test_tag_case_and_namespace_are_ignored(file):
    write_text(
        file,
        f'<annotation xmlns="urn:voc">{format_object_element().replace("bndbox", "BndBox")}</annotation>',
    )
    assert get_boxes(read_dataset(file).split("all")) == [[10, 20, 40, 30]]


@pytest.mark.parametrize("size", ["", "<size><width>0</width><height>0</height></size>"])
@pytest.mark.parametrize("name", ["", "a.1", "other.png"])
def test_size_and_name_come_from_the_image(file, size, name):
    sample = write_and_read(file, f"<filename>{name}</filename>", size, format_object_element()).split("all")[
        0
    ]
    assert (sample.path.name, sample.size) == ("a.1.JPG", (80, 100))


def test_filename_tag_is_used_unless_its_image_has_another_annotation(file):
    other = write_voc_elements(
        file.with_name("7.xml"), "<filename>a.1.JPG</filename>", format_object_element()
    )
    assert read_dataset(other).split("all")[0].path.name == "a.1.JPG"
    assert f"{other}: the image '7' is missing" in get_read_error(write_voc_elements(file).parents[1])


def test_image_sets_define_the_splits(tmp_path):
    write_devkit(tmp_path, "abcde", train="ab", val="c", trainval="abc", test="dz", cat_train=["a  1"])
    write_patch_image(tmp_path / "JPEGImages" / "f.jpg")
    dataset = read_dataset(tmp_path)
    assert get_file_names(dataset) == {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"], "test": ["d.jpg"]}
    assert dataset.counts == {"unlisted": 1, "listed_only": 1, "no_annotation": 1}
    assert get_file_names(read_dataset(tmp_path / "ImageSets" / "Main" / "test.txt")) == {"test": ["d.jpg"]}


def test_validation_is_drawn_from_trainval_and_never_from_test(tmp_path):
    write_devkit(tmp_path, "abcdefg", trainval="abcde", test="fg")
    file_names = get_file_names(read_dataset(tmp_path))
    assert (len(file_names["train"]), len(file_names["val"]), file_names["test"]) == (
        4,
        1,
        ["f.jpg", "g.jpg"],
    )


def test_devkit_years_are_merged(tmp_path):
    write_devkit(tmp_path / "VOCdevkit" / "VOC2007", "ab", train="a", val="b")
    write_devkit(tmp_path / "VOCdevkit" / "VOC2012", "ab", train="b", val="a")
    split = read_dataset(tmp_path).split("train")
    assert [(s.path.parts[-3], s.path.stem) for s in split] == [("VOC2007", "a"), ("VOC2012", "b")]


def test_cvat_export_with_subdirectories_is_read(tmp_path):
    write_devkit(tmp_path, ["day/a", "night/a"], default=["day/a", "night/a"])
    write_text(tmp_path / "labelmap.txt", "background:0,0,0::\ncat:1,2,3::")
    assert [sample.path.parent.name for sample in read_dataset(tmp_path).split("all")] == ["day", "night"]


@pytest.mark.parametrize(
    ("images", "labels"), [("{}", "{}"), ("{}/images", "{}/Annotations"), ("img/{}", "xml/{}")]
)
def test_directory_names_define_the_splits(tmp_path, images, labels):
    for split in ("train", "valid"):
        write_patch_image(tmp_path / images.format(split) / "a.png")
        write_voc_elements(tmp_path / labels.format(split) / "a.xml")
    write_text(tmp_path / "settings.xml", "<project/>")
    dataset = read_dataset(tmp_path)
    assert dataset.split("val")[0].path == tmp_path / images.format("valid") / "a.png"
    assert dataset.counts == {}


@pytest.mark.parametrize(
    ("element", "expected_text"),
    [
        (format_object_element((40, 1, 11, 9)), "object 1: the box is inverted (xmin='40'"),
        (format_object_element((1, "2,5", 11, 9)), "ymin='2,5'"),
        (format_object_element(name=""), "no <name>"),
        (format_object_element(extra="<difficult>maybe</difficult>"), "'maybe'"),
        ("<object>", "line 1"),
    ],
)
def test_invalid_file_raises_with_its_path(file, element, expected_text):
    message = get_read_error(write_voc_elements(file, element).parents[1])
    assert message.startswith(str(file)) and expected_text in message


def test_expanding_entities_raise(file):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    write_text(
        file, f'<!DOCTYPE annotation [<!ENTITY e0 "xxxxxxxxxx">{entities}]><annotation>&e9;</annotation>'
    )
    assert "not valid XML" in get_read_error(file)
