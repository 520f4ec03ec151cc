#!/usr/bin/env bash
# Builds fuzz.cpp with the kernels and runs it: fuzz.sh address|thread|arm [MODELS]
set -euo pipefail
cd "$(dirname "$0")/../../.."

compiler=${CXX:-g++}
emulator=()
case ${1:-} in
  address) flags=(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS) ;;
  thread) flags=(-O1 -fsanitize=thread) ;;
  arm) flags=(-O2 -static) compiler=aarch64-linux-gnu-g++ emulator=(qemu-aarch64) ;;
  *) echo "usage: $0 address|thread|arm [MODELS]" >&2 && exit 2 ;;
esac

native=asyncspec/runners/cpu/native
mapfile -t sources < <(find $native -name '*.cpp' ! -path '*/python/*')
mkdir -p build
"$compiler" -std=c++20 -g1 -pthread -ffp-contract=off "${flags[@]}" -I$native \
  "${sources[@]}" tests/runners/cpu/fuzz.cpp -o "build/fuzz-$1"
"${emulator[@]}" "build/fuzz-$1" "${@:2}"
