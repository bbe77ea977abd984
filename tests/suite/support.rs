//! A user's folder, and `trainer` run in it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Far beyond what anything here takes: reaching it means a hang.
const PATIENCE: Duration = Duration::from_secs(300);

const PLUGINS: [&str; 7] = ["flawed", "forged", "planted", "soften", "spy", "unruly", "workshop"];

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The folder with the tests' own plugins, as core modules straight from `cargo build`.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = repository().join("target/wasm");
    let build = Command::new(repository().join("scripts/wasm-cargo"))
        .args(["build", "--locked", "--profile=plugin", "--target=wasm32-unknown-unknown"])
        .args(PLUGINS.map(|name| format!("--package=test-plugin-{name}")))
        .arg("--target-dir")
        .arg(&target)
        .output()
        .unwrap();
    assert!(build.status.success(), "{}", String::from_utf8_lossy(&build.stderr));
    target.join("wasm32-unknown-unknown/plugin")
});

pub fn test_plugin(name: &str) -> Vec<u8> {
    fs::read(BUILT.join(format!("test_plugin_{name}.wasm"))).unwrap()
}

/// A Python that has PyTorch and the twins.
pub fn pytorch() -> Command {
    let python =
        std::env::var_os("TRAINER_TEST_PYTHON").expect("`./x test` sets up PyTorch for this test");
    let mut command = Command::new(python);
    let folders =
        ["bench", "examples", "python", "tests/reference"].map(|it| repository().join(it));
    command.env("PYTHONPATH", std::env::join_paths(folders).unwrap());
    // Tests run side by side, and OpenMP's threads spin for one another when cores are short.
    command.env("OMP_NUM_THREADS", "1");
    command
}

#[track_caller]
pub fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A folder with `trainer.toml`, `digits/` and `plugins/`. Runs go to its `out/`.
pub struct Project {
    folder: TempDir,
    pub program: PathBuf,
    pub environment: Vec<(&'static str, PathBuf)>,
    /// For runs that name none. It is the CPU, so that a machine's GPU changes no test.
    pub device: &'static str,
}

impl Project {
    pub fn empty() -> Self {
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
        let (folder, program) = (TempDir::new().unwrap(), env!("CARGO_BIN_EXE_trainer").into());
        Self { folder, program, environment: vec![("XDG_CACHE_HOME", cache)], device: "cpu" }
    }

    /// `config` is a path in the repository.
    pub fn new(config: &str) -> Self {
        let project = Self::empty();
        let copy = |from: &str, to| project.write(to, fs::read(repository().join(from)).unwrap());
        copy(config, "trainer.toml");
        copy("examples/digits/train.csv", "digits/train.csv");
        copy("examples/digits/eval.csv", "digits/eval.csv");
        for name in PLUGINS {
            project.write(&format!("plugins/{name}.wasm"), test_plugin(name));
        }
        project
    }

    pub fn digits() -> Self {
        Self::new("examples/digits.toml")
    }

    pub fn unruly() -> Self {
        Self::new("tests/configs/unruly.toml")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn edit(&self, name: &str, from: &str, to: &str) {
        assert!(self.read(name).contains(from), "{name} has no {from:?}");
        self.write(name, self.read(name).replacen(from, to, 1));
    }

    /// Builds `tests/shims/<name>.c`, and has later runs load it.
    pub fn preload(&mut self, name: &str) {
        let (source, library) =
            (repository().join(format!("tests/shims/{name}.c")), self.path("shim.so"));
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"]).arg(&library).arg(source);
        assert!(compiler.status().unwrap().success());
        self.environment.push(("LD_PRELOAD", library));
    }

    /// `words` are as [`arguments`] reads them.
    pub fn start(&self, words: &str) -> Running<'_> {
        self.start_under(&[], words)
    }

    /// `wrapper` is a command that becomes the program, as `ip netns exec NAME` does.
    pub fn start_under(&self, wrapper: &[&str], words: &str) -> Running<'_> {
        let mut all = wrapper.iter().map(Path::new).chain([&*self.program]);
        let mut command = Command::new(all.next().unwrap());
        command.args(all);
        command
            .current_dir(self.folder.path())
            .envs(self.environment.iter().cloned())
            .process_group(0);
        command.args(["--plugins", "plugins", "--out", "out"]);
        if !words.contains("--device") {
            command.args(["--device", self.device]);
        }
        command.args(arguments(words));
        // SAFETY: `signal` is safe between fork and exec. Under nohup, a run would ignore SIGHUP.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGHUP, libc::SIG_DFL))) };
        command.stdout(File::create(self.path("stdout")).unwrap());
        command.stderr(File::create(self.path("stderr")).unwrap());
        Running { project: self, child: command.spawn().unwrap() }
    }

    pub fn run(&self, words: &str) -> Ended {
        self.start(words).end()
    }

    /// Runs afresh, and expects to finish.
    pub fn train(&self, words: &str) -> Ended {
        self.run(&format!("--overwrite {words}")).exited(0)
    }

    /// Runs a subcommand, beside a job that may be running.
    pub fn ask(&self, words: &str) -> Answer {
        let mut child = Command::new(&self.program)
            .args(arguments(words))
            .current_dir(self.folder.path())
            .envs(self.environment.iter().cloned())
            .stdout(File::create(self.path("answer")).unwrap())
            .stderr(File::create(self.path("complaint")).unwrap())
            .spawn()
            .unwrap();
        let status = wait_for(words, || child.try_wait().unwrap()).code();
        Answer { status, stdout: self.read("answer"), stderr: self.read("complaint") }
    }

    /// Runs a module of the reference code, or of the examples, in the folder. Gives what it printed.
    #[track_caller]
    pub fn python(&self, words: &str) -> String {
        let mut command = pytorch();
        command.current_dir(self.folder.path()).envs(self.environment.iter().cloned());
        let output = command.arg("-m").args(words.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Moves the latest run to a folder of its own.
    pub fn keep_run(&self, name: &str) {
        fs::rename(self.path("out"), self.path(name)).unwrap();
    }

    fn events(&self) -> Vec<Value> {
        self.read("out/events.jsonl")
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    }
}

/// Words are split at spaces, and one with `=` in it is a `--set`.
fn arguments(words: &str) -> impl Iterator<Item = &str> {
    words
        .split_whitespace()
        .flat_map(|word| word.contains('=').then_some("--set").into_iter().chain([word]))
}

/// What a subcommand said.
pub struct Answer {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Answer {
    #[track_caller]
    pub fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("{}{}", self.stdout, self.stderr))
    }
}

pub struct Running<'a> {
    project: &'a Project,
    child: Child,
}

impl Running<'_> {
    pub fn supervisor(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Waits for a step later than any so far, and gives the ranks' processes.
    pub fn next_step(&self) -> Vec<Pid> {
        let steps = || named(&self.project.events(), "step").len();
        let before = steps();
        wait_for("a step", || (steps() > before).then_some(()));
        rank_processes(&self.project.events())
    }

    pub fn end(mut self) -> Ended {
        let status = wait_for("trainer to exit", || self.child.try_wait().unwrap()).code();
        let events = self.project.events();
        for rank in rank_processes(&events) {
            wait_for("every rank to go", || has_gone(rank).then_some(()));
        }
        let summary =
            serde_json::from_str(&self.project.read("out/summary.json")).unwrap_or_default();
        let (stdout, stderr) = (self.project.read("stdout"), self.project.read("stderr"));
        Ended { status, stdout, stderr, summary, events }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn send(process: Pid, signal: Signal) {
    kill_process(process, signal).unwrap();
}

#[track_caller]
pub fn stop(running: Running) -> Ended {
    send(running.supervisor(), Signal::TERM);
    running.end().exited(128 + 15)
}

/// A dead process that nobody has reaped has no command line.
fn has_gone(process: Pid) -> bool {
    !fs::read_to_string(format!("/proc/{}/cmdline", process.as_raw_pid()))
        .is_ok_and(|line| line.contains("rank"))
}

fn named<'a>(events: &'a [Value], name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["event"] == name).collect()
}

fn rank_processes(events: &[Value]) -> Vec<Pid> {
    let pid = |event: &Value| Pid::from_raw(event["pid"].as_i64().unwrap() as i32).unwrap();
    named(events, "rank_started").into_iter().map(pid).collect()
}

pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub summary: Value,
    pub events: Vec<Value>,
}

impl Ended {
    #[track_caller]
    pub fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Expects exactly one error, with each of these in it.
    #[track_caller]
    pub fn saying(self, parts: &[&str]) -> Self {
        let errors = self.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert!(
            errors == 1 && parts.iter().all(|part| self.stderr.contains(part)),
            "{parts:?}: {}",
            self.stderr
        );
        self
    }

    pub fn events(&self, name: &str) -> Vec<&Value> {
        named(&self.events, name)
    }

    #[track_caller]
    pub fn assert_every_rank_computed(&self) {
        let counts = self.summary["micro_batches"].as_array().unwrap();
        assert!(counts.iter().all(|count| count.as_u64() > Some(0)), "an idle rank: {counts:?}");
    }

    /// All that must not depend on ranks, threads or timing.
    #[track_caller]
    pub fn result(&self) -> Value {
        self.assert_every_rank_computed();
        let steps: Vec<_> =
            self.events("step").iter().map(|step| [&step["loss"], &step["lr"]]).collect();
        let hash = self.summary["weights_sha256"].as_str().unwrap();
        serde_json::json!({ "hash": hash, "eval": self.summary["eval"], "steps": steps })
    }
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
