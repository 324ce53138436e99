"""Both pages as local files in Firefox, whose rules for storage, saving and Back are its own: pytest -m browser"""

import shutil

import pytest
import view
from helpers import read_jsonl
from pages import sample_row, write_label_page, write_run

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(downloads, tmp_path_factory):
    """Playwright drives only its own build of Firefox, so this one is driven by Mozilla's Marionette."""
    from marionette_driver.marionette import Marionette

    binary = shutil.which("firefox-esr") or shutil.which("firefox")
    assert binary, "These tests need firefox-esr or firefox on the PATH."
    prefs = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
    prefs["browser.download.alwaysOpenPanel"] = False
    folder = str(tmp_path_factory.mktemp("firefox"))
    driver = Marionette(bin=binary, headless=True, prefs=prefs, workspace=folder, gecko_log=folder)
    driver.start_session()
    yield driver
    driver.cleanup()


def find(firefox, selector):
    return firefox.find_element("css selector", selector)


def test_choices_outlast_a_restart_and_are_saved(firefox, downloads, tmp_path):
    from marionette_driver import Wait
    from marionette_driver.keys import Keys

    address = write_label_page(tmp_path / "label.html")

    def press(keys):
        firefox.actions.sequence("key", "keyboard").send_keys(keys).perform()

    def open_as(name):
        firefox.navigate(address)
        find(firefox, "#name").send_keys(name + Keys.ENTER)
        return find(firefox, "#count").text

    assert open_as("first") == "0 of 5 done"
    press(Keys.LEFT + "t")
    assert open_as("second") == "0 of 5 done"
    press(Keys.RIGHT)
    firefox.restart(in_app=True)
    assert open_as("first") == "2 of 5 done" and not find(firefox, "#not-kept").is_displayed()

    press("s")
    file = downloads / "label-first-2.jsonl"
    Wait(firefox, timeout=60).until(lambda _: file.exists() and file.read_bytes().count(b"\n") == 2)
    assert [list(row)[1:] for row in read_jsonl(file)] == [["chosen", "rejected", "labeller"], ["tie", "labeller"]]


def test_the_viewers_controls_and_rows_agree_after_back_and_a_reload(firefox, tmp_path):
    folders = [write_run(tmp_path / name, [sample_row(n, 1.0, f"{name} {n}") for n in (1, 2)]) for name in "ab"]
    view.main([*map(str, folders), "--output", str(tmp_path / "page.html")])
    firefox.navigate((tmp_path / "page.html").as_uri())
    find(firefox, "option[value=b]").click()
    find(firefox, "#earlier").click()
    firefox.navigate(write_label_page(tmp_path / "elsewhere.html"))
    for step in firefox.go_back, firefox.refresh:
        step()
        controls = [find(firefox, f"[name={name}]").get_property("value") for name in ("run", "update")]
        assert controls == ["b", "1"] and find(firefox, ".response .text").text == "b 1"
