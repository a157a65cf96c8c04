#!/bin/bash
# make.sh SOAK FOLDER saves the checkpoints of a new format with the program SOAK, as in
#
#   tests/checkpoints/make.sh build/tests/soak tests/checkpoints/v2
#
# and prints the sums that test_resume.py expects. The folder of a released format is never made again.
set -euo pipefail
soak=$1 folder=$2
mkdir "$folder"
unbroken=$(mktemp -d)
trap 'rm -r "$unbroken"' EXIT

while read -r name ranks policy mode; do
  export LOCKSTEP_RANKS=$ranks
  "$soak" "$policy" "$folder/$name" 12 "$mode" </dev/null >/dev/null
  echo "$name: $("$soak" "$policy" "$unbroken/$name" 16 "$mode" </dev/null | grep ^portable)"
done <<END
sharded 2 sharded joined
each 2 each blocking
post-local 2 post-local blocking
diloco 2 diloco background
power 2 power blocking
hybrid 4 hybrid blocking
END
