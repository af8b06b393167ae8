"""Real browsers, and the report as a reader meets it in one."""

import csv
import os
import shutil

import pytest

webdriver = pytest.importorskip("selenium.webdriver")
ui = pytest.importorskip("selenium.webdriver.support.ui")
Keys = webdriver.Keys


def _program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on PATH")


def chromium(downloads, *, storage=True):
    options = webdriver.ChromeOptions()
    options.binary_location = _program("chromium", "chromium-browser", "google-chrome")
    flags = ["headless=new", "disable-dev-shm-usage", "host-resolver-rules=MAP * ~NOTFOUND"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    settings = {"cookies": 1 if storage else 2, "automatic_downloads": 1}
    prefs = {"download.default_directory": str(downloads), "profile.default_content_setting_values": settings}
    options.add_experimental_option("prefs", prefs)
    return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))


def firefox(downloads, *, storage=True):
    options = webdriver.FirefoxOptions()
    options.binary_location = _program("firefox", "firefox-esr")
    options.add_argument("-headless")
    options.set_preference("dom.storage.enabled", storage)
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


class Reader:
    def __init__(self, browser, downloads):
        self.browser, self.downloads, self.visited = browser, downloads, set()
        self.run = browser.execute_script
        browser.set_window_size(1280, 1000)

    def open(self, folder):
        self.visited.add(folder)
        self.browser.get("about:blank")  # or an address that differs only after the # would not be loaded
        self.browser.get((folder / "report.html").as_uri())
        self.run("window.errors = []; addEventListener('error', ({message}) => errors.push(message))")
        assert self.text("#status"), "the script did not run to its end"
        return self

    def forget(self):
        """Firefox has a storage per file."""
        errors = self.run("return window.errors")
        for handle in self.browser.window_handles[:0:-1]:
            self.browser.switch_to.window(handle)
            self.browser.close()
        self.browser.switch_to.window(self.browser.window_handles[0])
        for folder in self.visited:
            self.browser.get((folder / "report.html").as_uri())
            self.run("localStorage.clear()")
        self.visited = set()
        assert not errors

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).textContent", selector)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def click(self, selector):
        self.run("arguments[0].scrollIntoView({block: 'center'})", target := self.one(selector))
        target.click()

    def choose(self, selector, text):
        ui.Select(self.one(selector)).select_by_visible_text(text)

    def press(self, *keys):
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def wait(self, condition):
        return ui.WebDriverWait(self.browser, 120, 0.1).until(lambda _: condition())

    def rows(self):
        return self.run("return [...document.querySelectorAll('.suspect')].map(card => +card.dataset.row)")

    def current(self):
        return int(self.one(".current").get_attribute("data-row"))

    def decided(self):
        return int(self.text("#status").split()[-2].replace(",", ""))

    def view(self, name):
        self.click(f"#views [value={name}]")

    def clear_downloads(self):
        for file in self.downloads.iterdir():
            file.unlink()

    def download(self):
        """The lines of decisions.csv, without the header."""
        file = self.downloads / "decisions.csv"
        self.clear_downloads()
        self.click("#download")
        self.wait(lambda: file.exists() and file.stat().st_size)
        with file.open(encoding="utf-8", newline="") as lines:
            return list(csv.reader(lines))[1:]

    def load(self, file):
        """Returns what the page says about it."""
        self.run("document.getElementById('loaded')?.remove()")
        self.run("arguments[0].hidden = false", chooser := self.one("#file"))
        chooser.send_keys(str(file))
        return self.wait(lambda: self.texts("#loaded"))[0]
