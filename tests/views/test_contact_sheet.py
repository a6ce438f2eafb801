import pytest
from PIL import Image

from agentteam.views.contact_sheet import Tile, arrange, draw
from tests.support.pictures import opened

pytestmark = pytest.mark.quick


def test_pictures_stand_in_their_order_beside_a_gap_for_a_failure(tmp_path):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file, colour in zip(files, colours, strict=True):
        Image.new("RGB", (30, 20), colour).save(file)
    made = [[Tile(picture, "Round", "maker", "é 日本 \x1b[2J\0 " * 999)] for picture in (files[1], None, files[2])]
    sheet = opened(draw(arrange(files[0], made), "Heading"))
    found = [sheet.getpixel((sheet.width * (2 * column + 1) // 8, 300)) for column in range(4)]
    assert found == [*colours[:2], sheet.getpixel((0, 0)), colours[2]]


def test_a_round_of_several_steps_gets_a_row_led_by_what_it_began_with():
    made = [[Tile(f"{name}{number}", "") for name in ("candidate", "choice")] for number in (1, 2)]
    rows = [[tile.picture for tile in row] for row in arrange("original", made)]
    assert rows == [["original", "candidate1", "choice1"], ["choice1", "candidate2", "choice2"]]


def test_many_rounds_make_a_sheet_that_can_still_be_opened(tmp_path):
    Image.new("RGB", (1, 50)).save(tmp_path / "thin.png")
    tile = Tile(tmp_path / "thin.png", "Round")
    assert max(opened(draw(arrange(tile.picture, [[tile]] * 200), "Heading")).size) < 16_000
