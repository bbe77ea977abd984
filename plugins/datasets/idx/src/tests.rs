use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use trainer_sdk::testing::{
    classification_data, evaluation, json, open_dataset, prediction, put_file, training,
};

use super::*;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn idx(sizes: &[u32], elements: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, sizes.len() as u8].into_iter();
    header
        .chain(sizes.iter().flat_map(|size| size.to_be_bytes()))
        .chain(elements.to_vec())
        .collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn images() -> Vec<u8> {
    idx(&[2, 2, 3], b"abcdefghijkl")
}

fn labels() -> Vec<u8> {
    idx(&[2], &[3, 1])
}

fn load(files: &[(&str, Vec<u8>)], role: &Role) -> Result<(Description, Vec<Sample>)> {
    let folder = tempfile::tempdir()?;
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes)?;
    }
    let dataset: Idx = open_dataset(&json!({"path": folder.path()}), role)?;
    let samples = (0..dataset.length).map(|index| dataset.get(index)).collect::<Result<_>>()?;
    Ok((dataset.describe()?, samples))
}

#[test]
fn every_spelling_and_compression_reads_the_same() -> Result<()> {
    let plain = load(&[(IMAGES, images()), (LABELS, labels())], &training())?;
    assert_eq!(plain.0.field("target")?.classes, ["0", "1", "2", "3"]);
    assert_eq!(plain.1[1].tensor("input")?, &Tensor::new([1, 2, 3], b"ghijkl".to_vec())?);
    assert_eq!(plain.1[1].tensor("target")?, &Tensor::scalar(1i64));
    for files in [
        [("train-images-idx3-ubyte.gz", gzip(&images())), (LABELS, gzip(&labels()))],
        [("train-images.idx3-ubyte", images()), ("train-labels-idx1-ubyte.gz", labels())],
    ] {
        assert_eq!(load(&files, &training())?, plain);
    }
    Ok(())
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    for (images, labels, cause) in [
        (images()[..20].to_vec(), labels(), "is truncated"),
        (gzip(&images())[..30].to_vec(), labels(), "is truncated"),
        (gzip(&idx(&[2, 1, 1], b"abc")), labels(), "more than the 2 bytes"),
        (images(), idx(&[1], &[0]), "1 labels for 2 images"),
        (labels(), images(), "has 1 dimensions, and images have 3"),
        (b"<html>".to_vec(), labels(), "not an IDX file"),
        (idx(&[2, u32::MAX, u32::MAX], b""), labels(), "damaged"),
    ] {
        let error = load(&[(IMAGES, images), (LABELS, labels)], &training()).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
    assert!(load(&[], &training()).unwrap_err().message.contains("apt install"));
}

#[test]
fn evaluation_keeps_to_the_training_classes() -> Result<()> {
    let files = [("t10k-images-idx3-ubyte", images()), ("t10k-labels-idx1-ubyte", labels())];
    let role = |classes| evaluation(classification_data(&[1, 2, 3], classes));
    assert_eq!(load(&files, &role(10))?.0.field("target")?.classes.len(), 10);
    assert!(load(&files, &role(3)).unwrap_err().message.contains("has label 3"));
    assert_eq!(load(&files[..1], &Role { mode: Mode::Predict, ..role(3) })?.0.fields.len(), 1);
    Ok(())
}

#[test]
fn damage_to_a_gzipped_file_is_never_misread() -> Result<()> {
    let clean = load(&[(IMAGES, images()), (LABELS, labels())], &training())?;
    for seed in 0..300 {
        let (mut random, mut bytes) = (Key(seed).stream(), gzip(&images()));
        let at = random.below(bytes.len() as u64) as usize;
        if random.chance(0.3) {
            bytes.truncate(at)
        } else {
            bytes[at] = random.bits() as u8
        }
        if let Ok(read) = load(&[(IMAGES, bytes), (LABELS, labels())], &training()) {
            assert_eq!(read, clean, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn prediction_takes_one_file_whatever_the_other_keys_name() -> Result<()> {
    put_file("new.gz", gzip(&images()));
    let table = json!({"path": "new.gz", "images": IMAGES, "labels": LABELS});
    let set: Idx = open_dataset(&table, &prediction(classification_data(&[1, 2, 3], 4)))?;
    let image = Tensor::new([1, 2, 3], b"ghijkl".to_vec())?;
    assert_eq!(
        (set.get(1)?, set.name(1)?),
        (Sample::default().with("input", image), "new.gz#1".into())
    );
    Ok(())
}
