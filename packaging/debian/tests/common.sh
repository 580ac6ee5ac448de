# shellcheck shell=sh
# Moves to the test's scratch folder, and writes there a model that answers "=" with "Hello, world!".
set -eux

export HOME="$AUTOPKGTEST_TMP" PYTHONPATH="$PWD/test/server"
cd "$AUTOPKGTEST_TMP"
python3 -B -c 'import pathlib, scripted_model; scripted_model.write(pathlib.Path("model.gguf"))'

continues_text() {
    backplane run -m model.gguf -c 256 -p = -n 4 --temp 0 "$@" | grep -F 'Hello, world!'
}
