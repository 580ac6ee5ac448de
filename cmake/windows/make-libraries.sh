#!/usr/bin/env bash
# make-libraries.sh FOLDER
#
# Fills FOLDER with the libraries that a cross build for Windows needs, and their licences. Debian
# has few for MinGW, so the others are built from its source packages, or are links to installed
# headers. A library that is there already is not built again.
set -euo pipefail

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
folder=$(realpath -m "$1")
work=$folder.partial
rm -rf "$work"
mkdir -p "$work/lists/partial" "$folder"/{include,lib/cmake,licences}
cd "$work"

# With lists of its own, so that the system's configuration needs no deb-src line.
fetch_source() {
    local version options=(
        -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)"
    )
    if [[ ! -e sources.list ]]; then
        apt-cache madison libpcre2-dev | sed -n 's/.*| \([^ ]* [^ ]*\)\/main .*/deb-src \1 main/p' |
            sort -u >sources.list
        if [[ ! -s sources.list ]]; then
            echo "apt does not know where libpcre2-dev comes from; run apt-get update" >&2
            exit 1
        fi
        apt-get "${options[@]}" update
    fi
    for version in $(apt-cache "${options[@]}" showsrc "$1" | sed -n 's/^Version: //p' | sort -ruV); do
        apt-get "${options[@]}" source "$1=$version" && return
        echo "the mirror lacks the source of $1 $version; trying an older one" >&2
    done
    echo "cannot fetch the source of $1" >&2
    exit 1
}

# build_library SOURCE_PACKAGE [CMAKE_ARGUMENT...]
# The licence is written last, so it marks a library that is complete.
build_library() {
    [[ ! -e $folder/licences/$1.txt ]] || return 0
    fetch_source "$1"
    local source=("$1"-*/)
    cmake -S "${source[0]}" -B "build-$1" -G Ninja --toolchain "$here/toolchain.cmake" \
        --log-level=WARNING -Wno-dev -DCMAKE_BUILD_TYPE=Release -DCMAKE_INSTALL_PREFIX="$folder" \
        -DCMAKE_FIND_ROOT_PATH="$folder" -DCMAKE_C_FLAGS="-ffile-prefix-map=$work=." \
        -DBUILD_SHARED_LIBS=OFF "${@:2}"
    cmake --build "build-$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
    cmake --install "build-$1" >/dev/null
    head -n 1 "${source[0]}/debian/changelog" | cat - "${source[0]}/debian/copyright" \
        >"$folder/licences/$1.txt"
}

# /usr/include itself would bring glibc's headers with it.
ln -sft "$folder/include" /usr/include/{boost,catch2,fmt,nlohmann,protozero,toml++,vk_video,volk.c,volk.h,vulkan}
ln -sft "$folder/include" /usr/x86_64-w64-mingw32/include/{zconf,zlib}.h
ln -sft "$folder/lib" /usr/x86_64-w64-mingw32/lib/libz.a
ln -sft "$folder/lib/cmake" /usr/lib/cmake/Catch2
for package in libboost-dev libfmt-dev libtomlplusplus-dev libvulkan-volk-dev libz-mingw-w64-dev \
    libprotozero-dev nlohmann-json3-dev gcc-mingw-w64-base mingw-w64-common \
    libjs-highlight.js libjs-marked node-dompurify; do
    cp "/usr/share/doc/$package/copyright" "$folder/licences/$package.txt"
done

build_library pcre2 -DPCRE2_SUPPORT_JIT=ON -DPCRE2_BUILD_PCRE2GREP=OFF -DPCRE2_BUILD_TESTS=OFF \
    -DPCRE2_SHOW_REPORT=OFF
build_library utf8proc

# TLS and the trusted certificates are Windows' own. The manual would take Perl and a long time.
build_library curl -DHTTP_ONLY=ON -DCURL_USE_SCHANNEL=ON -DCURL_ZLIB=OFF -DCURL_USE_LIBPSL=OFF \
    -DCURL_USE_LIBSSH2=OFF -DUSE_LIBIDN2=OFF -DBUILD_CURL_EXE=OFF -DBUILD_TESTING=OFF \
    -DBUILD_LIBCURL_DOCS=OFF -DENABLE_MANUAL=OFF

# The decoders of images. libjpeg-turbo's vector code would need NASM.
build_library libjpeg-turbo -DENABLE_SHARED=OFF -DWITH_SIMD=OFF -DWITH_TURBOJPEG=OFF
build_library libpng1.6 -DPNG_SHARED=OFF -DPNG_EXECUTABLES=OFF -DPNG_TESTS=OFF
build_library libwebp -DWEBP_BUILD_{ANIM_UTILS,CWEBP,DWEBP,EXTRAS,GIF2WEBP,IMG2WEBP}=OFF \
    -DWEBP_BUILD_{LIBWEBPMUX,VWEBP,WEBPINFO,WEBPMUX}=OFF

rm -rf "$work"
