import io

import PIL.Image
import pytest

from deployments import LLM
from deployments.errors import InvalidRequest
from deployments.media.image_files import image_of
from deployments.media.images import decode
from tests.support.pictures import plain, saved


def test_a_path_bytes_and_a_pillow_image_give_the_same_upright_picture(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = saved(PIL.Image.linear_gradient("L").resize((8, 6)).convert("CMYK"), "JPEG", exif=exif)
    (path := tmp_path / "photo").write_bytes(data)
    given = (data, path, str(path), PIL.Image.open(io.BytesIO(data)))
    first, *others = (decode(image_of(each, "images.0")) for each in given)
    assert first.size == (6, 8) and others == [first] * 3


def test_what_is_no_picture_is_named(tmp_path):
    for given, words in [
        (tmp_path / "missing.png", "No such file"),
        ("https://pics.test/a.png", "is a URL"),
        (7, "must be a path"),
        (PIL.Image.open(io.BytesIO(plain(size=(99, 99))[:-40])), "truncated"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            image_of(given, "images.0")


@pytest.mark.slow
def test_each_prompt_of_a_batch_gets_its_own_picture():
    red, blue = (plain(colour, size=(512, 128)) for colour in ("red", "blue"))
    question, options = "What color is this?", {"max_tokens": 8, "temperature": 0}
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu") as llm:
        first, second = llm.batch([question] * 2, images=[[red], [blue]], **options)
        assert "red" in first.text.lower() and "blue" in second.text.lower()
        assert "".join(llm.stream(question, images=[blue], **options)) == second.text
        with pytest.raises(InvalidRequest, match="must be a list"):
            llm.generate(question, images="photo.jpg")
