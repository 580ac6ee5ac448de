#!/usr/bin/env bash
# check-packages.sh FOLDER MODEL
#
# Tries what `./dev package` made in FOLDER on a fresh Debian, which has no compiler, toolkit or
# Vulkan loader. That takes root and a Debian mirror; without root only lintian runs.
set -euo pipefail

packages=$(realpath "$1")
model=$(realpath "$2")

step() {
    echo "check-packages: $*"
}

# expect TEXT COMMAND... needs the command to succeed, and to print TEXT.
expect() {
    local output
    if ! output=$("${@:2}" 2>&1) || [[ $output != *"$1"* ]]; then
        printf 'expected "%s" from %s, which gave:\n%s\n' "$1" "${*:2}" "$output" >&2
        exit 1
    fi
}

inside() {
    unshare --mount --pid --fork --root="$fresh" --mount-proc \
        env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"
}

apt_inside() {
    inside apt-get --yes --quiet=2 "$@" >/dev/null
}

runs_model() {
    expect '"cpu0"' inside "$1" run -m /model.gguf -p once -n 8 --json
    expect --port inside "$1" serve --help
    expect 'forbids downloads' inside sh -c "! HOME=/root $1 pull org/model --set offline=true"
}

main_package=("$packages"/backplane_*.deb)

step "lintian finds no error"
lintian --fail-on error "$packages"/backplane_*.changes

step "the main package is under 25 MB, and needs no GPU library"
(($(stat --format=%s "${main_package[0]}") < 25000000))
if dpkg-deb --field "${main_package[0]}" Depends | grep -Ei 'vulkan|cuda|nvidia|mesa'; then
    exit 1
fi

if ((EUID != 0)); then
    step "skipped the rest, because debootstrap needs root"
    exit 0
fi
fresh=$(mktemp -d)
trap 'rm -rf --one-file-system "$fresh"' EXIT
chmod 755 "$fresh"
# shellcheck source=/dev/null
debootstrap --variant=minbase "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$fresh" >/dev/null
cp "$model" "$fresh/model.gguf"
cp "${main_package[0]}" "$fresh/main.deb"
cp "$packages"/libbackplane0_*.deb "$fresh/library.deb"
echo force-unsafe-io >"$fresh/etc/dpkg/dpkg.cfg.d/quick"

step "the tarball runs with the C and C++ runtimes alone"
mkdir "$fresh/opt/moved"
tar --extract --file "$packages"/backplane-*-linux-*.tar.gz --directory="$fresh/opt/moved" \
    --strip-components=1
runs_model /opt/moved/bin/backplane
test -s "$fresh/opt/moved/share/doc/backplane/licences/libcurl4"*
rm -r "$fresh/opt/moved"

step "the .deb installs, explains the absent GPUs, and runs a model"
apt_inside install --no-install-recommends /main.deb
expect 'vulkan' inside backplane --list-devices
runs_model backplane
test -z "$(find "$fresh/etc/systemd" -path '*.wants/backplane.service')"

step "the RPM's contents run"
mkdir "$fresh/opt/rpm"
rpm2cpio "$packages"/backplane-[0-9]*."$(uname -m)".rpm | cpio --quiet -idD "$fresh/opt/rpm"
runs_model /opt/rpm/usr/bin/backplane
rm -r "$fresh/opt/rpm"

step "with its recommendations, it has a Vulkan device"
apt_inside purge backplane
apt_inside install --install-recommends /main.deb
expect 'vulkan0' inside backplane --list-devices

# This is what lets a later release bring a library of another SONAME.
step "the library stays when the program is upgraded"
apt_inside install /library.deb
dpkg-deb --raw-extract "${main_package[0]}" "$fresh/opt/later"
sed -i 's/^Version: .*/Version: 999/' "$fresh/opt/later/DEBIAN/control"
dpkg-deb -Znone --build "$fresh/opt/later" "$fresh/later.deb" >/dev/null
rm -r "$fresh/opt/later"
apt_inside install --no-remove /later.deb

step "purging leaves nothing behind"
apt_inside purge backplane libbackplane0
expect '[]' echo "[$(find "$fresh" -iname '*backplane*' -not -path "$fresh/root/*")]"

step "the autopkgtests pass"
unshare --mount --pid --fork --mount-proc="$fresh/proc" \
    autopkgtest --no-built-binaries "$packages"/backplane_*.changes -- chroot "$fresh"
