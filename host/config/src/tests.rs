use std::path::Path;

use trainer_base::ConfigError;

use crate::{Change, Config, Differences, Source};

const SMALLEST: &str = r#"
model.plugin = "mlp"
data.train.plugin = "csv"
loss.plugin = "cross-entropy"

[optimizer]
kind = "adamw"

[train]
epochs = 2
batch = 512
"#;

fn parse(text: &str, overrides: &[&str]) -> Result<Config, ConfigError> {
    let overrides = Vec::from_iter(overrides.iter().map(ToString::to_string));
    Source::of_text(Path::new("a.toml"), text.into(), "/base".into(), &overrides).map(|it| it.1)
}

fn error(text: &str, overrides: &[&str]) -> String {
    parse(text, overrides).unwrap_err().to_string()
}

fn differences(overrides: &[&str]) -> Differences {
    let table = |overrides| toml::Table::try_from(parse(SMALLEST, overrides).unwrap()).unwrap();
    Differences::between(&table(&[]), &table(overrides))
}

#[test]
fn defaults_are_pytorchs_and_follow_from_other_keys() {
    let config = parse(SMALLEST, &[]).unwrap();
    assert_eq!([config.sampler.plugin, config.scheduler.plugin], ["shuffle", "constant"]);
    assert_eq!((config.optimizer.lr(), config.optimizer.spec().weight_decay), (1e-3, 0.01));
    let sgd = parse(SMALLEST, &["optimizer.kind=sgd"]).unwrap();
    assert_eq!(sgd.optimizer.spec().weight_decay, 0.0);

    let micro_batch = |set| parse(SMALLEST, &[set]).unwrap().train.batching().micro_batch;
    let sets = ["train.batch=512", "train.batch=100", "train.batch=5", "train.micro_batch=7"];
    assert_eq!(sets.map(micro_batch), [64, 32, 5, 7]);
}

#[test]
fn a_group_takes_the_optimizers_learning_rate_unless_it_has_its_own() {
    let groups = "optimizer.groups=[{parameters=['a'], lr=0.5}, {parameters=['b']}]";
    let (groups, _) =
        parse(SMALLEST, &["optimizer.lr=0.1", groups]).unwrap().optimizer.all_groups();
    let rates = Vec::from_iter(groups.iter().map(|group| (&*group.name, group.rate)));
    assert_eq!(rates, [("default", 0.1), ("group 1", 0.5), ("group 2", 0.1)]);
}

#[test]
fn the_last_override_wins_and_a_bare_word_is_a_string() {
    let config = parse(SMALLEST, &["seed=1", "seed = 2", "model.activation=gelu"]).unwrap();
    assert_eq!((config.seed, config.model.options["activation"].as_str()), (2, Some("gelu")));
}

#[test]
fn an_error_names_the_line_or_the_flag_that_set_the_key() {
    let misspelt = error(&SMALLEST.replace("epochs", "epoch"), &[]);
    assert!(misspelt.starts_with("a.toml:10:1: train.epoch: unknown field"), "{misspelt}");
    assert!(misspelt.ends_with("did you mean `epochs`?"), "{misspelt}");
    let zero = error(SMALLEST, &["train.micro_batch=0"]);
    assert_eq!(zero, "--set train.micro_batch: must be at least 1");
    assert!(error(SMALLEST, &["optimizer.momentum=0.9"]).contains("of sgd and muon only"));
}

#[test]
fn differences_are_sorted_by_what_they_would_change() {
    assert!(differences(&["limits.io=9s", "checkpoint.keep=1"]).in_settings().is_empty());
    let all =
        differences(&["seed=3", "train.epochs=4", "optimizer.lr=1", "train.eval_every_steps=5"]);
    assert_eq!(Change::phrases(&all.in_result), ["seed was 0, and is now 3"]);
    assert_eq!(Change::phrases(&all.in_length), ["train.epochs was 2, and is now 4"]);
    assert_eq!(Change::phrases(&all.in_rates), ["optimizer.lr was 0.001, and is now 1.0"]);
    assert_eq!(Change::phrases(&all.in_evaluation), ["train.eval_every_steps was 0, and is now 5"]);
}
