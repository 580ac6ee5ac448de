#!/usr/bin/env bash
# make-libraries.sh FOLDER
#
# Fills FOLDER with the libraries that a cross build for Windows needs, and their licences. Debian
# has none for MinGW, so PCRE2 and utf8proc are built from its source packages, and the rest are
# links to installed headers. Does nothing if FOLDER is there.
set -euo pipefail

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
folder=$(realpath -m "$1")
[[ ! -d $folder ]] || exit 0

work=$folder.partial
stage=$work/stage$folder
rm -rf "$work"
mkdir -p "$work/lists/partial" "$stage"/{include,lib/cmake,licences}
cd "$work"

# With lists of its own, so that the system's configuration needs no deb-src line.
fetch_sources() {
    local options=(
        -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)"
    )
    local name version
    apt-cache madison libpcre2-dev | sed -n 's/.*| \([^ ]* [^ ]*\)\/main .*/deb-src \1 main/p' |
        sort -u >sources.list
    if [[ ! -s sources.list ]]; then
        echo "apt does not know where libpcre2-dev comes from; run apt-get update" >&2
        exit 1
    fi
    apt-get "${options[@]}" update
    for name in "$@"; do
        for version in $(apt-cache "${options[@]}" showsrc "$name" | sed -n 's/^Version: //p' | sort -ruV); do
            apt-get "${options[@]}" source "$name=$version" && continue 2
            echo "the mirror lacks the source of $name $version; trying an older one" >&2
        done
        echo "cannot fetch the source of $name" >&2
        exit 1
    done
}

# build_library NAME [CMAKE_ARGUMENT...]
build_library() {
    local source=("$1"-*/)
    cmake -S "${source[0]}" -B "build-$1" -G Ninja --toolchain "$here/toolchain.cmake" \
        --log-level=WARNING -Wno-dev -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$folder" \
        -DCMAKE_C_FLAGS="-ffile-prefix-map=$work=." -DBUILD_SHARED_LIBS=OFF "${@:2}"
    cmake --build "build-$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
    DESTDIR=$work/stage cmake --install "build-$1" >/dev/null
    head -n 1 "${source[0]}/debian/changelog" | cat - "${source[0]}/debian/copyright" \
        >"$stage/licences/$1.txt"
}

fetch_sources pcre2 utf8proc
build_library pcre2 -DPCRE2_SUPPORT_JIT=ON -DPCRE2_BUILD_PCRE2GREP=OFF -DPCRE2_BUILD_TESTS=OFF \
    -DPCRE2_SHOW_REPORT=OFF
build_library utf8proc

# /usr/include itself would bring glibc's headers with it.
for name in catch2 fmt nlohmann toml++ vk_video volk.c volk.h vulkan; do
    ln -s "/usr/include/$name" "$stage/include/"
done
ln -s /usr/lib/cmake/Catch2 "$stage/lib/cmake/"

for package in libfmt-dev libtomlplusplus-dev libvulkan-volk-dev nlohmann-json3-dev \
    gcc-mingw-w64-base mingw-w64-common; do
    cp "/usr/share/doc/$package/copyright" "$stage/licences/$package.txt"
done

mv "$stage" "$folder"
rm -rf "$work"
