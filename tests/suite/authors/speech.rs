//! examples/speech-commands, as its README has it.

use super::{run_tool, take_cargos_folder, with_compilers};
use crate::support::{assert_has, number, repository};

const FILE: &str = "plugins/speech.wasm";

#[test]
#[ignore = "slow tier"]
fn the_speech_example_conforms_and_learns_the_same_bits_at_1_and_3_ranks() {
    let project = with_compilers();
    let example = repository().join("examples/speech-commands");
    for part in ["Cargo.lock", "Cargo.toml", "plugin.toml", "src", "trainer.toml"] {
        run_tool(&project, &format!("cp -R {} .", example.join(part).display()));
    }
    project.write("trainer.toml", project.read("trainer.toml").replace("../data", "data"));
    project.python("make_data speech-commands --out data/speech-commands --count 320");
    let taken = take_cargos_folder();
    project.ask("plugin build").exited(0);
    assert_has(run_tool(&project, "cargo test --locked"), &["test result: ok. 4 passed"]);
    run_tool(&project, "cargo clippy --locked --all-targets -- -D warnings");
    drop(taken);

    let report = project.ask(&format!("plugin check --all {FILE}")).exited(0).stdout;
    assert_has(
        report,
        &["320 of 320 are sound", "80 of 80 are sound", "padding changes no output"],
    );
    let table = "--table data.eval.transforms.0";
    project.ask(&format!("plugin call {FILE} {table} --samples 0,41,79 --out made.npz")).exited(0);
    project.python("calls log_mel");

    let run = project.train("--ranks 1");
    assert!(number(&run.summary["eval"]["accuracy"]) > 0.7, "{}", run.summary);
    assert_eq!(project.train("--ranks 3").result(), run.result());
    let rows = project.ask("predict out --input data/speech-commands/eval/wow").exited(0).stdout;
    assert!(rows.lines().count() == 11 && rows.matches(",wow,").count() > 5, "{rows}");
}
