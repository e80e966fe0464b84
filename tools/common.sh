# What the scripts in this folder share. They source it.
# shellcheck shell=bash

set -euo pipefail

checkout=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
prefix=$(realpath -m "${MEMTRACE_PREFIX:-/opt/memtrace}")
python=$prefix/bin/python

fail() {
	echo "tools/${0##*/}: error: $*" >&2
	exit 1
}

need_root() {
	((EUID == 0)) || fail "$1 needs root; run: sudo $0"
}

# Start from bytecode, as an installed copy does, but leave no file of root's in the checkout.
compile_checkout() {
	local as_owner=()
	if ((EUID == 0)); then
		read -ra as_owner <<<"$(stat -c 'setpriv --reuid %u --regid %g --clear-groups' "$checkout")"
	fi
	"${as_owner[@]}" "$python" -Im compileall -qq "$checkout/memtrace" || true
	export PYTHONDONTWRITEBYTECODE=1
}
