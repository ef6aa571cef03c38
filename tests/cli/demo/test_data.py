import io

from PIL import Image

from stoker.cli.demo import data as demo_data


def test_the_folder_holds_distinct_imagenet_sized_jpegs_of_every_class(tmp_path):
    demo_data.build(tmp_path, 20, advance=lambda: None)
    jpegs = {path.read_bytes() for path in tmp_path.glob("*/*.JPEG")}
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
    assert len(images) == 20
    assert {(image.format, image.mode, image.size) for image in images} == {("JPEG", "RGB", (500, 375))}
    assert {int(path.name) for path in tmp_path.iterdir()} == set(range(len(demo_data.PHOTOGRAPHS)))
