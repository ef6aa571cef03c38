import io

import lmdb
from PIL import Image

from stoker.cli.demo import data as demo_data


def test_the_database_holds_distinct_imagenet_sized_jpegs_of_every_class(tmp_path):
    demo_data.build(tmp_path, 20, advance=lambda: None)
    labels = dict(line.split() for line in (tmp_path / demo_data.LABELS).read_text().splitlines())
    with lmdb.open(str(tmp_path / demo_data.DATABASE), readonly=True) as env, env.begin() as txn:
        jpegs = {txn.get(key.encode()) for key in labels}
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
    assert len(images) == 20
    assert {(image.format, image.mode, image.size) for image in images} == {("JPEG", "RGB", (500, 375))}
    assert {int(label) for label in labels.values()} == set(range(len(demo_data.PHOTOGRAPHS)))
