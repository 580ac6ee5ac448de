"""Takes screenshots of the page, at two widths in both themes: page_pictures.py FOLDER [MODEL]

Without a model, a scripted one gives an answer that has every kind of Markdown.
"""

import sys
from pathlib import Path

import scripted_model
from browser import Browser
from harness import SCRATCH, Server

ANSWER = """A slice with a step of `-1` is the shortest way, and it makes **a copy**:

```python
def backwards(items: list[int]) -> list[int]:
    return items[::-1]  # [1, 2, 3] becomes [3, 2, 1]
```

| Way | Changes the list | Returns |
|---|---|---|
| `items[::-1]` | No | A new list |
| `items.reverse()` | Yes | `None` |

- Both take linear time.
- `reversed(items)` gives an iterator.
"""


def main(folder: Path, model: Path | None) -> None:
    is_scripted = not model
    if not model:
        model = SCRATCH / "scripted-model.gguf"
        scripted_model.write(model, "{{ messages[-1].content }}N", verdict=ANSWER)
    with (
        Server("-c", "4096", "--temp", "0", "-n", "200", model=model) as server,
        Browser() as browser,
    ):

        def shoot(name: str) -> None:
            for width, height, theme in (
                (1000, 680, "light"),
                (1000, 680, "dark"),
                (380, 680, "light"),
                (380, 680, "dark"),
            ):
                browser.resize(width, height)
                browser.set_theme(theme)
                browser.screenshot(folder / f"{name}-{width}-{theme}.png")

        browser.visit(server.url)
        browser.wait("$('body.ready')")
        shoot("welcome")
        browser.enter("How do I reverse a list in Python?")
        browser.wait("$('.assistant[aria-busy=false]')")
        if is_scripted:  # Its speed says nothing.
            browser.run("$('.facts').remove()")
        shoot("chat")
        browser.run("$('#open-settings').click()")
        shoot("settings")
        browser.run("$('#settings').close(); $('#system-link').click()")
        browser.wait("$('#plugins li')")
        server.call("/v1/completions", {"prompt": "1", "max_tokens": 20})
        browser.wait("$('#generated-rate').textContent !== '0'")
        shoot("system")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]) if len(sys.argv) > 2 else None)
