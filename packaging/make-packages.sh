#!/usr/bin/env bash
# make-packages.sh FOLDER [--cuda] [source | deb | tarball | rpm | zip]...
#
# Makes those packages in FOLDER, or all five. Each is built from the source tarball, as a
# distribution would build it; the binary tarball is made of the .deb files. The zip, for Windows,
# is made of what `./dev build windows` has built. --cuda adds the CUDA plugin: to the tarball,
# and as the package backplane-cuda.
set -euo pipefail
umask 022

root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
output=$(realpath -m "$1")
shift
has_cuda=false
if [[ ${1:-} == --cuda ]]; then
    has_cuda=true
    shift
fi
kinds=("$@")
((${#kinds[@]} > 0)) || kinds=(source deb tarball rpm zip)

version=$(sed -n 's/^project(Backplane VERSION \([0-9.]*\).*/\1/p' "$root/CMakeLists.txt")
name=backplane-$version
work=$output/work
unpacked=$work/unpacked

: "${SOURCE_DATE_EPOCH:=$(git -C "$root" log -1 --format=%ct)}"
export SOURCE_DATE_EPOCH

wants() {
    [[ " ${kinds[*]} " == *" $1 "* ]]
}

# The same files give the same bytes, whoever packs them and whenever.
pack() {
    tar --create --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
        --mode=u+w,go-w,a+rX "$@" | gzip --no-name --best
}

make_source() {
    git -C "$root" ls-files -z |
        pack --directory="$root" --transform="s,^,$name/,S" --null --files-from=- \
            >"$output/$name.tar.gz"
}

# build_debs FOLDER [DPKG_BUILDPACKAGE_ARGUMENT...]
build_debs() {
    mkdir "$1"
    cp "$output/$name.tar.gz" "$1/backplane_$version.orig.tar.gz"
    tar --extract --file="$output/$name.tar.gz" --directory="$1"
    cp -a "$1/$name/packaging/debian" "$1/$name/"
    (cd "$1/$name" && dpkg-buildpackage --no-sign "${@:2}")
}

# The tarball is made of the unpacked files, and the CUDA plugin is built against them.
make_deb() {
    local package
    build_debs "$work/deb"
    find "$work/deb" -maxdepth 1 -type f -exec mv --target-directory="$output" {} +
    for package in backplane libbackplane0 libbackplane-dev; do
        dpkg-deb --extract "$output/${package}_$version"-*.deb "$unpacked"
    done
    if $has_cuda; then
        CMAKE_PREFIX_PATH=$unpacked/usr build_debs "$work/cuda" -b -d -Ppkg.backplane.cuda
        dpkg-deb --extract "$work"/cuda/backplane-cuda_*.deb "$unpacked"
        mv "$work"/cuda/backplane-cuda*.deb "$output"
    fi
}

make_tarball() {
    local tree
    tree=$name-linux-$(uname -m)
    mv "$unpacked/usr" "$work/$tree"
    mv "$unpacked/etc" "$work/$tree/"
    rm -rf "$work/$tree/lib/systemd" # it names /usr
    "$root/packaging/carry-libraries.sh" "$work/$tree"
    pack --directory="$work" "$tree" >"$output/$tree.tar.gz"
}

make_rpm() {
    local options=(--with page_libraries)
    [[ " ${DEB_BUILD_OPTIONS:-} " == *" nocheck "* ]] && options+=(--without check)
    $has_cuda && options+=(--with cuda)
    [[ $(rpm --eval '%{defined cmake_build}') == 1 ]] || options+=(--load "$root/packaging/rpm-macros")
    # Here the build dependencies are dpkg's packages, of which rpm knows nothing.
    rpmbuild -ba --nodeps "${options[@]}" --define "_topdir $work/rpm" \
        --define "_sourcedir $output" --define "_buildhost reproducible" \
        --define "use_source_date_epoch_as_buildtime 1" \
        --define "clamp_mtime_to_source_date_epoch 1" "$root/packaging/backplane.spec"
    find "$work/rpm/RPMS" "$work/rpm/SRPMS" -type f -exec mv --target-directory="$output" {} +
}

make_zip() (
    local build=$root/build-windows tree=$name-windows-x86_64
    cd "$work"
    cmake --install "$build" --prefix "$work/$tree" --strip >/dev/null
    cp -r "$build/libraries/licences" "$tree/share/doc/backplane/"
    find "$tree" -exec touch --date="@$SOURCE_DATE_EPOCH" {} +
    rm -f "$output/$tree.zip"
    find "$tree" -type f | LC_ALL=C sort | TZ=UTC zip --quiet -9 -X -@ "$output/$tree.zip"
)

for kind in "${kinds[@]}"; do
    if [[ ! $kind =~ ^(source|deb|tarball|rpm|zip)$ ]]; then
        echo "there is no package '$kind'; name source, deb, tarball, rpm or zip" >&2
        exit 2
    fi
done
rm -rf "$work"
mkdir -p "$work"
make_source
if wants deb || wants tarball; then make_deb; fi
if wants tarball; then make_tarball; fi
if wants rpm; then make_rpm; fi
if wants zip; then make_zip; fi
rm -rf "$work"
ls -l "$output"
