#!/bin/sh
# Runs a command with Go set up to build for the GPU, against CUDA 12 or 13:
#
#     sh device/cuda/env.sh go run ./examples/generate
#
# The toolkit is the one in $CUDA_HOME, or else in /usr/local/cuda.
set -eu

if [ $# -eq 0 ]; then
	echo "usage: sh $0 COMMAND..., for example: sh $0 go build ./..." >&2
	exit 2
fi

home=${CUDA_HOME:-/usr/local/cuda}
for toolkit in "$home" "$home"/targets/* ""; do
	[ -f "$toolkit/include/cuda.h" ] && break
done
if [ -z "$toolkit" ]; then
	echo "no cuda.h under $home: set CUDA_HOME to a CUDA 12 or 13 toolkit" >&2
	exit 1
fi
toolkit=$(CDPATH='' cd -- "$toolkit" && pwd)
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

# The stubs let a machine with no driver link. The binary loads the real library when it starts.
export CGO_ENABLED=1
export CGO_CFLAGS="\"-I$here/compat\" \"-I$toolkit/include\" $(go env CGO_CFLAGS)"
export CGO_LDFLAGS="\"-L$toolkit/lib64/stubs\" \"-L$toolkit/lib/stubs\" $(go env CGO_LDFLAGS)"
export GOFLAGS="$(go env GOFLAGS) -tags=gpu"
exec "$@"
