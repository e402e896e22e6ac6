#!/bin/sh
# A RUSTC_WORKSPACE_WRAPPER. It gives the crates with parsers libFuzzer's counters and checked arithmetic, on
# stable Rust. Cargo wraps only the workspace's own crates, so burn and the rest are not built again.
case "${CARGO_CRATE_NAME-}" in
chat_data | fuzz | models | nf4_quant | tensor_file | trainer)
    exec "$@" -C opt-level=1 -C debug-assertions -C overflow-checks -C passes=sancov-module \
        -C llvm-args=-sanitizer-coverage-level=4 \
        -C llvm-args=-sanitizer-coverage-inline-8bit-counters \
        -C llvm-args=-sanitizer-coverage-pc-table \
        -C llvm-args=-sanitizer-coverage-trace-compares
    ;;
# The targets hardly run the others, so they are built as quickly as can be.
*) exec "$@" -C opt-level=0 ;;
esac
