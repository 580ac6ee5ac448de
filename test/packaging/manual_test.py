"""The links of the manual, which break silently when a page or a heading is renamed."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
PAGES = [ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def links_in(page: Path) -> list[tuple[Path, str]]:
    """Return the file and the anchor, which may be empty, of each link within the project."""
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in links]


def anchors_in(page: Path) -> list[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


class ManualTest(unittest.TestCase):
    def test_every_link_leads_to_a_file_and_its_heading(self) -> None:
        for page in [README, *PAGES]:
            for target, anchor in links_in(page):
                with self.subTest(page=page.name, target=target.name, anchor=anchor):
                    self.assertTrue(target.exists())
                    if anchor:
                        self.assertIn(anchor, anchors_in(target))

    def test_the_readme_links_every_page(self) -> None:
        self.assertEqual(set(PAGES) - {target for target, _ in links_in(README)}, set())


if __name__ == "__main__":
    unittest.main()
