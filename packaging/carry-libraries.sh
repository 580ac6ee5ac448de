#!/usr/bin/env bash
# carry-libraries.sh PREFIX
#
# Makes an installed tree independent of its distribution: copies in every library that it needs,
# with its licence, but the C and C++ runtimes. GPU drivers are opened at run time, and stay out.
set -euo pipefail

prefix=$(realpath "$1")
carried=$(find "$prefix" -type d -path '*/backplane/plugins' -printf '%h/libraries')
licences=$prefix/share/doc/backplane/licences
runtimes='^(libc|libm|libmvec|libdl|libpthread|libresolv|librt|libstdc\+\+|libgcc_s)\.so'

binaries=()
while IFS= read -r -d '' file; do
    if cmp --silent --bytes=4 "$file" <(printf '\177ELF'); then
        binaries+=("$file")
    fi
done < <(find "$prefix" -type f -print0)

needed=$(ldd "${binaries[@]}" | awk '$2 == "=>" { print $1, $3 }' | grep -Ev "$runtimes" | sort -u)
mkdir -p "$carried" "$licences"
while read -r soname path; do
    if [[ ! -f $path ]]; then
        echo "cannot find $soname, which $prefix needs" >&2
        exit 1
    fi
    install -m 644 "$path" "$carried/$soname"
    binaries+=("$carried/$soname")

    # dpkg may know the file under /lib or under /usr/lib.
    file=$(realpath "$path")
    package=$(dpkg-query --search "*${file#/usr}" | sed -n '1s/:.*//p')
    cp "/usr/share/doc/$package/copyright" "$licences/$package"
    dpkg-query --show --showformat="$soname: \${source:Package} \${source:Version}\n" \
        "$package:$(dpkg --print-architecture)" >>"$licences/SOURCES"
done <<<"$needed"

# The page's libraries, which Debian's package only links to.
while read -r source name; do
    if [[ -f /$source && -d $prefix/share/backplane/page ]]; then
        cp --remove-destination "/$source" "$prefix/${name#usr/}"
        package=$(dpkg-query --search "$(realpath "/$source")" | sed -n '1s/:.*//p')
        cp "/usr/share/doc/$package/copyright" "$licences/$package"
    fi
done <"$(dirname "${BASH_SOURCE[0]}")/debian/backplane.links"
cp -RL /usr/share/common-licenses "$licences/"

for file in "${binaries[@]}"; do
    patchelf --set-rpath "\$ORIGIN/$(realpath --relative-to="${file%/*}" "$carried")" "$file"
done
