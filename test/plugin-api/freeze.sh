#!/usr/bin/env bash
# Copies today's ABI headers, and the example plugin, to frozen/MAJOR.MINOR.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

api=../../plugin-api
version=$(sed -n 's/^#define BP_ABI_M.*OR //p' $api/include/backplane/plugin.h | paste -sd .)
mkdir -p "frozen/$version/backplane"
cp $api/include/backplane/{blocks,graph,helpers,plugin,profile,streaming}.h "frozen/$version/backplane/"
cp $api/example/example.c "frozen/$version/"
