//! Files that change under a run.

use std::process::Command;

use super::*;
use crate::support::test_plugin;

#[test]
fn a_replacement_gets_the_binary_config_and_plugins_that_the_run_began_with() {
    let mut project = Project::new(ENDLESS);
    let (binary, copy) = (project.program.clone(), project.path("trainer"));
    // By another process: a file that this one had open for writing could be busy when it is run.
    let install = || {
        let mut copying = Command::new("cp");
        assert!(
            copying.arg("--remove-destination").args([&binary, &copy]).status().unwrap().success()
        );
    };
    install();
    project.program = copy.clone();
    let config = project.read("trainer.toml");
    let running = project.start("--ranks 2");
    project.await_more_steps();

    fs::remove_file(&copy).unwrap();
    project.write("trainer", "another release");
    project.edit("trainer.toml", "dropout = 0.1", "dropout = 0.5");
    project.write("plugins/unruly.wasm", test_plugin("workshop"));
    project.write("plugins/mlp.wasm", test_plugin("workshop"));
    send(project.process(1), Signal::KILL);
    project.await_recovery(1);
    let stopped = stop(running);
    assert_eq!(stopped.events("fault").len(), 1, "{}", stopped.stderr);

    install();
    project.write("trainer.toml", config);
    fs::remove_file(project.path("plugins/mlp.wasm")).unwrap();
    project.run("").exited(2).saying(&["data.train.sha256 was", "with its own plugins"]);
    project.write("plugins/unruly.wasm", test_plugin("unruly"));
    let (resumed, calm) = project.finish_beside_calm(&stopped, "");
    resumed.assert_same_bits(&calm);
}

#[test]
fn a_replacement_that_sees_other_data_is_refused_and_the_rest_continue() {
    let (project, words) =
        (Project::new(ENDLESS), "data.train.path=length data.train.counted=true");
    project.write("length", "280");
    let running = project.start(&format!("--ranks 3 loader.threads=1 {words}"));
    project.await_more_steps();
    project.write("length", "300");
    send(project.process(1), Signal::KILL);
    let faults = project.await_events("fault", 4);
    project.await_more_steps();
    project.write("length", "280");
    project.stop_and_compare(running, words);

    let parts = ["length has changed since the run first read it"];
    faults[1..].iter().for_each(|fault| assert_fault(fault, "mismatch", 1, &parts));
    assert_has(&faults[3], &["continues with fewer ranks (2)"]);
}

#[test]
fn a_resume_on_changed_data_is_refused() {
    let project = Project::new("tests/configs/twin.toml");
    project.train("train.max_steps=5");
    for (file, table) in [("digits/train.csv", "data.train"), ("digits/eval.csv", "data.eval")] {
        let rows = project.read(file);
        project.write(file, rows.replacen(",16,", ",15,", 1));
        project
            .run("")
            .exited(2)
            .saying(&["other data", &format!("{file}, which {table} reads, has changed")]);
        project.write(file, rows);
    }
    assert_eq!(project.run("").exited(0).resumed_at(), Some(5));
}

#[test]
fn a_resume_with_another_build_of_a_standard_plugin_warns_and_continues() {
    let project = Project::new(ENDLESS);
    project.train("train.max_steps=5");
    let stored = project.read("out/config.toml");
    let (_, model) = stored.split_once("plugin = \"mlp\"\nsha256 = \"").unwrap();
    project.edit("out/config.toml", &model[..64], &"0".repeat(64));
    let resumed = project.run("train.max_steps=12").exited(0);
    assert_has(&resumed.stderr, &["warning: ", "another build of trainer"]);
    assert_eq!(resumed.resumed_at(), Some(5));
    resumed.assert_same_bits(&project.train("train.max_steps=12"));
}
