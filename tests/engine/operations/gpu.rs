//! Runs the rest of this program again on the CUDA back end, and checks it against NVIDIA's own
//! compiler, libraries and headers. A process finds its libraries as it starts, so each test starts
//! another.

#[path = "../../standins/support.rs"]
pub mod nvidia;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use trainer_core::Batch;
use trainer_core::graph::CheckedGraph;
use trainer_cuda::api::{cublas, cudnn, driver, nccl, nvrtc};
use trainer_cuda::{LibraryKind, compile_to_cubin, sources_of, static_sources};
use trainer_graph::LossSource;

use crate::randomness::{kinds, two_draws};
use crate::support::{Case, DEVICE_VARIABLE, Harness, Net, read, survey};

fn this_program() -> Command {
    Command::new(env::current_exe().unwrap())
}

#[track_caller]
fn assert_passes(command: &mut Command, fewest_tests: usize) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{stdout}{stderr}");
    let passed = stdout.lines().filter(|line| line.ends_with("... ok")).count();
    assert!(passed >= fewest_tests, "{stdout}");
}

/// All tests with cuDNN, and beside them those that check its replacement against PyTorch.
fn assert_operations_pass(program: impl Fn() -> Command + Sync) {
    let skipped =
        ["gpu::", "first_use::", "onnx::", "fused_batches::"].map(|it| format!("--skip={it}"));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_passes(program().env(DEVICE_VARIABLE, "cuda").args(skipped), 25));
        assert_passes(program().env(DEVICE_VARIABLE, "cuda-without-cudnn").arg("pytorch::"), 3);
    });
}

#[test]
#[ignore = "slow tier"]
fn the_kernels_pass_every_test_under_address_sanitizer() {
    assert_operations_pass(|| {
        let mut program = this_program();
        program.envs(nvidia::standins(true));
        program
    });
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernels_pass_every_test_on_a_real_gpu() {
    assert_operations_pass(|| {
        let mut program = this_program();
        program.env("VIRTUAL_ENV", nvidia::real_environment());
        program
    });
}

#[test]
#[ignore = "slow tier"]
fn the_standins_catch_what_they_claim_to() {
    nvidia::build(false, &["--check"]);
}

/// Runs `body` in the calling test's process, started anew with these variables.
pub fn in_own_process(variables: Vec<(&str, PathBuf)>, body: impl FnOnce()) {
    const MARK: &str = "TRAINER_TEST_IS_CHILD";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let test = std::thread::current().name().unwrap().to_owned();
    assert_passes(
        this_program().envs(variables).env(MARK, "1").args(["--exact", "--include-ignored", &test]),
        1,
    );
}

fn with_real_libraries(body: impl FnOnce()) {
    in_own_process(vec![("VIRTUAL_ENV", nvidia::real_environment())], || {
        survey();
        body();
    });
}

fn generated_sources((model, _): (CheckedGraph, Batch), has_gradient: bool) -> Vec<String> {
    let mut harness = Harness::plain(&model);
    harness.options.channels_last_weights = true;
    let training = has_gradient.then(|| harness.training_plan(&model, &Net::projection(&model)));
    training
        .iter()
        .chain([&harness.plan(&model, LossSource::None)])
        .flat_map(|plan| sources_of(plan).unwrap())
        .collect()
}

#[test]
#[ignore = "slow tier"]
fn nvrtc_compiles_every_kernel_for_ampere_and_hopper() {
    with_real_libraries(|| {
        let cases = Case::all()
            .into_iter()
            .chain(read("patterns"))
            .map(|it| (it.graph.model(), !it.gradients.is_empty()));
        let draws = kinds().map(|kind| ((two_draws(kind), Batch::default()), true));
        let generated: BTreeSet<_> = cases
            .chain(draws)
            .flat_map(|(model, learns)| generated_sources(model, learns))
            .collect();
        assert!(generated.len() > 50, "only {} kernels are generated", generated.len());
        for architecture in [80, 90] {
            for source in static_sources().iter().chain(&generated) {
                let cubin = compile_to_cubin(source, architecture).unwrap();
                // An ELF file for machine 190, which is CUDA's. A stand-in's would be x86's.
                assert!(cubin.starts_with(b"\x7fELF") && cubin[18] == 190, "{source}");
            }
        }
        let error = compile_to_cubin("__global__ void wrong() { absent(); }", 90).unwrap_err();
        assert!(error.message.contains("absent"), "{error}");
    });
}

#[test]
#[ignore = "slow tier"]
fn the_real_libraries_have_every_function_that_is_called() {
    with_real_libraries(|| {
        // A library counts as found only if all the symbols listed for it are.
        for finding in LibraryKind::ALL.map(|kind| survey().finding(kind)) {
            assert!(finding.usable().is_some(), "{finding}");
        }
    });
}

/// Pairs each of the headers' constants with ours.
macro_rules! constants {
    ($($type:ty: $($name:ident)*;)*) => {
        [$($((stringify!($name).to_owned(), <$type>::$name as i64),)*)*]
    };
}

/// Likewise for a struct's size, and the place of each field.
macro_rules! layout {
    ($theirs:ident = $ours:ty: $($their_field:ident = $our_field:ident),*) => {
        [
            (format!("sizeof({})", stringify!($theirs)), size_of::<$ours>() as i64),
            $((
                format!("offsetof({}, {})", stringify!($theirs), stringify!($their_field)),
                offset_of!($ours, $our_field) as i64,
            ),)*
        ]
    };
}

fn claims_on_the_headers() -> Vec<(String, i64)> {
    let mut claims = Vec::from(constants! {
        driver::CUresult: CUDA_SUCCESS CUDA_ERROR_NOT_READY CUDA_ERROR_OUT_OF_MEMORY;
        driver::CUdevice_attribute: CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
        driver::CUstreamCaptureMode: CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        driver::CUstream_flags: CU_STREAM_NON_BLOCKING;
        driver::CUevent_flags: CU_EVENT_DISABLE_TIMING;
        cublas::cublasOperation_t: CUBLAS_OP_N CUBLAS_OP_T;
        cublas::cublasComputeType_t: CUBLAS_COMPUTE_32F CUBLAS_COMPUTE_32F_FAST_TF32;
        cublas::cublasLtEpilogue_t: CUBLASLT_EPILOGUE_DEFAULT CUBLASLT_EPILOGUE_BIAS CUBLASLT_EPILOGUE_RELU
            CUBLASLT_EPILOGUE_RELU_BIAS CUBLASLT_EPILOGUE_GELU CUBLASLT_EPILOGUE_GELU_BIAS
            CUBLASLT_EPILOGUE_GELU_AUX CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
        cublas::cublasLtReductionScheme_t: CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        cublas::cudaDataType: CUDA_R_32F CUDA_R_16BF;
        cublas::libraryPropertyType: MAJOR_VERSION MINOR_VERSION PATCH_LEVEL;
        cudnn::cudnnStatus_t: CUDNN_STATUS_SUCCESS CUDNN_STATUS_NOT_SUPPORTED
            CUDNN_STATUS_NOT_SUPPORTED_SHAPE CUDNN_STATUS_NOT_SUPPORTED_BAD_LAUNCH_PARAM;
        cudnn::cudnnDataType_t: CUDNN_DATA_FLOAT CUDNN_DATA_BFLOAT16;
        cudnn::cudnnBackendNumericalNote_t: CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
            CUDNN_NUMERICAL_NOTE_TENSOR_CORE CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
        cudnn::cudnnConvolutionMode_t: CUDNN_CROSS_CORRELATION;
    });
    claims.extend(layout!(cublasLtMatmulHeuristicResult_t = cublas::cublasLtMatmulHeuristicResult_t: algo = algo));
    claims.extend(layout!(ncclUniqueId = nccl::UniqueId:));
    // Our config is the shorter one of an older release, so its size is left out.
    let [_, fields @ ..] = layout!(ncclConfig_t = nccl::Config:
        size = size, magic = magic, version = version, blocking = blocking,
        cgaClusterSize = cga_cluster_size, minCTAs = min_ctas, maxCTAs = max_ctas,
        netName = net_name, splitShare = split_share);
    claims.extend(fields);
    let config = nccl::Config::non_blocking();
    let numbers = [
        ("ncclSuccess", nccl::SUCCESS.0.into()),
        ("ncclInProgress", nccl::IN_PROGRESS.0.into()),
        ("ncclFloat32", nccl::FLOAT32.into()),
        ("ncclSum", nccl::SUM.into()),
        ("NCCL_CONFIG_UNDEF_INT", config.max_ctas.into()),
        ("ncclConfig_t(NCCL_CONFIG_INITIALIZER).magic", config.magic.into()),
    ];
    claims.extend(numbers.map(|(theirs, ours)| (theirs.to_owned(), ours)));
    claims
}

#[test]
#[ignore = "slow tier"]
fn names_layouts_and_constants_are_those_of_the_headers() {
    let headers =
        ["cstddef", "cuda.h", "nvrtc.h", "cublas_v2.h", "cublasLt.h", "cudnn.h", "nccl.h"];
    let mut source: String = headers.map(|name| format!("#include <{name}>\n")).concat();
    let symbols = [driver::SYMBOLS, nvrtc::SYMBOLS, cublas::SYMBOLS, cudnn::SYMBOLS, nccl::SYMBOLS];
    for symbol in symbols.concat() {
        // A header may turn a name into that of a later version, which is not the one we call.
        _ = writeln!(source, "#ifdef {symbol}\n#error {symbol} is renamed\n#endif");
        _ = writeln!(source, "namespace declared {{ using ::{symbol}; }}");
    }
    for (theirs, ours) in claims_on_the_headers() {
        _ = writeln!(source, "static_assert((long long)({theirs}) == {ours}LL);");
    }

    let folder = tempfile::tempdir().unwrap();
    let compile = |source: &str| {
        let file = folder.path().join("claims.cpp");
        fs::write(&file, source).unwrap();
        let flags = ["-std=c++17", "-fsyntax-only"];
        Command::new("c++").args(flags).args(nvidia::header_flags()).arg(file).output().unwrap()
    };
    let output = compile(&source);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!compile(&source.replace("== 128LL", "== 127LL")).status.success());
}
