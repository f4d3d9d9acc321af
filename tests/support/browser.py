"""A real Chromium that can reach only this machine, and a page in it."""

import contextlib
import os
import shutil

import pytest

from support.lab import eventually
from support.network import need

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys
PHONE = 390, 800
_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
    "disable-sync no-proxy-server window-size=1200,900"
)


@contextlib.contextmanager
def chromium():
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [*_FLAGS.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.accept_insecure_certs = True
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder

    def log_in(self, token):
        field = self.driver.find_element("id", "token")
        field.send_keys(token, "\n")

    def texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def shows(self, selector, words):
        return eventually(lambda: words in " ".join(self.texts(selector)), f"{words!r} in {selector}")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def box(self, selector):
        return self.run(f"return document.querySelector({selector!r}).getBoundingClientRect().toJSON()")

    def shoot(self, name):
        """Also checks that nothing is wider than the window, and that a phone shows the headline at once."""
        for width, scheme in ((PHONE[0], "dark"), (1200, "light")):
            self.resize(width, 1300)
            assert self.run("return document.documentElement.scrollWidth") <= width
            assert self.box("h1")["bottom"] + self.run("return scrollY") < PHONE[1] / 3
            media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
            self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
            self.driver.save_screenshot(self._folder / f"{name}-{width}.png")

    def new_tab(self):
        """With the same page. Returns the handle of the tab that it leaves."""
        url, handle = self.driver.current_url, self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        self.driver.get(url)
        return handle

    def reset(self):
        """Leaves one empty tab, and no login."""
        used = self.driver.window_handles
        self.driver.switch_to.new_window("tab")
        fresh = self.driver.current_window_handle
        for handle in used:
            self.driver.switch_to.window(handle)
            self.driver.close()
        self.driver.switch_to.window(fresh)
        self.driver.execute_cdp_cmd("Network.clearBrowserCookies", {})

    def log_out(self):
        self.driver.find_element("id", "logout").click()

    def run(self, script):
        return self.driver.execute_script(script)

    def open(self, tracker):
        self.driver.get(tracker.expect(r"status page at (\S+)")[1])
        self.log_in("s3cret")

    def filter(self, text):
        field = self.driver.find_element("id", "ranks")
        field.send_keys(Keys.CONTROL, "a")
        field.send_keys(text or Keys.BACKSPACE)

    def says(self, state):
        eventually(
            lambda: self.texts("#phase") == [state] and self.driver.title.startswith(state), f"the page to say {state}"
        )
