"""What a server does when its model's file changes."""

import os
import shutil
import unittest

from harness import SCRATCH, SCRIPTED, Server

MODEL = SCRATCH / "changing.gguf"


def complete(server):
    return server.call("/v1/completions", {"prompt": "a", "max_tokens": 4, "temperature": 0})


class ChangedFile(unittest.TestCase):
    def setUp(self):
        shutil.copyfile(SCRIPTED, MODEL)
        os.utime(MODEL, (0, 0))

    def check_failure(self, change):
        with Server(model=MODEL, must_end_well=False) as server:
            self.assertEqual(complete(server)[0], 200)
            change()
            for status, reply in (complete(server), server.call("/health"), complete(server)):
                self.assertEqual(status, 503)
                self.assertIn(f"{MODEL}: the file was overwritten", reply["error"]["message"])

    def check_same_text(self, change, *flags):
        with Server(*flags, model=MODEL) as server:
            before = complete(server)[1]["choices"]
            change()
            self.assertEqual(complete(server)[1]["choices"], before)
            self.assertEqual(server.call("/health")[0], 200)

    def test_overwritten(self):
        self.check_failure(lambda: MODEL.write_bytes(bytes(SCRIPTED.stat().st_size)))

    def test_cut(self):
        self.check_failure(lambda: os.truncate(MODEL, 0))

    def test_cut_after_it_was_read(self):
        self.check_same_text(lambda: os.truncate(MODEL, 0), "--no-mmap")

    def test_replaced_by_a_rename(self):
        (SCRATCH / "new").write_bytes(b"new")
        self.check_same_text(lambda: (SCRATCH / "new").replace(MODEL))


if __name__ == "__main__":
    unittest.main()
