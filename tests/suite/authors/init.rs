//! From an empty folder to a run, with `trainer init`.

use std::fmt::Write;
use std::process::Command;

use trainer_core::Key;

use crate::support::{Project, assert_has, number};

/// Runs plain `trainer`, and gives the summary.
fn train(project: &Project) -> serde_json::Value {
    project.ask("--device cpu").exited(0);
    serde_json::from_str(&project.read("runs/trainer/summary.json")).unwrap()
}

#[test]
fn the_bundled_digits_train_and_nothing_is_overwritten() {
    let project = Project::empty();
    assert_has(project.ask("").exited(2).stderr, &["trainer.toml", "`trainer init`"]);
    project.ask("init").exited(0);
    assert!(number(&train(&project)["eval"]["accuracy"]) > 0.95);
    assert_has(project.read("digits/README.md"), &["CC BY 4.0"]);

    project.write("trainer.toml", "mine");
    assert_has(project.ask("init").exited(2).stderr, &["trainer.toml: it exists"]);
    assert_eq!(project.read("trainer.toml"), "mine");
    std::fs::remove_file(project.path("trainer.toml")).unwrap();
    project.write("digits/eval.csv", "mine");
    assert_has(project.ask("init").exited(2).stderr, &["digits/eval.csv: it exists"]);
    assert!(project.read("digits/eval.csv") == "mine" && !project.path("trainer.toml").exists());
}

/// As a spreadsheet saves it. The column that tells the class is far smaller than the one that does
/// not.
fn houses(seed: u64) -> String {
    let (mut text, mut random) =
        ("\u{feff}name;Class;income;damp;\"price \"\"net\"\"\"\r\n".to_owned(), Key(seed).stream());
    for nth in 0..600 {
        let (income, damp) = (1e5 * random.uniform(), random.uniform());
        let class = if damp > 0.5 { "wet" } else { "dry" };
        write!(text, "house {nth};{class};{income};{};{}\r\n", damp / 1000.0, 3.0 * damp).unwrap();
    }
    text
}

#[test]
fn a_csv_file_gets_its_label_loss_and_scales() {
    let project = Project::empty();
    project.write("it's.csv", houses(1));
    project.write("eval.csv", houses(2));
    let said = project.ask("init it's.csv --eval eval.csv").exited(0).stdout;
    assert_has(said, &["600 rows of 3 features", "\"Class\": 2 classes", "Left out \"name\""]);
    assert!(number(&train(&project)["eval"]["accuracy"]) > 0.95);

    let project = Project::empty();
    project.write("a.csv", houses(1));
    let words = "init a.csv --eval a.csv --ignore name --ignore Class --label";
    assert_has(project.ask(&format!("{words} dump")).exited(2).stderr, &["`damp`"]);
    assert_has(
        project.ask(words.trim_end_matches("--label")).exited(0).stdout,
        &["a regression target"],
    );
    assert!(number(&train(&project)["eval"]["loss"]) < 0.01);
}

#[test]
fn a_csv_file_in_another_encoding_or_with_an_identifier_needs_its_flag() {
    let project = Project::empty();
    project.write("a.csv", b"id,x,\xc0\xe0\n1,0.5,\xc3\xa8\n2,1.5,\xb9\xb7\n");
    assert_has(project.ask("init a.csv").exited(2).stderr, &["a.csv:1", "--encoding"]);
    assert_has(project.ask("init a.csv --encoding gbk").exited(0).stdout, &["Left out \"id\""]);
    std::fs::remove_file(project.path("trainer.toml")).unwrap();
    let said = project.ask("init a.csv --encoding gbk --keep id").exited(0).stdout;
    assert_has(said, &["2 features", "\"类\": 2 classes"]);
}

#[test]
fn a_doubtful_label_is_pointed_out() {
    let rows = |label: fn(u32) -> u32| {
        (0..40).fold("x,y\n".to_owned(), |text, x| text + &format!("{x},{}\n", label(x)))
    };
    for (label, words, status, says) in [
        ((|_| 0) as fn(u32) -> u32, "", 2, "every row has the same label"),
        (|x| x % 5, "", 0, "5 classes (for regression, pass --task regression)"),
        (|x| 20 + x, "", 2, "pass --task regression or --task classification"),
        (|x| 1000 * x, "", 0, "a regression target (for classes, pass --task classification)"),
    ] {
        let project = Project::empty();
        project.write("a.csv", rows(label));
        let said = project.ask(&format!("init a.csv {words}")).exited(status);
        assert_has(said.stdout + &said.stderr, &[says]);
    }
}

#[test]
fn a_folder_of_images_gets_its_splits() {
    let project = Project::empty();
    let mut random = Key(0).stream();
    for (split, count) in [("train", 70), ("val", 10)] {
        for (nth, (class, channel)) in
            (0..count).flat_map(|nth| [(nth, ("blue", 0)), (nth, ("red", 2))])
        {
            let (width, height) = (4 * (2 + nth % 3), 8);
            let mut pixels: Vec<_> =
                (0..3 * width * height).map(|_| random.below(150) as u8).collect();
            pixels.iter_mut().skip(channel).step_by(3).for_each(|it| *it += 100);
            let bitmap = super::bitmap(width, height, pixels);
            project.write(&format!("pets/{split}/{class}/{nth}.bmp"), bitmap);
        }
    }
    project.write("pets/eval/unlabelled.bmp", super::bitmap(4, 1, vec![0; 12]));
    assert_has(project.ask("init pets/train/red").exited(2).stderr, &["two or more classes"]);
    assert_has(project.ask("init pets").exited(0).stdout, &["140 images of 2 classes"]);
    let eval = &train(&project)["eval"];
    assert!(eval["samples"] == 20 && number(&eval["accuracy"]) > 0.9, "{eval}");
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let project = Project::empty();
    project.write("complete.bash", project.ask("completions bash").exited(0).stdout);
    for (typed, completed) in
        [("plu", "plugin"), ("plugin new sch", "scheduler"), ("--ran", "--ranks")]
    {
        let script = format!(
            r#". ./complete.bash; COMP_WORDS=(trainer {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
               _trainer trainer "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        let output =
            Command::new("bash").args(["-c", &script]).current_dir(project.path("")).output();
        assert_eq!(String::from_utf8(output.unwrap().stdout).unwrap().trim(), completed);
    }
    assert_has(project.ask("completions zsh").exited(0).stdout, &["#compdef trainer"]);
    assert_has(project.ask("completions fish").exited(0).stdout, &["complete -c trainer"]);
}
