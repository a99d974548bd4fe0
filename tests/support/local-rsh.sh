#!/bin/sh
# Stands in for ssh, so that Open MPI starts each host's daemon on this machine. Open MPI takes daemons
# with one host name for one node, so each gets a name of its own, in a private namespace.
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare ${as_root:+"$as_root"} --uts sh -c "hostname $host && $*"
