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

# Each search reads dpkg's whole database, so one serves for all. dpkg may know a file under /lib or
# under /usr/lib, and fails for the other.
links=$(dirname "${BASH_SOURCE[0]}")/debian/backplane.links
owners=$({ cut -d ' ' -f 2 <<<"$needed" && sed 's, .*,,; s,^,/,' "$links"; } |
    xargs realpath --canonicalize-missing | sed 'p; s,^/usr,,' | xargs dpkg-query --search 2>/dev/null || true)
owner_of() {
    local real
    real=$(realpath "$1")
    awk -v file="${real#/usr}" '$NF == file || $NF == "/usr" file { sub(/:.*/, ""); print; exit }' <<<"$owners"
}

while read -r soname path; do
    if [[ ! -f $path ]]; then
        echo "cannot find $soname, which $prefix needs" >&2
        exit 1
    fi
    install -m 644 "$path" "$carried/$soname"
    binaries+=("$carried/$soname")

    package=$(owner_of "$path")
    cp "/usr/share/doc/$package/copyright" "$licences/$package"
    dpkg-query --show --showformat="$soname: \${source:Package} \${source:Version}\n" \
        "$package:$(dpkg --print-architecture)" >>"$licences/SOURCES"
done <<<"$needed"

# The page's libraries, which Debian's package only links to.
while read -r source name; do
    if [[ -f /$source && -d $prefix/share/backplane/page ]]; then
        cp --remove-destination "/$source" "$prefix/${name#usr/}"
        package=$(owner_of "/$source")
        cp "/usr/share/doc/$package/copyright" "$licences/$package"
    fi
done <"$links"
cp -RL /usr/share/common-licenses "$licences/"

for file in "${binaries[@]}"; do
    patchelf --set-rpath "\$ORIGIN/$(realpath --relative-to="${file%/*}" "$carried")" "$file"
done
