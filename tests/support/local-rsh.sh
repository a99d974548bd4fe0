#!/bin/sh
# Stands in for ssh, so that Open MPI starts each "host's" daemon on this machine.
while [ "${1#-}" != "$1" ]; do shift; done
shift
TMPDIR=$(mktemp -d) || exit 1 # daemons on one machine would share a session directory
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
trap exit HUP INT TERM
sh -c "$*"
