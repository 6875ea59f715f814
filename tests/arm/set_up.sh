#!/bin/sh
# usage: set_up.sh FOLDER PIP
# Unpacks QEMU, and Python and ONNX Runtime for 64-bit ARM, into FOLDER. It needs Debian's apt and no root.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd) pip=$2
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial" "$folder/root/proc"
: > "$folder/apt/status"

# With lists of its own and nothing installed, apt fetches every dependency and leaves the system alone.
apt_for() {
    architecture=$1
    shift
    apt-get -qq -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" \
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o APT::Get::List-Cleanup=false \
        -o Debug::NoLocking=true "$@"
}

host=$(dpkg --print-architecture)
apt_for "$host" update
(cd "$folder/apt" && apt_for "$host" download qemu-user-static)
dpkg-deb --fsys-tarfile "$folder"/apt/qemu-user-static_*.deb | tar -xO ./usr/bin/qemu-aarch64-static > "$folder/qemu"
chmod +x "$folder/qemu"

apt_for arm64 update
apt_for arm64 install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$folder/root"
done

version=$(readlink "$folder/root/usr/bin/python3")
"$pip" install --quiet --upgrade --target "$folder/packages" --python-version "${version#python}" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-compile \
    "$("$pip" freeze | grep '^onnxruntime==')"
