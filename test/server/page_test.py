"""The page, in headless Chromium, on a model whose answers are known."""

import contextlib
import json
import socket
import unittest

import scripted_model
from browser import Browser
from harness import SCRATCH, Server, wait_until
from scripted_model import VERDICT

# Whatever the page fetched for the hostile answer would come here.
TRAP = socket.create_server(("127.0.0.1", 0))
TRAP.setblocking(False)
ELSEWHERE = f"http://127.0.0.1:{TRAP.getsockname()[1]}"
HOSTILE = f"""<script>window.hacked = 1</script>

<img src="{ELSEWHERE}/a" onerror="window.hacked = 2"> <svg onload="window.hacked = 3"></svg>
<pre><img src="{ELSEWHERE}/b"></pre> <style>@import "{ELSEWHERE}/c"</style>
<iframe src="{ELSEWHERE}/d"></iframe> <link rel="preconnect" href="{ELSEWHERE}">

![<img src={ELSEWHERE}/e>]({ELSEWHERE}/f) ![own](/health) [run](javascript:window.hacked=4) **bold**

```python"><img/src={ELSEWHERE}/g>
```

```python
def f(): return "<img src={ELSEWHERE}/h>"
```"""

# Each answer follows from the last character of the question: "=" greets, "1" counts without end,
# and "N" gives the phrase.
FOLDER = SCRATCH / "page"
FOLDER.mkdir()
LONG = {"llama.context_length": 1 << 16}
scripted_model.write(FOLDER / "friendly.gguf", scripted_model.AGENT_TEMPLATE, LONG)
scripted_model.write(FOLDER / "hostile.gguf", scripted_model.AGENT_TEMPLATE, LONG, verdict=HOSTILE)


class Page(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        flags = ["--models-dir", FOLDER, "--temp", "0", "--cache-tokens", "65536"]
        cls.server = cls.enterClassContext(Server(*flags, model=None))
        cls.browser = cls.enterClassContext(Browser())

    def setUp(self):
        self.run_script = self.browser.run
        self.browser.call(
            "Storage.clearDataForOrigin", origin=self.server.url, storageTypes="local_storage"
        )
        self.open(self.server.url)

    def tearDown(self):
        self.assertEqual(self.browser.take_events("Runtime.exceptionThrown"), [])

    def open(self, url=None):
        self.browser.visit(url)
        self.browser.wait("$('body.ready')")

    def wait_for_answers(self, count):
        self.browser.wait(f"$$('.assistant[aria-busy=false]').length === {count}")

    def texts(self):
        return self.run_script("$$('.bubble, .markdown').map(node => node.textContent.trim())")

    def last_request(self):
        sent = [event["request"] for event in self.browser.take_events("Network.requestWillBeSent")]
        return json.loads(
            [request for request in sent if request["method"] == "POST"][-1]["postData"]
        )

    def test_a_conversation_is_held_by_keyboard_stopped_and_found_again(self):
        self.browser.enter("Greet me =")
        self.wait_for_answers(1)
        self.assertRegex(
            self.run_script("$('.facts').textContent"), r"friendly · 5\stokens · \S+\stokens/s"
        )
        self.browser.enter("Count from 1")
        self.browser.wait("$('[aria-busy=true]')?.textContent.includes('three')")
        self.browser.press("Escape")
        self.wait_for_answers(2)
        wait_until(lambda: self.server.metric("requests_running") == 0)
        held = self.texts()
        self.assertEqual(held[:3], ["Greet me =", "Hello, world!", "Count from 1"])
        self.assertTrue(held[3].startswith("one two three"))

        self.open()
        self.assertEqual(self.texts(), held)
        self.assertIn("Stopped", self.run_script("$$('.facts')[1].textContent"))
        self.run_script("$('#new-chat').click()")
        self.browser.wait("!$('article')")
        self.run_script("$('#conversations a').click()")
        self.wait_for_answers(2)

        self.run_script("$('[aria-label=Edit]').click(); $('.editor textarea').select()")
        self.browser.enter("Rain? N")
        self.wait_for_answers(1)
        self.assertEqual(self.texts(), ["Rain? N", VERDICT])
        self.run_script("window.confirm = () => true; $('#conversations button').click()")
        self.browser.wait("!$('article') && !$('#conversations').textContent.includes('Rain')")

    def test_settings_reach_the_next_answer(self):
        self.browser.enter("=")
        self.wait_for_answers(1)
        self.run_script("""
            $('#open-settings').click();
            const { system, max_tokens, reasoning } = $('#settings form').elements;
            [system.value, max_tokens.value, reasoning.value] = ['Be brief.', 3, 'on'];
            $('#settings [value=save]').click();
            $('[aria-label=Regenerate]').click()""")
        self.browser.wait("$('.facts').textContent.includes('Cut')")
        self.assertEqual(self.texts(), ["=", "Hello"])
        self.assertEqual(
            self.run_script("[$('details').open, $('details div').textContent]"), [False, "hmm"]
        )
        self.assertEqual(
            [m["content"] for m in self.last_request()["messages"]], ["Be brief.", "="]
        )

    def test_an_image_is_sent_and_a_refusal_is_shown(self):
        self.browser.screenshot(SCRATCH / "picture.png")
        field = self.browser.call("Runtime.evaluate", expression="document.getElementById('files')")
        files = [str(SCRATCH / "picture.png")]
        self.browser.call(
            "DOM.setFileInputFiles", files=files, objectId=field["result"]["objectId"]
        )
        self.browser.wait("$('#attachments img')?.naturalWidth === 1100")
        self.browser.enter("=")
        self.wait_for_answers(1)
        image, text = self.last_request()["messages"][0]["content"]
        self.assertEqual(
            (image["image_url"]["url"][:22], text["text"]), ("data:image/png;base64,", "=")
        )
        self.assertIn("image", self.run_script("$('.error').textContent"))
        self.browser.enter("=")
        self.wait_for_answers(2)
        self.assertEqual(self.texts()[-1], "Hello, world!")

    def test_a_hostile_answer_runs_and_fetches_nothing(self):
        self.run_script("$('#model').value = 'hostile'")
        for method in ("Network.requestWillBeSent", "Log.entryAdded"):
            self.browser.take_events(method)
        self.browser.enter("N")
        self.wait_for_answers(1)
        self.assertIn("<script>window.hacked = 1</script>", self.texts()[1])
        tags = set(self.run_script("$$('.markdown :not(.bar *)').map(node => node.localName)"))
        self.assertEqual(tags, {"div", "p", "a", "strong", "pre", "code", "span"})
        links = self.run_script("$$('.markdown a').map(link => link.href)")
        self.assertTrue(all(link.startswith(ELSEWHERE) for link in links), links)
        self.assertEqual(self.run_script("$('.hljs-keyword').textContent"), "def")
        self.assertIsNone(self.run_script("window.hacked"))
        urls = [
            event["request"]["url"]
            for event in self.browser.take_events("Network.requestWillBeSent")
        ]
        self.assertEqual(urls, [f"{self.server.url}/v1/chat/completions"])
        self.assertEqual(self.browser.take_events("Log.entryAdded"), [])  # The policy had no work.
        self.assertRaises(BlockingIOError, TRAP.accept)

        # The policy alone lets a browser open a connection ahead of time, and nothing more.
        self.run_script(f"$('.markdown').innerHTML = {json.dumps(HOSTILE)}")
        self.browser.wait("$$('.markdown img').every(image => image.complete)")
        self.assertIsNone(self.run_script("window.hacked"))
        with contextlib.suppress(BlockingIOError):
            while True:
                with TRAP.accept()[0] as connection, contextlib.suppress(BlockingIOError):
                    self.assertEqual(connection.recv(100, socket.MSG_DONTWAIT), b"")

    def test_the_system_view_on_a_phone(self):
        self.browser.enter("=")
        self.wait_for_answers(1)
        self.browser.resize(360, 700)
        self.addCleanup(self.browser.resize, 1100, 720)
        self.run_script("$('#menu').click(); $('#system-link').click()")
        self.browser.wait("$('#loaded').textContent.includes('friendly')")
        self.assertRegex(self.run_script("$('#devices').textContent"), r"in use[\d.,]+ MiB of ")
        self.assertIn("active", self.run_script("$('#plugins').textContent"))
        self.assertEqual(self.run_script("document.documentElement.scrollWidth"), 360)

    def test_the_page_asks_for_a_key(self):
        with Server("--api-key", "sécret", "--temp", "0", "-c", "256") as server:
            self.browser.visit(server.url)
            for key, reason in (("wrong", "stays"), ("sécret", "not accept")):
                self.browser.wait(
                    f"$('#login').open && $('#login').textContent.includes('{reason}')"
                )
                self.browser.enter(key)
            self.browser.wait("$('body.ready')")
            self.browser.enter("x")
            self.wait_for_answers(1)
            self.assertEqual(self.texts(), ["x", "Hello, world!"])

    def test_only_the_files_of_the_page_are_served(self):
        for path in ("/page/", "/page/../page/main.js", "/page/%2fetc/x.js", "/page/none.js"):
            self.assertEqual(self.server.call(path)[0], 404)
        with Server("--no-webui", "-c", "256") as server:
            self.assertEqual(server.call("/")[0], 404)

    def test_a_name_that_anyone_could_point_here_is_not_the_origin_of_the_page(self):
        with Server("--allow-host", "*", "--allow-host", "llm.test", "-c", "256") as server:
            for name, status in (("box:1", 200), ("llm.test", 200), ("rebound.test", 403)):
                headers = {"Host": name, "Origin": f"http://{name}"}
                self.assertEqual(server.call("/v1/models", **headers)[0], status)


if __name__ == "__main__":
    unittest.main()
