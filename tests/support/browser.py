"""Debian's Chromium, without a screen or a network, for looking at the page of `launch report`."""

import contextlib
import os
import shutil

import pytest
from harness import wait_until

OPTIONS = (
    "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--hide-scrollbars", "--window-size=1160,900",
)  # fmt: skip
IS_DRAWN = "return [...document.querySelectorAll('.chart')].every(each => each.querySelector('svg.main-svg'))"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        """Show a file, and wait until its charts are drawn."""
        self.driver.get(path.as_uri())
        wait_until(lambda: self.driver.execute_script(IS_DRAWN) or self.errors, "the charts")
        return self

    @property
    def errors(self):
        """What the page has logged as errors, which includes each request that its policy has blocked."""
        self._errors = getattr(self, "_errors", []) + self.driver.get_log("browser")
        return [each["message"] for each in self._errors if each["level"] == "SEVERE"]

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
        return self.driver.execute_script(script, selector)

    def picture(self, path, until=None):
        """Save the page as PNG: all of it, or what lies above the heading with the text `until`."""
        tops = {each.text: each.rect["y"] for each in self.all("h2, h3")}
        height = int(tops[until]) - 8 if until else self.driver.execute_script("return document.body.scrollHeight")
        size = {"width": 1160, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.save_screenshot(str(path))


@contextlib.contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("it needs Debian's chromium and chromium-driver")
    os.environ["SE_OFFLINE"] = "true"  # or Selenium would look for a driver to download
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for option in OPTIONS:
        options.add_argument(option)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield Browser(driver)
