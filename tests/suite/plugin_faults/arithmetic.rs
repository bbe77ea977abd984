//! Mistakes that would raise no error: samples lost or doubled, shared randomness, wrong means.

use std::collections::HashSet;

use super::{acting, each, restless, seen, variable};
use crate::support::{Project, number};

#[test]
fn each_sample_comes_once_an_epoch_however_the_data_divides() {
    let project = Project::unruly();
    // A short last batch; one with a single sample; fewer samples than ranks.
    for length in [101, 57, 2] {
        let words =
            format!("data.train.length={length} sampler={{plugin='shuffle'}} loss.tells=true");
        let run = project.train(&format!("--ranks 3 train.epochs=1 {words}"));
        // The trial before training is not a rank's.
        let trials = run.stdout.lines().filter(|it| it.starts_with("loss plugin")).count();
        let mut indices: Vec<_> = seen(&run)[trials..].concat().iter().map(|it| it.0).collect();
        indices.sort_unstable();
        assert_eq!(indices, Vec::from_iter(0..length));
        assert_eq!(each(&run, "step", "samples").iter().sum::<f64>(), length as f64);
        let alone = project.train(&format!("train.epochs=1 {words}")).result();
        assert_eq!(run.summary["weights_sha256"], alone["hash"]);
    }
}

#[test]
fn an_empty_dataset_is_refused_by_name() {
    let project = Project::unruly();
    for table in ["data.train", "data.eval"] {
        project.run(&acting(table, "length=0")).exited(2).saying(&[table, "no samples"]);
    }
}

#[test]
fn an_evaluation_is_never_padded() {
    let project = Project::unruly();
    for length in [101, 2] {
        let [alone, shared @ ..] = [1, 3, 4].map(|ranks| {
            project.train(&format!("--ranks {ranks} data.eval.length={length}")).result()
        });
        let eval = &alone["eval"];
        assert!(eval["samples"] == length && eval["folded"] == f64::from(length), "{eval}");
        assert_eq!(eval["index_sum"], f64::from((0..length).sum::<u32>()));
        assert!(shared.iter().all(|result| *result == alone), "{shared:?}");
    }
}

#[test]
fn random_streams_differ_by_sample_and_epoch_and_by_nothing_else() {
    let project = restless();
    let train = |words| project.train(&format!("sampler.adapts=false sampler.tells=true {words}"));
    let alone = seen(&train("loader.threads=1"));
    let noise =
        |(index, feature): &(u64, f64)| ((feature - (index % 2) as f64) * 1e6).round() as u32;
    let draws: HashSet<_> = alone.iter().flatten().map(noise).collect();
    // Two of them may be alike by chance.
    assert!(draws.len() > 2 * 278 - 5, "{} different draws", draws.len());

    assert_eq!(seen(&train("--ranks 3 loader.threads=4")), alone);
    let retried =
        train("--ranks 2 data.train.transforms.0.does=panic data.train.transforms.0.nth=30");
    assert!(!retried.events("fault").is_empty());
    assert_eq!(seen(&retried), alone);
}

#[test]
fn each_epoch_is_shuffled_anew() {
    let words = "sampler={plugin='shuffle'} loss.tells=true";
    let seen = seen(&Project::unruly().train(words)).concat();
    let (first, second) = seen[seen.len() - 2 * 280..].split_at(280);
    let alike = first.iter().zip(second).filter(|(one, other)| one == other).count();
    assert!(alike < 20, "{alike} samples kept their places");
}

#[test]
fn a_scheduler_is_asked_once_a_step_and_shown_the_whole_loss() {
    let project = restless();
    let run = project.train("--ranks 3");
    let loss = number(&run.events("eval")[0]["loss"]);
    for (step, rate) in (1..).zip(each(&run, "step", "lr")) {
        let expected = 1e-5 / (f64::from(step) + if step > 10 { loss } else { 0.0 });
        assert!((rate / expected - 1.0).abs() < 1e-12, "step {step}: {rate}, not {expected}");
    }
    for ranks in [1, 2] {
        assert_eq!(project.train(&format!("--ranks {ranks}")).result(), run.result());
    }
}

#[test]
fn a_step_follows_the_whole_batchs_gradient_and_spares_what_has_none() {
    const RATE: f64 = 0.001;
    const DECAY: f64 = 0.5;
    let project = Project::unruly();
    let step = |rate: f64| {
        let words =
            format!("model.spares=true optimizer.weight_decay={DECAY} scheduler.rate={rate}");
        let result = project.train(&format!("--ranks 3 train.max_steps=1 {words}")).result();
        let variables = ["layer.weight", "layer.bias"].map(|name| variable(&project, name));
        (variables.concat(), number(&result["steps"][0][0]))
    };
    let ((start, _), (end, reported)) = (step(0.0), step(RATE));

    let (mut gradient, mut loss, mut count) = ([0.0; 6], 0.0, 0.0);
    for index in 0..28 {
        let (input, tokens) = ([index as f64, (index % 2) as f64], (1 + index % 5) as f64);
        for class in 0..2 {
            let terms = [(2 * class, input[0]), (2 * class + 1, input[1]), (4 + class, 1.0)];
            let score: f64 = terms.iter().map(|&(at, factor)| start[at] * factor).sum();
            let error = score - f64::from(class == index % 2);
            terms.iter().for_each(|&(at, factor)| gradient[at] += tokens * error * factor);
            loss += tokens * error * error / 2.0;
        }
        count += tokens;
    }
    assert!((reported / (loss / count) - 1.0).abs() < 1e-5, "{reported}, not {}", loss / count);
    for ((start, end), sum) in start.iter().zip(end).zip(gradient) {
        let expected = start - RATE * (sum / count + DECAY * start);
        assert!((end - expected).abs() < 1e-6, "{end}, not {expected}");
    }
    assert_eq!(variable(&project, "unused"), [3.0, 3.0]);
    assert_eq!(variable(&project, "frozen"), [1.0, 1.0]);
}
