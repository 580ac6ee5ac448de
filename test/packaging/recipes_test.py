"""The recipes repeat a few facts of the source, which must stay true."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def found(pattern, file):
    return re.findall(pattern, (ROOT / file).read_text(), re.MULTILINE)


class Recipes(unittest.TestCase):
    def test_each_names_this_release(self):
        release = found(r"^project\(Backplane VERSION (\S+)", "CMakeLists.txt")
        self.assertEqual(found(r"\Abackplane \((\S+)-", "packaging/debian/changelog"), release)
        self.assertEqual(found(r"^Version: +(\S+)", "packaging/backplane.spec"), release)
        self.assertEqual(found(r"^pkgver=(\S+)", "packaging/PKGBUILD"), release)
        self.assertEqual(found(r' version = "(\S+)"', "packaging/backplane.nix"), release)

    def test_each_provides_this_plugin_abi(self):
        major, minor = found(r"define BP_ABI_M\w+ (\d+)", "plugin-api/include/backplane/plugin.h")
        for recipe in ("debian/control", "backplane.spec", "PKGBUILD"):
            provided = found(r"^[Pp]rovides.*plugin-abi-(\d+)\D+([\d.]+)", f"packaging/{recipe}")
            self.assertEqual(provided, [(major, f"{major}.{minor}")], recipe)

    def test_the_symbols_file_lists_the_functions_of_the_header(self):
        declared = found(r"^\w.*\b(bp_\w+)\(", "host/api/include/backplane/backplane.h")
        functions = {name for name in declared if not name.endswith("_fn")}
        listed = found(r"^ (\w+)@Base", "packaging/debian/libbackplane0.symbols")
        self.assertEqual(listed, sorted(functions))


if __name__ == "__main__":
    unittest.main()
