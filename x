#!/usr/bin/env bash
# The project's tasks. Each sets up what it needs, given Rust and Python 3.11 or later.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

readonly venv=$PWD/target/tools/python
readonly trainer=${CARGO_TARGET_DIR:-target}/release/trainer
readonly example_plugins=target/example-plugins
readonly cargo_fuzz_version=0.13.2
# Every task builds with the same flags, so that they share one build of wasmtime.
readonly shared=(--release --locked --workspace)
readonly published=(--package trainer-core --package trainer-sdk)
# With huge pages for its allocator, rustc is a tenth faster.
export MALLOC_CONF=${MALLOC_CONF:-thp:always}

usage() {
    cat <<'TEXT'
Usage: ./x TASK [ARGS]

  build                      Build target/release/trainer
  run [ARGS]                 Train examples/digits.toml on two ranks; ARGS go to trainer
  faults                     Watch a plugin hang and a rank die, and the weights come out the same
  data NAME [ARGS]           Make the data of an example: topics, chat, tables, finetune, gpt, detect, ocr,
                             faster-rcnn, video-actions, byol-segformer or speech-commands
  lint                       Run rustfmt, clippy, ruff and mypy, and check the crates' layout
  test                       The quick tier: lint, and the tests that need no root or model download
  test --full                That, and then the slow tier, which is `test --slow`
  test ARGS                  Run cargo test ARGS
  test --python NAME...      Run modules of tests/package, such as test_fit
  fuzz [TARGET...]           Fuzz the host's parsers: graph, pickle, safetensors, checkpoint, reports, messages
       [--seconds N]           How long each runs; by default all do, for 600
  bench [PART...]            Measure these parts; with none, all of them and the all-reduce. See --help
        mlp cnn resnet18 gpt   Speed, memory and GFLOP/s beside PyTorch
        loading launch         Loading beside a DataLoader; the time to a first step beside torchrun
        faster-rcnn            Faster R-CNN beside torchvision's
        loading-recipe         Loading with RandAugment, erasing and mixup
        costs                  What exact mode, the sandbox and supervision cost
        ranks scale            Two ranks against one; ten times the data, and the parameters
        large                  Memory and recovery at 100 million and a billion parameters
        7b                     What the planner makes of a 7-billion-parameter Llama, on 1 to 512 GPUs
        identity               What digesting the data costs, at 100,000 images and on a 5 GB array
        fit fit-loading        trainer.fit beside the ONNX route; its workers beside a DataLoader
        fit-start              From the call of fit to the first step, beside torch.compile
  bench families [NAME...]   Capture and check a model of each family of timm, torchvision and transformers
  bench guides [NAME...]     The results of guides, beside the usual Python tools or a baseline
  bench gpu-plan [--json]    Count the launches, bytes and memory of two large steps on a GPU, without one
  bench faults [SECTION...]  Measure recovery: latency, kills, chaos, quiet, memory; see --help
  bench reduce [--ranks N]   Compare the all-reduce with Gloo's, on one machine and over TCP
  bench guests               Compare what a plugin costs in Rust, C and Python
  gpu-kit                    Leave .gpu/, which checks and times a GPU wherever it is copied to
  docs                       Write the manual's tables of keys from the code
  dist                       Pack a release under target/dist: an archive, and a wheel
TEXT
}

# Makes a virtual environment from files of requirements. It keeps a copy of them, written only once
# pip has succeeded.
need_venv() {
    cmp -s <(cat "${@:2}") "$1/installed.txt" && return
    echo "Installing Python packages in $1" >&2
    python3 -m venv --clear "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -r <(cat "${@:2}")
    cat "${@:2}" >"$1/installed.txt"
}

need_python() {
    # PyTorch takes many seconds to import without its bytecode, which is made on first use.
    unset PYTHONDONTWRITEBYTECODE
    export PYTHONPYCACHEPREFIX=$PWD/target/tools/bytecode
    need_venv "$venv" requirements/*.txt
}

need_debian() {
    dpkg --status "$@" &>/dev/null && return
    echo "Installing Debian's $*" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" >/dev/null
}

need_rust_linters() {
    cargo fmt --version &>/dev/null || rustup component add rustfmt
    cargo clippy --version &>/dev/null || rustup component add clippy
}

need_hiccup() {
    scripts/wasm-cargo build --locked --profile=plugin --target=wasm32-unknown-unknown \
        --target-dir target/wasm --package=example-hiccup
    mkdir -p "$example_plugins"
    cp target/wasm/wasm32-unknown-unknown/plugin/example_hiccup.wasm "$example_plugins/hiccup.wasm"
}

# Runs a module of bench/faults. Only chaos on Python workers needs more than the standard library.
inject_faults() {
    task_build
    need_hiccup
    PYTHONPATH=$PWD/bench:$PWD/python python3 -m "$1" --trainer "$trainer" --plugins "$example_plugins" "${@:2}"
}

task_build() {
    cargo build "${shared[@]}" --bin trainer
}

task_run() {
    task_build
    # trainer refuses a flag that comes twice, and only the example's own folder is ours to overwrite.
    local defaults=()
    [[ " $*" == *" --ranks"* ]] || defaults+=(--ranks 2)
    [[ " $*" =~ \ --(out|overwrite) ]] || defaults+=(--out runs/digits --overwrite)
    "$trainer" --config examples/digits.toml "${defaults[@]}" "$@"
}

task_faults() {
    inject_faults faults.demo "$@"
}

task_data() {
    need_venv target/tools/drawing requirements/examples.txt
    PYTHONPATH=examples target/tools/drawing/bin/python -m make_data "$@"
}

lint_python() {
    need_python
    "$venv/bin/ruff" check
    "$venv/bin/ruff" format --check
    "$venv/bin/mypy"
    "$venv/bin/python" scripts/check_layout.py
    for scaffold in plugin-sdk/templates/python/*/plugin.py; do
        "$venv/bin/mypy" --no-error-summary "$scaffold"
    done
}

lint_rust() {
    need_rust_linters
    cargo fmt --all --check
    cargo fmt --manifest-path fuzz/Cargo.toml --check
    rustfmt --check --edition 2024 examples/speech-commands/src/lib.rs tests/guests/*.rs
    cargo clippy "${shared[@]}" --all-targets -- -D warnings
    RUSTDOCFLAGS="-D warnings" cargo doc --release --locked --no-deps "${published[@]}"
}

# For two jobs of which one leaves a core idle.
side_by_side() {
    "$1" &
    local first=$! status=0
    "$2" &
    wait $! || status=$?
    wait "$first" || status=$?
    return "$status"
}

task_lint() {
    side_by_side lint_python lint_rust
}

task_test() {
    case ${1:-} in
        '') test_quick ;;
        --slow) test_slow ;;
        --python)
            task_build
            need_python
            test_package "${@:2}"
            ;;
        --full)
            test_quick
            test_slow
            ;;
        *) cargo_test "$@" ;;
    esac
}

cargo_test() {
    need_python
    # A plugin is built natively only for its unit tests, which run in less time than optimising takes.
    local unoptimised=() plugin
    for plugin in plugins/*/*/; do
        unoptimised+=(--config "profile.release.package.plugin-$(basename "$plugin").opt-level=0")
    done
    TRAINER_TEST_PYTHON=$venv/bin/python cargo test "${shared[@]}" "${unoptimised[@]}" "$@"
}

test_quick() {
    task_lint
    cargo_test
    test_package test_operations
    (($(stat --format=%s "$trainer") < 70000000)) || { echo "$trainer is over 70 MB" >&2 && return 1; }
}

test_slow() {
    # Many of these wait for a deadline, so one more runs than two cores can serve.
    cargo_test --test suite --test operations -- --ignored --skip real_gpu --skip namespaces:: --test-threads 3
    inject_faults faults chaos --job plain --job machines --faults 24 --config tests/configs/chaos.toml
    task_run --ranks 3 --out target/tmp/digits --overwrite
    side_by_side test_with_system_packages test_with_python_alone
}

# Only one side may call apt. The guides need the Fashion-MNIST that the kit installs.
test_with_system_packages() {
    test_clusters
    test_gpu_kit
    test_package test_capture test_losses test_libraries
    test_package test_tables test_experiments test_augmentation test_guides test_video
    test_neon
}

test_with_python_alone() {
    test_sdks
    test_package test_fit test_inputs test_workers test_cuda test_moving_averages test_copies
    test_package test_text test_detection
    tests/newcomer "$(task_dist)"
    python3 -m unittest discover -s tests/wheel -v
}

test_package() {
    TRAINER=$(realpath "$trainer") PYTHONPATH=$PWD/python:$PWD/tests/package OMP_NUM_THREADS=1 \
        "$venv/bin/python" -m unittest -v "$@"
}

test_neon() {
    if ((EUID == 0)); then
        need_debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    elif ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
        echo "SKIPPED, for lack of qemu-user and gcc-aarch64-linux-gnu: the tests of NEON" >&2
        return
    fi
    tests/neon
}

# Network namespaces and Slurm need root, which may also install them.
test_clusters() {
    if ((EUID != 0)); then
        echo "SKIPPED, for lack of root: the tests on network namespaces, and under Slurm" >&2
    else
        need_debian iproute2 nftables openmpi-bin slurm-client slurmctld slurmd
        export TRAINER_TEST_REQUIRE_LAUNCHERS=1
        cargo_test --test suite -- --ignored namespaces::
    fi
    TRAINER=$(realpath "$trainer") "$venv/bin/python" -m unittest discover -s tests/launchers -v
}

# It carries some of Fashion-MNIST, which only root may install.
test_gpu_kit() {
    if ((EUID != 0)) && [[ ! -d ${FASHION_MNIST_DIR:-/usr/share/datasets/fashion-mnist} ]]; then
        echo "SKIPPED, for lack of Fashion-MNIST: the tests of the GPU kit" >&2
        return
    fi
    task_gpu-kit
    PATH=$venv/bin:$PATH python -m unittest discover -s tests/gpu_kit -v
}

test_sdks() {
    PATH=$venv/bin:$PATH python -m unittest discover -s plugin-sdk/python/tests -t plugin-sdk/python
    make -C plugin-sdk/c/tests
    # At a path that was used before, cargo would verify the SDK against an old trainer-core.
    local folder
    rm -rf target/packaging*
    folder=$(mktemp -d target/packaging.XXXXXX)
    cargo package --locked --allow-dirty --target-dir "$folder" "${published[@]}"
    tar -tf "$folder"/package/trainer-sdk-*.crate --wildcards '*/wit/worlds.wit'
}

task_fuzz() {
    local seconds=600 targets=() target tool=target/tools/cargo-fuzz-$cargo_fuzz_version
    while (($# > 0)); do
        if [[ $1 == --seconds ]]; then seconds=${2:?a number must follow --seconds} && shift; else targets+=("$1"); fi
        shift
    done
    ((${#targets[@]} > 0)) || targets=(graph pickle safetensors checkpoint reports messages)
    [[ -x $tool/bin/cargo-fuzz ]] || cargo install --locked --debug --root "$tool" "cargo-fuzz@$cargo_fuzz_version"
    for target in "${targets[@]}"; do
        fuzz_one "$tool/bin/cargo-fuzz" "$target" "$seconds"
    done
}

fuzz_one() (
    local folder=$PWD/target/fuzz/$2 build=(--fuzz-dir fuzz --dev --sanitizer none --target-dir target/fuzz/build)
    if [[ $2 == messages ]]; then
        build+=(--features messages)
        export CARGO_PROFILE_DEV_OPT_LEVEL=0
    fi
    "$1" build "${build[@]}" "$2"
    rm -rf "$folder/scratch"
    mkdir -p "$folder"/{corpus,findings,scratch}
    TMPDIR=$folder/scratch TRAINER_FUZZ_SEEDS=$folder/corpus "target/fuzz/build/$(rustc --print host-tuple)/debug/$2" \
        "$folder/corpus" -artifact_prefix="$folder/findings/" -max_total_time="$3" -max_len=8192 -timeout=30 \
        -rss_limit_mb=2048 -malloc_limit_mb=256 -entropic_scale_per_exec_time=1 -print_funcs=0 -print_final_stats=1
)

task_docs() {
    TRAINER_WRITE_DOCS=1 cargo test "${shared[@]}" --test suite the_manual_has_every_key
}

task_bench() {
    if [[ ${1:-} == faults ]]; then
        need_python
        PATH=$venv/bin:$PATH inject_faults faults "${@:2}"
        return
    fi
    task_build
    if [[ ${1:-} == gpu-plan ]]; then
        python3 bench/gpu_plan.py --trainer "$trainer" "${@:2}"
        return
    fi
    need_python
    export PYTHONPATH=$PWD/python
    if [[ ${1:-} == families ]]; then
        TRAINER=$(realpath "$trainer") "$venv/bin/python" bench/families.py "${@:2}"
    elif [[ ${1:-} == guides ]]; then
        need_venv target/tools/scikit-learn bench/guides/requirements.txt
        PYTHONPATH=bench:examples "$venv/bin/python" -m guides --trainer "$trainer" \
            --scikit-learn target/tools/scikit-learn/bin/python "${@:2}"
    elif [[ ${1:-} == guests ]]; then
        PATH=$venv/bin:$(scripts/wasm-cargo --print-path) python bench/guests.py --trainer "$trainer"
    elif [[ ${1:-} == reduce ]]; then
        bench_reduce "${@:2}"
    else
        cargo build "${shared[@]}" --bin bench-native
        "$venv/bin/python" bench/run.py --trainer "$trainer" \
            --native "$(dirname "$trainer")/bench-native" "$@"
        (($# > 0)) || bench_reduce
    fi
}

bench_reduce() {
    cargo build "${shared[@]}" --example reduce
    "$venv/bin/python" bench/reduce.py --program "$(dirname "$trainer")/examples/reduce" "$@"
}

task_gpu-kit() {
    if [[ -z ${FASHION_MNIST_DIR:-} ]] && ((EUID == 0)); then
        need_debian dataset-fashion-mnist
    fi
    cargo build "${shared[@]}" --example gpu-kit
    need_hiccup
    need_python
    PYTHONPATH=bench "$venv/bin/python" -m gpu_kit.pack --trainer "$(dirname "$trainer")/examples/gpu-kit" \
        --hiccup "$example_plugins/hiccup.wasm"
}

task_dist() {
    task_build
    local name
    name=$("$trainer" --version | tr ' ' -)-$(rustc --print host-tuple)
    rm -rf "target/dist/$name"
    mkdir -p "target/dist/$name"
    cp -R "$trainer" README.md CHANGELOG.md LICENSE docs examples wit "target/dist/$name"

    mkdir "target/dist/$name/completions"
    for shell in bash fish zsh; do
        "$trainer" completions "$shell" >"target/dist/$name/completions/trainer.$shell"
    done
    rm -rf "target/dist/$name"/examples/{data,speech-commands/{plugins,runs,target,trainer_sdk}}
    tar -C target/dist -czf "target/dist/$name.tar.gz" "$name"
    rm -r "target/dist/$name"
    need_venv target/tools/packaging requirements/package.txt
    rm -f target/dist/*.whl
    TRAINER_WHEEL_BINARY=$trainer target/tools/packaging/bin/hatchling build -t wheel -d target/dist >&2
    echo "target/dist/$name.tar.gz"
}

case ${1:-help} in
    build | run | faults | data | lint | test | fuzz | bench | gpu-kit | docs | dist) "task_$1" "${@:2}" ;;
    help | -h | --help) usage ;;
    *)
        usage >&2
        exit 2
        ;;
esac
