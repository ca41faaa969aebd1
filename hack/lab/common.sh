# Sourced by the labs. Downloads and builds are kept in $LAB.
set -euo pipefail
REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export REPO LAB=${LAB:-${XDG_CACHE_HOME:-$HOME/.cache}/kubevirt-gpu-plugin-lab}

# Only for what the machine cannot do. A lab that starts and then fails must fail.
skip() {
    echo "SKIPPED: $*"
    exit 0
}

need_debian() {
    [ "$(uname -sm)" = "Linux x86_64" ] || skip "this needs Linux on x86_64"
    command -v apt-get >/dev/null || skip "this needs Debian's packages"
    [ "$(id -u)" = 0 ] || skip "this needs root"
    mkdir -p "$LAB"
}

apt_lists() {
    [ -n "${APT_UPDATED:-}" ] || apt-get update -qq || echo "some package lists could not be fetched" >&2
    APT_UPDATED=1
}

# apt_install PACKAGE...: for programs that cannot run from an unpacked copy.
apt_install() {
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" != installed ] || continue
        apt_lists
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >/dev/null
        return
    done
}

# apt_unpack DIR PACKAGE...: installs nothing, and so starts no service.
apt_unpack() {
    local directory=$1
    shift
    [ "$(cat "$directory/.packages" 2>/dev/null)" != "$*" ] || return 0
    apt_lists
    rm -rf "$directory" && mkdir -p "$directory/debs"
    (cd "$directory/debs" && apt-get -qq -o APT::Sandbox::User=root download "$@")
    for deb in "$directory"/debs/*.deb; do dpkg -x "$deb" "$directory"; done
    rm -r "$directory/debs"
    echo "$*" >"$directory/.packages"
}

# conda_unpack DIR PACKAGE...
conda_unpack() {
    local directory=$1
    shift
    [ "$(cat "$directory/.packages" 2>/dev/null)" != "$*" ] || return 0
    command -v micromamba >/dev/null || skip "this needs micromamba, to fetch $*"
    rm -rf "$directory"
    micromamba create -q -y -p "$directory" --override-channels -c conda-forge "$@" >/dev/null
    echo "$*" >"$directory/.packages"
}

need_manifest_tools() {
    conda_unpack "$LAB/clients" kubernetes-client=1.34.3 kubernetes-helm=4.2.0
    apt_unpack "$LAB/prometheus" prometheus
    PATH=$LAB/clients/bin:$LAB/prometheus/usr/bin:$PATH
}
