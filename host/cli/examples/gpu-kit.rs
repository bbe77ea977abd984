//! `trainer` with only the plugins that the GPU kit runs, which halves its size.

fn main() -> std::process::ExitCode {
    trainer::main(include!(concat!(env!("OUT_DIR"), "/kit_plugins.rs")))
}
