use trainer_sdk::testing::{classification_data, config, json};

use super::*;

fn figures(metric: &Classification, batch: &Batch) -> Result<Vec<(String, f64)>> {
    let mut tally = Tally::default();
    for record in metric.records(batch)? {
        metric.fold(&mut tally, config(&json!(record))?)?;
    }
    let rounded = |figure: Figure| (figure.name, (figure.value * 1e4).round() / 1e4);
    Ok(metric.finish(tally)?.into_iter().map(rounded).collect())
}

#[test]
fn averages_run_over_the_classes_seen() -> Result<()> {
    let data = classification_data(&[1], 4);
    let metric = Classification::open(config(&json!({"top_k": [2, 1]}))?, &data)?;
    let one_hot = |best| (0..4).map(move |class| f32::from(class == best));
    let scores = [0, 2, 1, 0, 0, 1, 3].into_iter().flat_map(one_hot).collect();
    let batch = Batch::default()
        .with("output", Tensor::new([7, 4], scores)?)
        .with("target", Tensor::vector(vec![0, 1, 2, 0, 1, 2, Field::NO_CLASS]));
    let expected = [
        ("top_1", 0.3333),
        ("top_2", 0.5),
        ("f1", 0.2667),
        ("precision", 0.2222),
        ("recall", 0.3333),
    ];
    assert_eq!(figures(&metric, &batch)?, expected.map(|(name, value)| (name.to_owned(), value)));
    Ok(())
}

fn pets(probabilities: bool) -> Classification {
    Classification {
        top_k: vec![1],
        accuracy: false,
        probabilities,
        names: vec!["cat".into(), "dog".into()],
    }
}

#[test]
fn a_single_logit_gives_both_probabilities() -> Result<()> {
    let batch = Batch::default().with("output", Tensor::new([1, 1], vec![3f32.ln()])?);
    let record = &json!(pets(true).records(&batch)?)[0];
    assert_eq!(record["class"], "dog");
    for (class, expected) in [("cat", 0.25), ("dog", 0.75)] {
        assert!((record["probabilities"][class].as_f64().unwrap() - expected).abs() < 1e-6);
    }
    assert_eq!(figures(&pets(true), &batch)?, []);
    Ok(())
}

#[test]
fn a_sequence_has_a_class_at_each_unpadded_position() -> Result<()> {
    let batch = Batch::default()
        .with("output", Tensor::new([2, 2, 2], vec![1f32, 0., 0., 1., 0., 1., 1., 0.])?)
        .with("input", Tensor::new([2, 2], vec![0i64; 4])?)
        .with("input.lengths", Tensor::new([2, 1], vec![2i64, 1])?)
        .with("target", Tensor::new([2, 2], vec![0, 0, 1, Field::NO_CLASS])?);
    let records = json!(pets(false).records(&batch)?);
    assert_eq!([&records[0]["text"], &records[1]["text"]], ["cat dog", "dog"]);
    assert_eq!(figures(&pets(false), &batch)?[0], ("top_1".into(), 0.6667));
    Ok(())
}

#[test]
fn predictions_need_no_target() -> Result<()> {
    let metric = pets(false);
    let batch =
        Batch::default().with("output", Tensor::new([2, 2], vec![1.0, 1.0, f32::NAN, 0.0])?);
    let records = json!(metric.records(&batch)?);
    assert_eq!(records[0], json!({"class": "cat", "index": 0, "probability": 0.5}));
    assert!(records[1]["probability"].is_null());
    assert_eq!(figures(&metric, &batch)?, []);
    Ok(())
}
