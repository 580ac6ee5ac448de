#!/usr/bin/env bash
# Copies today's ABI headers, and the example plugin, to frozen/MAJOR.MINOR, once for each version.
# With --replace, it copies them again for a version that has not been released.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

api=../../plugin-api
version=$(sed -n 's/^#define BP_ABI_M.*OR //p' $api/include/backplane/plugin.h | paste -sd .)
if [[ ${1-} == --replace ]]; then
    rm -rf "frozen/$version"
    sed -i "\\|  frozen/$version/|d" frozen.sha256
elif [[ -e frozen/$version ]]; then
    echo "ABI $version is frozen already; raise BP_ABI_MINOR, or use --replace if it is unreleased" >&2
    exit 1
fi
mkdir -p "frozen/$version/backplane"
cp $api/include/backplane/{blocks,graph,helpers,plugin}.h "frozen/$version/backplane/"
grep -l '^#define BP_EXTENSION_' $api/include/backplane/*.h | xargs cp -t "frozen/$version/backplane/"
cp $api/example/example.c "frozen/$version/"
sha256sum "frozen/$version"/{backplane/*.h,example.c} >>frozen.sha256
