#!/bin/bash
# record.sh RELEASED-CHECKOUT PYTHON: write the recordings of release 0.2.0. See ../../README.md.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
if (($$ != 1)); then
	# In namespaces of its own, the recordings get no name, path or pid of the machine.
	exec unshare --mount --uts --cgroup --pid --fork --mount-proc "$here/record.sh" "$@"
fi
export PYTHONPATH=$1
hostname example
mount -t tmpfs none /mnt
mount -t tmpfs none /sys/fs/cgroup
cd /mnt

cp "$here/orders.c" .
gcc -O2 -g -Wall -static -nostdlib -no-pie -fno-pie -fno-stack-protector -Wl,--build-id \
	orders.c -o orders

python=$2
record() { "$python" -m memtrace record -N --phys-data --data-page-size -g "$@" -- /mnt/orders; }
record -e timer -o probes.data
record -e faults --all-user --allocations --count 64 -o allocations.data

install -D -m 644 -t "$here/../../recordings/0.2.0" ./*.data
install -D -t "$here/../../symfs/mnt" orders
