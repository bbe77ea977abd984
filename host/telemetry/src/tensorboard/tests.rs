//! That TensorBoard itself reads these bytes is for the tests through the binary to show.

use prost::Message;
use serde_json::json;

use super::wire::{Content, Datum, Entry, Record};
use super::{TensorBoard, histogram, image_grid};
use crate::test_events::{damaged_runs, event, run_with};

fn records(mut bytes: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk() {
        let (record, rest) = rest[4..].split_at(u64::from_le_bytes(*length) as usize);
        records.push(Record::decode(record).unwrap());
        bytes = &rest[4..];
    }
    records
}

fn entries(tensorboard: &mut TensorBoard) -> Vec<Entry> {
    let summaries =
        records(&tensorboard.take()).into_iter().filter_map(|record| match record.content {
            Some(Content::Summary(summary)) => Some(summary.entries),
            _ => None,
        });
    summaries.flatten().collect()
}

fn scalars(tensorboard: &mut TensorBoard) -> Vec<(String, f32)> {
    let scalars = entries(tensorboard).into_iter().filter_map(|entry| match entry.datum {
        Some(Datum::Scalar(value)) => Some((entry.tag, value)),
        _ => None,
    });
    scalars.collect()
}

#[test]
fn metrics_become_scalars() {
    let mut tensorboard = TensorBoard::new();
    run_with("f1").iter().for_each(|event| tensorboard.note(event));
    tensorboard.note(&event(json!({"event": "step", "step": 2, "loss": null, "skipped": true})));
    let expected = [
        ("train/loss", 2.5),
        ("train/lr", 0.5),
        ("train/gradient_norm", 3.0),
        ("train/f1", 4.0),
        ("lr/group_1", 0.25),
        ("eval/f1", 0.75),
        ("usage/loading_share", 0.25),
        ("usage/compute_share", 0.5),
        ("usage/waiting_share", 0.25),
        ("usage/rank_memory_bytes", 5_242_880.0),
    ];
    assert_eq!(scalars(&mut tensorboard), expected.map(|(tag, value)| (tag.to_owned(), value)));
}

#[test]
fn the_version_comes_once_and_a_rollback_starts_a_session() {
    let mut tensorboard = TensorBoard::new();
    assert!(matches!(
        records(&tensorboard.take())[..],
        [Record { content: Some(Content::FileVersion(_)), .. }]
    ));
    tensorboard.note(&event(json!({"event": "rolled_back", "step": 7})));
    assert!(matches!(
        records(&tensorboard.take())[..],
        [Record { step: 8, content: Some(Content::Session(_)), .. }]
    ));
}

#[test]
fn a_malformed_event_spoils_no_record() {
    for run in damaged_runs() {
        let mut tensorboard = TensorBoard::new();
        run.iter().for_each(|event| tensorboard.note(event));
        let scalars = scalars(&mut tensorboard);
        assert!(scalars.len() >= 5 && scalars.iter().all(|(_, it)| it.is_finite()), "{run:?}");
    }
}

#[test]
fn a_histogram_counts_the_finite_values() {
    let it = histogram::of(&[-32.0, f32::NAN, 0.5, 0.75, f32::INFINITY, 32.0]).unwrap();
    assert_eq!([it.min, it.max, it.count, it.sum], [-32.0, 32.0, 4.0, 1.25]);
    let filled = it.right_edges.into_iter().zip(it.counts).filter(|(_, count)| *count > 0.0);
    assert_eq!(Vec::from_iter(filled), [(-31.0, 1.0), (1.0, 2.0), (32.0, 1.0)]);

    let constant = histogram::of(&[1.0; 3]).unwrap();
    assert_eq!((constant.right_edges, constant.counts), (vec![1.0], vec![3.0]));
    assert!(histogram::of(&[f32::MIN, f32::MAX]).unwrap().right_edges.is_sorted_by(|a, b| a < b));
    assert_eq!(histogram::of(&[f32::NAN, f32::NEG_INFINITY]), None);
}

#[test]
fn an_image_keeps_its_pixels_and_a_misshapen_one_is_left_out() {
    let (mut tensorboard, pixels) = (TensorBoard::new(), [1, 2, 3, 4, 5, 6]);
    for (width, height, channels) in
        [(0, 0, 1), (3, 1, 2), (2, 2, 3), (usize::MAX, 1, 1), (2, 1, 3)]
    {
        tensorboard.image(1, "samples", width, height, channels, &pixels);
    }
    let [Entry { datum: Some(Datum::Image(image)), .. }] = &entries(&mut tensorboard)[..] else {
        panic!()
    };
    let mut reader = png::Decoder::new(std::io::Cursor::new(&image.png)).read_info().unwrap();
    let mut decoded = [0; 6];
    let frame = reader.next_frame(&mut decoded).unwrap();
    assert_eq!((frame.width, frame.height, decoded), (2, 1, pixels));
}

#[test]
fn an_image_grid_rescales_and_lays_out_samples() {
    let grey = image_grid(&[2, 1, 2, 2], &[-1.0, 0.0, 1.0, 2.0, 4.0, f32::NAN, 3.0, 3.0]).unwrap();
    assert_eq!((grey.width, grey.height), (6, 2));
    assert_eq!(grey.pixels, [0, 51, 255, 255, 255, 0, 102, 153, 255, 255, 204, 204]);
    let planes = [[1.0; 4], [0.0; 4], [0.2; 4]].concat();
    assert_eq!(image_grid(&[1, 3, 2, 2], &planes).unwrap().pixels, [255, 0, 51].repeat(4));
    let large = image_grid(&[20, 1, 3, 1000], &[0.0; 60_000]).unwrap();
    assert_eq!((large.width, large.height), (4 * 250 + 6, 4 + 6));

    let huge = usize::MAX;
    for shape in [
        &[4, 16][..],
        &[0, 1, 2, 2],
        &[1, 2, 2, 2],
        &[1, 1, 1, 8],
        &[1, 1, 9, 9],
        &[1, 1, huge, huge],
    ] {
        assert_eq!(image_grid(shape, &[0.0; 64]), None, "{shape:?}");
    }
}
