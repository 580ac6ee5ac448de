#!/usr/bin/env bash
# Copies today's ABI headers, and the example plugin, to frozen/MAJOR.MINOR, once for each version.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

api=../../plugin-api
version=$(sed -n 's/^#define BP_ABI_M.*OR //p' $api/include/backplane/plugin.h | paste -sd .)
if [[ -e frozen/$version ]]; then
    echo "ABI $version is frozen already; a change takes a new BP_ABI_MINOR" >&2
    exit 1
fi
mkdir -p "frozen/$version/backplane"
cp $api/include/backplane/{blocks,graph,helpers,plugin,profile,streaming}.h "frozen/$version/backplane/"
cp $api/example/example.c "frozen/$version/"
sha256sum "frozen/$version"/{backplane/*.h,example.c} >>frozen.sha256
