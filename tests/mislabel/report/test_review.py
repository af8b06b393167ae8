"""Reading and deciding, by key and by mouse."""

import pandas as pd
import pytest

from exgrad.mislabel.report.results import as_cell
from tests.mislabel.report.browsers import Keys, webdriver
from tests.mislabel.report.conftest import MARKUP, NAMES


def outcomes(page):
    return page.texts(".outcome span")


def test_users_text_stays_text(page):
    assert page.browser.title == "Suspect labels in a&b.csv"
    assert not page.all("img, u") and len(page.all("script")) == 2
    assert page.text('[data-row="3"] .example .text') == MARKUP
    assert page.texts('[data-row="3"] .verdict b') == [NAMES[0], NAMES[3]]


def test_no_cell_of_the_scores_is_a_formula(page, folder):
    assert set(pd.read_csv(folder / "scores.csv")["label"]) == {
        NAMES[0],
        "'" + NAMES[1],
        "'" + NAMES[2],
        NAMES[3],
    }
    guarded, plain = ["=1", "+a", "-1+2", "@a", "\t=1", "'=1", "-"], ["-1", "+2.5", "a=1", "'tis"]
    expected = ["'" + text for text in guarded] + plain
    assert [as_cell(text) for text in guarded + plain] == expected
    assert page.run("return arguments[0].map(guarded)", guarded + plain) == expected


def test_a_row_stands_in_columns_above_its_neighbours(page, points):
    assert set(page.rows()[:3]) == {3, 40, 77}
    assert "line 42" in page.text('[data-row="40"] h3')
    assert page.texts('[data-row="40"] th') == ["row", "label", "<u>a</u>", "b", "c", "d"]
    lines = [
        [cell.text for cell in line.find_elements("tag name", "td")]
        for line in page.all('[data-row="40"] tr')
    ]
    assert len(lines) == 7 and lines[1][0] == "40" and {line[1] for line in lines[2:]} == {NAMES[0]}
    for row, _, *values, _ in lines[1:]:
        assert list(map(float, values)) == points.iloc[int(row), :4].tolist()
    # The row is large in a, as its true class is, and not in b, as its label would have it.
    assert set(page.texts('[data-row="40"] th.marked')) in ({"<u>a</u>"}, {"<u>a</u>", "b"})
    points = page.one('[data-row="40"] .own[points]').get_attribute("points").split()
    zero = float(page.one('[data-row="40"] line').get_dom_attribute("y1"))
    assert len(points) == 10 and float(points[-1].split(",")[1]) > zero


def test_one_key_decides_a_row(page):
    suggested = page.text(".suspect .verdict .suggested")
    page.press("akd")
    rows = page.rows()
    assert outcomes(page)[:4] == [f"Relabelled as {suggested}", "Kept", "Dropped", ""]
    assert page.current() == rows[3]
    page.press("uu")
    assert page.decided() == 1 and page.current() == rows[1]
    page.press("nn", Keys.UP, "p", Keys.DOWN)
    assert page.current() == rows[2] and page.decided() == 1
    page.press("?")
    assert page.one("#help").is_displayed()
    page.press("k", Keys.ESCAPE, "/", "kad")
    assert page.decided() == 1 and page.one("#search").get_property("value") == "kad"


def test_a_digit_gives_its_class(page):
    page.run("arguments[0].focus()", page.one('[data-row="3"]'))
    page.press("2")
    assert (
        page.text('[data-row="3"] .outcome span')
        == f"Relabelled as {page.text('#class-keys span:nth-child(2)')[2:-1]}"
    )


def test_no_digit_stands_for_another_number(page):
    classes = [["0", "1"], ["-1", "1"], ["a", "b"], list(map(str, range(12)))]
    keys = page.run("return arguments[0].map(digitsForClasses)", classes)
    assert keys == [[["0", "0"], ["1", "1"]], [], [["1", "a"], ["2", "b"]], []]


def test_no_key_decides_a_row_that_was_not_seen(page):
    page.run(
        "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'k', repeat: true, bubbles: true}))"
    )
    page.run("scrollTo(0, 3000)")
    page.press("k")
    assert page.decided() == 0 and page.current() != page.rows()[0]
    page.press("k")
    assert page.decided() == 1 and outcomes(page)[0] == ""


def test_arrows_in_the_class_menu_save_nothing_until_enter(page):
    page.run("arguments[0].focus()", page.one('[data-row="40"]'))
    page.press("r", Keys.DOWN, Keys.DOWN, Keys.DOWN, Keys.UP)
    assert page.decided() == 0 and page.text('[data-row="40"] [aria-selected=true]') == NAMES[2]
    page.press(Keys.ENTER)
    assert page.text('[data-row="40"] .outcome span') == f"Relabelled as {NAMES[2]}" and page.current() != 40


def test_a_menu_that_was_closed_unchanged_leaves_the_keys_to_the_list(page):
    page.click(".current .picker input")
    page.press(Keys.ESCAPE, "d")
    page.click(".current .picker input")
    page.click(".current .picker input")
    page.press("d")
    page.one("#filter").click()
    page.press(Keys.ESCAPE)
    page.press("d")
    assert outcomes(page)[:4] == ["Dropped"] * 3 + [""]
    page.choose("#sort", "By row")
    page.press("k")
    assert outcomes(page)[0] == "Kept" and page.decided() == 4


def test_a_list_skips_decided_rows_and_has_an_end(page):
    page.click("#confusions button")
    [row] = page.rows()
    page.press("kdd")
    assert outcomes(page) == ["Kept"] and page.text("#end.current") == "This list is done. "
    page.browser.refresh()
    page.press("d", "p")
    assert outcomes(page) == ["Kept"] and page.current() == row

    page.view("suspects")
    page.choose("#sort", "By row")
    page.press("nd", "ppp", "kk")
    assert outcomes(page)[:2] == ["Kept", "Dropped"]


def test_a_double_click_is_one_decision(page):
    page.click("#undecided")
    rows = page.rows()
    webdriver.ActionChains(page.browser).double_click(page.one(".suspect [value=relabel]")).perform()
    assert [(int(line[0]), line[2]) for line in page.download()] == [(rows[0], "relabel")]
    page.click("#undecided")
    page.click("#undecided")
    assert rows[0] not in page.rows()


def test_undo_brings_back_a_row_that_the_filter_hid(page):
    first = page.rows()[0]
    page.press("k")
    page.click("#undecided")
    assert first not in page.rows()
    page.press("u")
    assert page.current() == first and page.decided() == 0


def test_no_button_moves_under_the_pointer(page):
    page.click(".suspect .expand")
    buttons = page.all(".suspect [value=keep]")[:3]
    page.run("arguments[0].scrollIntoView({block: 'center'})", buttons[1])
    places = [button.rect for button in buttons]
    webdriver.ActionChains(page.browser).click_and_hold(buttons[1]).pause(0.1).release().perform()
    assert outcomes(page)[:3] == ["", "Kept", ""] and [button.rect for button in buttons] == places


def test_a_row_without_a_suggestion_has_no_class_preset(page):
    card = f'[data-row="{page.rows()[20]}"]'
    assert "not flagged" in page.text(f"{card} h3") and not page.all(f"{card} .verdict .suggested")
    assert page.one(f"{card} input").get_property("value") == ""
    assert not page.one(f"{card} [value=relabel]").is_enabled()
    page.run("arguments[0].focus()", page.one(card))
    page.press("a")
    assert page.decided() == 0


@pytest.mark.parametrize("size", [(1280, 600), (375, 667)])
def test_the_focus_is_never_hidden(size, page):
    uncovered = """
        const {left, top, width} = document.activeElement.getBoundingClientRect();
        return document.activeElement.contains(document.elementFromPoint(left + width / 2, top + 4))"""
    metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        for key in "nnnnnppp":
            page.press(key)
            assert page.run(uncovered)
        for _ in range(10):
            webdriver.ActionChains(page.browser).key_down(Keys.SHIFT).send_keys(Keys.TAB).key_up(
                Keys.SHIFT
            ).perform()
            assert page.run(uncovered)
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_on_a_phone_the_example_comes_before_large_buttons(reader, report, points):
    table = points.rename(columns={"b": "column" * 20}).replace({"plain": "label" * 30})
    page = reader.open(report(table, name="name" * 30 + ".csv"))
    metrics = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    try:
        page.click('[data-row="3"] [value=relabel]')
        assert page.run("return document.documentElement.scrollWidth") == 360
        example = page.one('[data-row="3"] .example')
        assert "column" * 20 in example.text.replace("\n", "")
        for control in page.all('[data-row="3"] .decide :is(button, input)'):
            assert control.rect["y"] >= example.rect["y"] + example.rect["height"]
            assert min(control.rect["width"], control.rect["height"]) >= 44
        page.run("scrollTo(0, 9000)")
        assert page.run("return document.elementFromPoint(330, 720).id") == "download"
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_sorting_searching_and_confusions(page, points):
    assert sum(map(int, page.texts("#confusions .number"))) == int(page.text("#flagged")) > 0
    page.choose("#sort", "By row")
    assert page.rows() == [0, *range(2, 51)]
    page.one("#search").send_keys(str(points.loc[100, "c"]))
    assert page.rows() == [100]
    given, suggested = page.text("#confusions span").split(" → ")
    page.click("#confusions button")
    assert set(page.texts(".verdict .given")) == {given} and set(page.texts(".verdict .suggested")) == {
        suggested
    }


def test_the_review_goes_on_past_the_flagged_rows_and_the_first_page(page):
    flagged = int(page.text("#flagged"))
    assert (
        page.run("return [...arguments[0].parentNode.children].indexOf(arguments[0])", page.one(".boundary"))
        == flagged
    )
    page.run("list.goTo(49)")
    first = page.rows()
    page.press("kkk")
    assert page.text("#range") == "51 to 100 of 119" and not set(first) & set(page.rows())
    assert outcomes(page)[:3] == ["Kept", "Kept", ""]
    page.press("uuu")
    assert page.rows() == first and page.current() == first[-1]
