#!/usr/bin/env bash
# check-zip.sh ZIP MODEL
#
# Unpacks the package for Windows, and uses it under a Wine that has nothing installed.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unzip -q "$1" -d "$work/мои программы"
tree=$(echo "$work"/*/backplane-*)

backplane() {
    wine "$tree/bin/backplane.exe" "$@"
}

# expect TEXT COMMAND...
expect() {
    local output
    if ! output=$("${@:2}" 2>&1) || [[ $output != *"$1"* || $output == *"with no probe: cannot"* ]]; then
        printf 'expected "%s" of %s, and got:\n%s\n' "$1" "${*:2}" "$output" >&2
        exit 1
    fi
}

expect cpu-baseline backplane --list-devices --verbose
expect "layers on cpu0" backplane run -m "$2" -p once -n 4 --device none
expect " 0 failed" backplane check-plugin "$tree/lib/backplane/plugins/cpu-baseline.dll" --filter abi
expect --port backplane serve --help
refuses_to_pull() {
    ! backplane pull org/model --set offline=true
}
expect "forbids downloads" refuses_to_pull
expect "under Wine only" cat "$tree/share/doc/backplane/windows.md"
echo "the zip works"
