//! The `trainer` command, with every standard plugin inside.

fn main() -> std::process::ExitCode {
    trainer::main(include!(concat!(env!("OUT_DIR"), "/standard_plugins.rs")))
}
